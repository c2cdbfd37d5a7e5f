"""The owner's check of a conversion: the converted model beside the original, in the clear.

It runs under `emulated` on the owner's host alone, so nothing of it reaches a peer.
"""

import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from contextvars import copy_context

import numpy as np

from mpcnet.errors import Error, InputError
from mpcnet.ml.importers import deviation
from mpcnet.ml.importers.blueprint import Array, Clear, Weight
from mpcnet.ml.importers.limits import allowed
from mpcnet.ml.layers.module import Module
from mpcnet.online import Party
from mpcnet.online.alone import alone
from mpcnet.online.engine import PRECISIONS, Engine
from mpcnet.online.party import share_array

Build = Callable[[Party], Module]
Results = dict[str, tuple[str, Array]]  # each layer's class and result

_TOLERANCE = 0.02  # beside a result's largest value, or 1


def _converted(engine: Engine, build: Build, inputs: Sequence[Array], precision: int) -> Results:
    def run() -> Results:
        reach = "wide" if engine.wide else "normal"
        party = alone({}, precision=precision, range=reach)
        given = [share_array(party.engine, 0, x.shape, x.dtype.name, x) for x in inputs]
        return deviation.results(build(party), given)

    with warnings.catch_warnings(action="ignore"):  # of a division by zero, say
        return copy_context().run(run)  # so that the current engine stays what it was


def _gap(first: Array, second: Array) -> float:
    """An infinite entry of the second is a mask."""
    if first.size != second.size:
        return np.inf
    finite = np.abs(second) < 1e12
    return float(np.abs(first.reshape(second.shape) - second)[finite].max(initial=0))


def _mismatch(
    engine: Engine, clear: Clear, build: Build, inputs: Sequence[Array], made_up: bool
) -> str | None:
    """The first layer that differs, if a result of the model does.

    Made-up inputs may be far from the real ones' size. So what rounding does to them is excused,
    and is told from the difference that a lower precision makes. They also have ties, which may
    be broken in any order, so whole numbers such as indices count only if floats differ too.
    """
    # The converted model goes first, since it has limits on sizes and the original has none.
    ours = _converted(engine, build, inputs, engine.precision)
    expected, excess = clear.reference(*inputs), {}
    for name in filter(ours.__contains__, expected):
        size = max(_gap(np.zeros(expected[name].shape), expected[name]), 1)
        if (gap := _gap(ours[name][1], expected[name]) - _TOLERANCE * size) > 0:
            excess[name] = gap
    if made_up and any(map(deviation.is_output, excess)):
        lower = engine.precision - 4
        rough = _converted(engine, build, inputs, lower if lower in PRECISIONS else lower + 8)
        excess = {x: y for x, y in excess.items() if y > 2 * _gap(rough[x][1], ours[x][1])}
        if all(ours[name][1].dtype.kind == "i" and gap < np.inf for name, gap in excess.items()):
            return None
    if not any(map(deviation.is_output, excess)):
        return None
    if any(_gap(again, expected[name]) for name, again in clear.reference(*inputs).items()):
        return None  # the model draws random numbers
    name = next(iter(excess))
    return f"{'the model' if deviation.is_output(name) else f'layer {name}'} ({ours[name][0]})"


def _refusal(layer: str, inputs: Sequence[Array]) -> InputError:
    shown = ", ".join(f"{x.dtype.name} of shape {x.shape}" for x in inputs)
    return InputError(
        f"{layer} gives other results on secrets than in the original, for inputs of {shown}: "
        "write that part in another way. If the inputs were made up, and real ones are unlike "
        "them, give `ml.load` a `sample`"
    )


def at_load(engine: Engine, clear: Clear, build: Build) -> Sequence[Weight]:
    """Check on the owner's sample, or else on made-up inputs. Returns the types that it was on."""
    if (sample := clear.sample) is None:
        return on_made_up(engine, clear, build, clear.likely_inputs())
    try:
        layer = _mismatch(engine, clear, build, sample, made_up=False)
    except Exception as error:  # the original's message may hold anything
        fault = error if isinstance(error, Error) else f"the original raises {type(error).__name__}"
        raise InputError(f"the model does not run on its sample: {fault}") from None
    if layer:
        raise _refusal(layer, sample)
    return [Weight(x.shape, x.dtype.name) for x in sample]


def _made_up(clear: Clear, random: np.random.Generator, like: Weight, draw: int) -> Array:
    """Floats are positive from the second draw on. Integers are 0 or 1 before the third."""
    allowed(like.shape)
    if (own := clear.made_up(random, like)) is not None:
        return own
    if np.dtype(like.dtype).kind == "f":
        values = random.uniform(0.1, 1, like.shape) if draw else random.normal(size=like.shape)
        return np.asarray(np.rint(values * 2**10) / 2**10, like.dtype)
    low, high = (2, 50) if draw == 2 else (0, 2)
    high = 256 if like.dtype == "uint8" else high
    return np.asarray(random.integers(low, high, like.shape), like.dtype)


def on_made_up(
    engine: Engine, clear: Clear, build: Build, choices: Iterable[Sequence[Weight]]
) -> Sequence[Weight]:
    """Check with the first inputs' types that both models can take, and return those.

    One draw may hit a tie, or leave a function's domain. So a mismatch counts if a second has it,
    and a third too, unless that is beyond the model, as its integers are for a small table.
    """
    random = np.random.default_rng(0)
    for types in choices:
        layers = []
        with suppress(Exception):
            for draw in range(3):
                inputs = [_made_up(clear, random, like, draw) for like in types]
                if not (layer := _mismatch(engine, clear, build, inputs, made_up=True)):
                    return types
                layers.append(layer)
        if len(layers) > 1:
            raise _refusal(layers[1], inputs)
    return ()
