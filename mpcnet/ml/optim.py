"""Optimizers, as in `torch.optim`. All parameters are updated in the same rounds.

A gradient's public factor is folded into the step. Small parameters with the same history are
joined into one array, and their state is kept apart between steps.

Bounds settle within a few steps, and a scheduled rate decides costs only by its exponent. So most
steps cost the same, which `outline` lets a dry run see.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import accumulate, count
from typing import Any, NamedTuple

import numpy as np

from mpcnet.errors import ConfigError
from mpcnet.ml import moments, utils
from mpcnet.ml import schedules as lr_scheduler
from mpcnet.online import Tensor
from mpcnet.online.autograd import Flow, gradient_of
from mpcnet.online.dispatch import operation
from mpcnet.online.fixed import CAPACITY, Fixed, sum_together
from mpcnet.online.graph import no_grad
from mpcnet.online.loops import outline
from mpcnet.online.ops.operands import real
from mpcnet.online.tensor import FLOAT

__all__ = ["SGD", "Adam", "AdamW", "Optimizer", "lr_scheduler"]

Group = dict[str, Any]
Params = Iterable[Tensor] | Iterable[Mapping[str, Any]]

_JOINED = 1 << 15  # elements up to which parameters are joined
_WEIGHT_BITS = 16  # of a rate, each of which a truncation has to send
_CLIPPING = {"clip_norm": None, "clip_value": None, "normalize": False}


class _State(NamedTuple):
    """What is kept between steps: flat arrays, and public facts."""

    arrays: Sequence[Fixed] = ()
    facts: Hashable = None


def _require(name: str, value: Any, below: float = math.inf) -> None:
    if not isinstance(value, int | float | np.number) or not 0 <= value < below:
        limit = f" and below {below}" if below < math.inf else ""
        raise ConfigError(f"{name} must be a number that is at least 0{limit}")


def _joined(first: Fixed, *others: Fixed) -> Fixed:
    if not others:
        return first.reshape((math.prod(first.shape),))
    return first.linear(lambda *parts: np.concatenate(parts, None), *others)


def _loosened(x: Fixed, bound: int) -> Fixed:
    """Claim that x is within half of ±bound, and give it exactly that bound."""
    return x.like(x.within(bound, 1).share, x.scale, bound)


def _size(rate: float) -> float:
    """The power of two above a rate, or 0."""
    return rate and math.ldexp(1, math.frexp(rate)[1])


def _scheduled(group: Group) -> bool:
    return "initial_lr" in group


@cache
def _stepping(name: str) -> Callable[..., None]:
    """The operation that runs the groups' steps. Its arguments are what the parties compare."""

    @operation(f"{name}.step")
    def run(params: list[list[Tensor]], settings: list[Any], tasks: list[Any]) -> None:
        engine = params[0][0].engine
        engine.monitor.activities.add("optimizer")
        engine.together(*tasks)

    return run


class Optimizer(ABC):
    """Steps each parameter that has a `grad`.

    `params` are tensors, or dicts with `params` and settings of their own. Before a step, a
    group's gradients are brought within ±`clip_value`, and then, as one vector, down to the norm
    `clip_norm`; or with `normalize` to exactly that norm, by default 1.
    """

    def __init__(self, params: Params, defaults: Group, clipping: Group) -> None:
        self.defaults = {**defaults, **_CLIPPING}
        self._known(clipping, _CLIPPING)
        self.defaults |= clipping
        self.param_groups: list[Group] = []
        self._states: dict[int, _State] = {}
        self._stepped: set[int] = set()  # the parameters of the last step
        given: list[Any] = [] if isinstance(params, Tensor | set) else list(params)
        for group in given if given and isinstance(given[0], Mapping) else [{"params": given}]:
            self.add_param_group(group)

    def _known(self, settings: Mapping[str, Any], known: Iterable[str]) -> None:
        if unknown := sorted(set(settings) - set(known)):
            raise ConfigError(f"{type(self).__name__} has no setting {unknown[0]!r}")

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        self._known(param_group, [*self.defaults, "params", "name", "initial_lr"])
        given = param_group.get("params", ())
        params = [given] if isinstance(given, Tensor) else list(given)
        if not params or not all(isinstance(p, Tensor) and p.dtype == FLOAT for p in params):
            raise ConfigError("an optimizer needs a list of floating-point tensors")
        numbers = [p.number for group in self.param_groups for p in group["params"]]
        if len({*numbers, *(p.number for p in params)}) < len(numbers) + len(params):
            raise ConfigError("an optimizer got a parameter twice: list each once")
        group = {**self.defaults, **param_group, "params": params}
        self._check(group)
        self.param_groups.append(group)

    def _check(self, group: Group) -> None:
        _require("lr", group["lr"])
        _require("initial_lr", group.get("initial_lr", 0))
        _require("weight_decay", group["weight_decay"])
        for name in ("clip_norm", "clip_value"):
            if group[name] is not None:
                utils.positive(name, group[name])

    def zero_grad(self, set_to_none: bool = True) -> None:
        for group in self.param_groups:
            for p in group["params"]:
                if set_to_none or p.grad is None:
                    p.grad = None
                else:
                    p.grad = Tensor(Fixed.public(p.engine, np.zeros(p.shape), p.engine.precision))

    def step(self) -> None:
        for group in self.param_groups:
            self._check(group)
        settings = [[group[name] for name in self.defaults] for group in self.param_groups]
        self._stepped.clear()
        with no_grad():
            params = [group["params"] for group in self.param_groups]
            tasks = [partial(self._step, group) for group in self.param_groups]
            _stepping(type(self).__name__)(params, settings, tasks)

    def state_dict(self) -> dict[str, Any]:
        """`state` by each parameter's place, and `param_groups`. Later steps do not change it."""
        state, groups, places = {}, [], count()
        for group in self.param_groups:
            groups.append({**group, "params": [next(places) for _ in group["params"]]})
            for place, p in zip(groups[-1]["params"], group["params"], strict=True):
                arrays, facts = self._states.get(p.number, _State())
                if arrays:
                    tensors = (Tensor(x.reshape(p.shape)) for x in arrays)
                    state[place] = dict(zip(self._names(group), (facts, *tensors), strict=False))
        return {"state": state, "param_groups": groups}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take the settings and the state. If any does not fit, nothing is changed."""
        given, states = state_dict["param_groups"], {}
        misfit = ConfigError(f"the state is not that of a {type(self).__name__} of such parameters")
        if [len(x["params"]) for x in given] != [len(x["params"]) for x in self.param_groups]:
            raise misfit
        for group, saved in zip(self.param_groups, given, strict=True):
            if not saved.keys() >= self.defaults.keys():
                raise misfit
            self._check(saved)
            for p, place in zip(group["params"], saved["params"], strict=True):
                if own := state_dict["state"].get(place):
                    if own.keys() != set(names := self._names(saved)):
                        raise misfit
                    facts, *tensors = (own[name] for name in names)
                    self._check_facts(facts)
                    if not all(isinstance(x, Tensor) and x.shape == p.shape for x in tensors):
                        raise misfit
                    states[p.number] = _State([_joined(x.precise) for x in tensors], facts)
        self._states = states
        pairs = zip(self.param_groups, given, strict=True)
        self.param_groups = [{**saved, "params": group["params"]} for group, saved in pairs]

    def outline(self) -> Hashable:
        """The public state that the next step's cost depends on, for `Loop.turn`."""
        parts: list[Hashable] = [frozenset(self._stepped)]
        for group in self.param_groups:
            settings = {name: group[name] for name in self.defaults}
            if _scheduled(group):
                settings["lr"] = _size(group["lr"])
            parts.append(repr(settings))
            outlooks: dict[Hashable, Hashable] = {None: None}
            for p in group["params"]:
                arrays, facts = self._states.get(p.number, _State())
                if facts not in outlooks:
                    outlooks[facts] = self._outlook(group, facts)
                parts += [p.requires_grad, outlooks[facts]]
                parts += map(outline, (p.fixed, *arrays))
        return tuple(parts)

    def skip(self) -> None:
        """In a dry run, change the public facts as a step like the last would."""
        for group in self.param_groups:
            for p in group["params"]:
                if p.number in self._stepped:
                    arrays, facts = self._states[p.number]
                    self._states[p.number] = _State(arrays, self._later(group, facts))

    @abstractmethod
    def _names(self, group: Group) -> tuple[str, ...]:
        """The names of a state's public facts, and then of its arrays."""

    @abstractmethod
    def _check_facts(self, facts: Any) -> None: ...

    def _outlook(self, group: Group, facts: Any) -> Hashable:
        """The part of a state's public facts that decides costs."""
        return (facts,)

    def _later(self, group: Group, facts: Any) -> Any:
        """A state's facts after one more step."""
        return facts

    def _step(self, group: Group) -> None:
        params = [p for p in group["params"] if p.grad is not None and p.size]
        if not params:
            return
        flows = [flow for p in params if (flow := gradient_of(p))]
        if group["clip_value"] is not None:
            flows = utils.clamped(flows, group["clip_value"])
        if group["clip_norm"] is not None or group["normalize"]:
            length = group["clip_norm"] or 1.0
            flows = utils.shortened(flows, utils.norm_of(flows), length, group["normalize"])
        tasks = (partial(self._move, group, bundle) for bundle in self._bundles(params, flows))
        params[0].engine.together(*tasks)

    def _bundles(
        self, params: list[Tensor], flows: list[Flow]
    ) -> Iterator[list[tuple[Tensor, Flow]]]:
        filling: dict[Hashable, tuple[int, list[tuple[Tensor, Flow]]]] = {}
        for p, flow in zip(params, flows, strict=True):
            key = flow.factor, self._states.get(p.number, _State()).facts
            size, bundle = filling.get(key, (0, []))
            if size + p.size > _JOINED:
                if p.size > size:
                    yield [(p, flow)]
                    continue
                yield bundle
                size, bundle = 0, []
            bundle.append((p, flow))
            filling[key] = size + p.size, bundle
        yield from (bundle for _, bundle in filling.values())

    def _move(self, group: Group, bundle: list[tuple[Tensor, Flow]]) -> None:
        params = [p for p, _ in bundle]
        states = [self._states.get(p.number, _State()) for p in params]
        arrays = [_joined(*parts) for parts in zip(*(s.arrays for s in states), strict=True)]
        values = _joined(*(p.fixed for p in params))
        gradient = _joined(*(real(flow.tensor) for _, flow in bundle))
        change, state = self._change(
            group, values, gradient, bundle[0][1].factor, _State(arrays, states[0].facts)
        )
        values = _loosened(values - change, 2 * values.engine.bound + 1)
        self._stepped.update(p.number for p in params)
        for p, end in zip(params, accumulate(p.size for p in params), strict=True):
            own = slice(end - p.size, end)
            p.fixed = values[own].reshape(p.shape)
            self._states[p.number] = _State([x[own] for x in state.arrays], state.facts)

    @abstractmethod
    def _change(
        self, group: Group, values: Fixed, gradient: Fixed, factor: float, state: _State
    ) -> tuple[Fixed, _State]:
        """What to subtract from values whose gradient is gradient · factor, and the next state."""


def _weighted(*terms: tuple[Fixed, float], scale: int | None = None) -> Fixed:
    """The sum of each array times its public weight. Later terms with weight 0 cost nothing."""
    used = [term for at, term in enumerate(terms) if term[1] or not at]
    tasks = [partial(x.times, lr_scheduler.rounded(w, _WEIGHT_BITS), scale) for x, w in used]
    return sum_together(terms[0][0].engine, tasks)


def _at_rate(group: Group, *terms: tuple[Fixed, float]) -> Fixed:
    """`_weighted`, times the group's learning rate."""
    lr = group["lr"]
    if not _scheduled(group):
        return _weighted(*((x, lr * weight) for x, weight in terms))
    tasks = [
        partial(moments.steadily, x, lr * w, math.frexp(_size(lr) * w)[1], _WEIGHT_BITS + 1)
        for at, (x, w) in enumerate(terms)
        if w or not at
    ]
    return sum_together(terms[0][0].engine, tasks)


class SGD(Optimizer):
    """Stochastic gradient descent, with optional momentum."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        **clipping: Any,
    ) -> None:
        settings = {"momentum": momentum, "dampening": dampening, "nesterov": nesterov}
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, **settings}, clipping)

    def _check(self, group: Group) -> None:
        super()._check(group)
        _require("momentum", group["momentum"])
        _require("dampening", group["dampening"])
        if group["nesterov"] and (not group["momentum"] or group["dampening"]):
            raise ConfigError("nesterov needs a momentum, and no dampening")

    def _names(self, group: Group) -> tuple[str, ...]:
        return "unit", "velocity"

    def _check_facts(self, facts: Any) -> None:
        _require("the size of unit", abs(facts))

    def _change(
        self, group: Group, values: Fixed, gradient: Fixed, factor: float, state: _State
    ) -> tuple[Fixed, _State]:
        momentum, decay = group["momentum"], group["weight_decay"]
        short = max(CAPACITY >> _WEIGHT_BITS + 1, 2 * values.engine.bound)  # for one truncation
        gradient = gradient.within(short, 1)
        if not momentum:
            return _at_rate(group, (gradient, factor), (values, decay)), state
        # The velocity is kept in units of the first gradient's factor.
        unit: Any = state.facts or factor
        gradient, *faded = values.engine.together(
            lambda: _weighted((gradient, factor / unit), (values, decay / unit)),
            *(partial(velocity.times, momentum) for velocity in state.arrays),
        )
        velocity = faded[0] + gradient.times(1 - group["dampening"]) if faded else gradient
        velocity = _loosened(velocity, min((1 << velocity.bits) - 1, 16 * values.engine.bound + 15))
        if group["nesterov"]:
            change = _at_rate(group, (gradient, unit), (velocity, unit * momentum))
        else:
            change = _at_rate(group, (velocity, unit))
        return change, _State([velocity], unit)


class Adam(Optimizer):
    """Adam, or with `amsgrad` AMSGrad.

    Each element of a gradient must be below `grad_bound`. The smallest that gets its full step is
    about 10⁻⁸ of that, so raising the bound costs as much at the other end. A step must be below
    128 times `lr`, as it is with the usual `betas`.
    """

    _decoupled = False

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        grad_bound: float = 512,
        **clipping: Any,
    ) -> None:
        settings = {"betas": betas, "eps": eps, "amsgrad": amsgrad, "grad_bound": grad_bound}
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, **settings}, clipping)

    def _check(self, group: Group) -> None:
        super()._check(group)
        if np.shape(group["betas"]) != (2,):
            raise ConfigError("betas must be two numbers")
        for beta in group["betas"]:
            _require("each of betas", beta, 1)
        if not 1 <= utils.positive("grad_bound", group["grad_bound"]) <= 1 << 30:
            raise ConfigError("grad_bound must be from 1 to 2³⁰")
        _require("eps", group["eps"], group["grad_bound"] / 2)

    def _names(self, group: Group) -> tuple[str, ...]:
        return ("unseen", "mean", "square", "peak")[: 4 if group["amsgrad"] else 3]

    def _check_facts(self, facts: Any) -> None:
        if not isinstance(facts, tuple) or len(facts) != 2:
            raise ConfigError("unseen must be a tuple of two numbers")
        for power in facts:
            _require("each of unseen", power, 1)

    def _outlook(self, group: Group, facts: Any) -> Hashable:
        return tuple(map(_size, moments.rates(facts, group["betas"], group["amsgrad"])))

    def _later(self, group: Group, facts: Any) -> Any:
        return moments.decayed(facts, group["betas"])

    def _change(
        self, group: Group, values: Fixed, gradient: Fixed, factor: float, state: _State
    ) -> tuple[Fixed, _State]:
        lr, decay, scale = (
            group["lr"],
            group["weight_decay"],
            moments.scale_for(group["grad_bound"]),
        )
        old = None
        if state.arrays:
            unseen: Any = state.facts
            mean, square, *peak = state.arrays
            if mean.scale != scale:
                raise ConfigError("grad_bound cannot change after the first step")
            old = moments.Moments(mean, square, peak[0] if peak else square, unseen)

        def adapt() -> tuple[Fixed, _State]:
            mantissa, exponent = math.frexp(factor)
            if mantissa == 0.5 and (self._decoupled or not decay):
                total = gradient.shifted(exponent - 1)
            else:
                coupled = 0 if self._decoupled else decay
                total = _weighted((gradient, factor), (values, coupled), scale=scale)
            new = moments.advance(old, total, scale, tuple(group["betas"]), group["amsgrad"])
            kept = [new.mean, new.square, new.peak][: 3 if group["amsgrad"] else 2]
            return moments.update(new, lr, group["eps"]), _State(kept, new.unseen)

        if not (self._decoupled and decay):
            return adapt()
        (change, state), shrinkage = values.engine.together(
            adapt, lambda: _at_rate(group, (values, decay))
        )
        return change + shrinkage, state


class AdamW(Adam):
    """Adam whose weight decay shrinks the parameters directly."""

    _decoupled = True

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, **options)
