"""A program's handle on the run."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from typing import Protocol as Interface

import numpy as np
import numpy.typing as npt

from mpcnet.errors import ConfigError, InputError, PeerError
from mpcnet.kernels.memory import keep_freed_memory
from mpcnet.net import Channel
from mpcnet.net.control import printable as printable
from mpcnet.online.engine import Engine
from mpcnet.online.fixed import CAPACITY, Fixed
from mpcnet.online.guard import Guard, RequiredChecks
from mpcnet.online.meter import Meter
from mpcnet.online.plaintext_monitor import PlaintextMonitor
from mpcnet.online.protocols.base import Protocol
from mpcnet.online.randomness import Random
from mpcnet.online.tensor import BOOL, FLOAT, INT, DType, Tensor

MAX_ELEMENTS = 1 << 31  # of one input
MAX_AXES = 16
SMALLEST_BOUND, LARGEST_BOUND = 1e-12, 1e12
_DAMAGE = 1e-3  # that rounding may do to an input, beside its largest value

# The public types of inputs. An integer's bound is that of its type, which keeps comparisons short.
_INTEGER_BOUNDS = {
    f"{sign}int{bits}": min((1 << bits) - 1 if sign else 1 << bits - 1, CAPACITY)
    for sign in ("", "u")
    for bits in (8, 16, 32, 64)
}


class Tables(Interface):
    """The owners' tables, which a job with a `data` section gives to its program."""

    def columns(self, owner: int, names: list[str], bound: float | None) -> Tensor: ...

    def categories(self, owner: int, name: str) -> list[str]: ...


class Party:
    """One party of a run. Every party runs the same program on its own `Party`."""

    def __init__(
        self,
        channel: Channel,
        protocol: Protocol,
        inputs: Mapping[str, Any],
        *,
        precision: int = 20,
        rounding: str = "probabilistic",
        guard: bool = True,
        range: str = "normal",
        committed: bool = False,
    ) -> None:
        """Where inputs are `committed`, their owners are not trusted to keep them in range."""
        keep_freed_memory()
        self.id = channel.id
        self.engine = Engine(protocol, precision, rounding, range)
        if not protocol.hides_values:
            self.engine.monitor = PlaintextMonitor(self.engine)
        elif protocol.has_shares and guard:
            self.engine.monitor = Guard(self.engine, protocol.malicious or committed)
        elif protocol.has_shares:
            self.engine.monitor = RequiredChecks(self.engine)
        self.random = Random(self.engine)
        self.phases: dict[str, dict[str, float]] = {}
        self.inputs = inputs
        self.tables: Tables | None = None
        self._committed = committed

    def __repr__(self) -> str:
        return f"Party(id={self.id})"

    def input(self, name: str, owner: int, bound: float | None = None) -> Tensor:
        """The owner's input of that name, as a secret. Its shape and dtype become public.

        `bound` is a public limit on the size of its values, which the owner checks. A large one
        admits floats beyond the default range, and one below a half gives them a finer scale.
        """
        channel, what = self.engine.channel, f"input {name!r}"
        check_owner(self.engine, what, owner)
        bound = checked_bound(what, bound)
        channel.note(f"{what} of party {owner}", operands=[] if bound is None else [repr(bound)])
        if bound is not None and self._committed:  # the owner's commitment will show it
            self.engine.agreement.settle()
        self.engine.monitor.activities.add("input")
        values = self._read(name, bound) if owner == self.id else None
        layout = None if values is None else [values.dtype.name, values.shape]
        declared: Any = channel.publish(layout)[owner]
        match declared:
            case [str(kind), [*shape]] if plausible(shape):
                with self.engine.witness.admitting(name, owner):
                    return share_array(self.engine, owner, tuple(shape), kind, values, bound)
        raise PeerError(f"{channel.members[owner]} declared an impossible input", owner)

    def table(self, owner: int, columns: str | Sequence[str], bound: float | None = None) -> Tensor:
        """These columns of an owner's table as a secret, on the rows that the job has matched.

        A single name gives one axis, and a list gives two. Numbers and dates are floats, within a
        `bound` as for `input`. Categories are integers: their places in `categories`.
        """
        names = [columns] if isinstance(columns, str) else columns
        if not (isinstance(names, list | tuple) and {type(x) for x in names} == {str}):
            raise ConfigError("`party.table` takes a column's name, or a list of one or more")
        tensor = self._tables().columns(owner, list(names), checked_bound("a table", bound))
        return tensor[:, 0] if isinstance(columns, str) else tensor

    def categories(self, owner: int, column: str) -> list[str]:
        """The categories of a column of an owner's table, in order. All parties learn them."""
        return self._tables().categories(owner, column)

    def _tables(self) -> Tables:
        if self.tables is None:
            raise ConfigError(
                "the owners' tables need a job with a `data` section; add one, or use `party.input`"
            )
        return self.tables

    def _read(self, name: str, bound: float | None) -> npt.NDArray[Any]:
        """This party's input as an array that is within range."""
        source = own_input(self, name)
        if isinstance(source, Path):
            raise InputError(
                f"{source}: input {name!r} must be a .npy, .npz, .csv, .tsv, .xlsx or .parquet file"
            )
        if hasattr(source, "detach"):  # PyTorch gives no array of a parameter
            source = source.detach()
        if np.ma.is_masked(source):
            raise InputError(f"input {name!r} has masked entries: fill them first")
        try:
            values = np.asarray(source)
        except (ValueError, TypeError, RuntimeError):  # the library's message may quote a value
            values = np.asarray(None)
        if values.dtype.kind not in "biuf":
            raise InputError(f"input {name!r} is not a rectangular array of real numbers")
        if not plausible(values.shape):
            raise InputError(
                f"input {name!r} is over the limit of {MAX_ELEMENTS:,} values in {MAX_AXES} axes"
            )
        if fault := out_of_range(self.engine, values, values.dtype.name, bound):
            advice = "correct or rescale the data"
            if values.dtype.kind == "f" or bound is not None:
                more = f", or give `party.input` a larger `bound`, up to {LARGEST_BOUND:g}"
                advice += more * bool(np.isfinite(values).all())
            raise InputError(f"input {name!r} is {fault}: {advice}")
        if damaged(self.engine, values, bound):
            raise InputError(
                f"input {name!r} is so small that rounding would change it by more than "
                f"{_DAMAGE:.1%} of its largest value: give `party.input` a `bound` near that "
                "value's size, or rescale the data"
            )
        return values

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Put the block's time, bytes and rounds in the report. Repeated blocks add up."""
        meter, monitor = Meter(self.engine.channel), self.engine.monitor
        outer, monitor.phase = monitor.phase, name
        try:
            yield
            self.engine.channel.flush()  # not after an error, which a peer's echo would replace
        finally:
            monitor.phase = outer
            before = self.phases.get(name, {})
            self.phases[name] = {k: before.get(k, 0) + v for k, v in meter.read().items()}

    @property
    def revealed(self) -> list[dict[str, Any]]:
        """What has been opened, to whom, and how often."""
        return [
            {"what": what, "shape": list(shape), "to": list(to), "times": times}
            for (what, shape, to), times in self.engine.revealed.items()
        ]

    @property
    def facts(self) -> dict[str, Any]:
        """Further entries for the report."""
        return self.engine.monitor.facts()

    def finish(self) -> None:
        """End the program: called by the runner, never by the program itself."""
        self.engine.channel.note("the end of the program")
        self.engine.monitor.settle()
        self.engine.protocol.close()


def own_input(party: Party, name: str) -> Any:
    """An input as it was given to this party."""
    if name not in party.inputs:
        known = ", ".join(map(repr, party.inputs)) or "none"
        raise InputError(f"the program asks for input {name!r}, and this party has: {known}")
    return party.inputs[name]


def check_owner(engine: Engine, what: str, owner: int) -> None:
    if owner not in engine.channel.group:
        raise ConfigError(
            f"{what} cannot come from party {owner!r}: "
            f"the computing parties are {list(engine.channel.group)}"
        )


def checked_bound(what: str, bound: Any) -> float | None:
    """An input's bound as a float, so that equal numbers of any type agree."""
    if bound is None:
        return None
    if isinstance(bound, bool) or not isinstance(bound, int | float | np.integer | np.floating):
        raise ConfigError(f"the `bound` of {what} must be a number, not {type(bound).__name__}")
    bound = bound if isinstance(bound, int) else float(bound)
    if not SMALLEST_BOUND <= bound <= LARGEST_BOUND:
        raise ConfigError(
            f"the `bound` of {what} must be from {SMALLEST_BOUND:g} to {LARGEST_BOUND:g}"
        )
    return float(bound)


def _encoding(engine: Engine, kind: str, bound: float | None) -> tuple[DType, int, int]:
    """The dtype, scale and largest integer of an input, from NumPy's name of its type."""
    if kind == "bool":
        return BOOL, 0, 1
    if kind in _INTEGER_BOUNDS:
        # Whole numbers with a bound of 1 are taken for bits, which cannot be negative.
        return INT, 0, min(_INTEGER_BOUNDS[kind], CAPACITY if bound is None else max(int(bound), 2))
    if bound is None:
        return FLOAT, engine.precision, engine.bound
    scale = engine.precision + max(-math.frexp(bound)[1], 0)
    if (largest := round(math.ldexp(bound, scale))) > CAPACITY:
        raise ConfigError(
            f"a `bound` of floats must be below {math.ldexp(CAPACITY, -scale):.3g} at a "
            f"precision of {scale} bits: lower `precision`, or rescale the data"
        )
    return FLOAT, scale, largest


def damaged(engine: Engine, values: npt.NDArray[Any], bound: float | None) -> bool:
    """Whether rounding changes an input by too much, relative to its largest value."""
    if values.dtype.kind != "f":
        return False
    scale = _encoding(engine, values.dtype.name, bound)[1]
    largest = max(float(values.max(initial=0)), -float(values.min(initial=0)))
    if (allowed := _DAMAGE * math.ldexp(largest, scale)) >= 0.5:
        return False
    units = np.ldexp(values.astype(np.float64), scale)
    return bool(np.abs(units - np.rint(units)).max(initial=0) > allowed)


def out_of_range(
    engine: Engine, values: npt.NDArray[Any], kind: str, bound: float | None = None
) -> str | None:
    """Say where values do not fit an input of this type, if so. It quotes none of them."""
    _, scale, largest = _encoding(engine, kind, bound)
    limit = largest / (1 << scale) if scale else largest
    if bound is not None:
        limit = bound
        if values.dtype.kind == "f" and values.dtype.itemsize < 8:
            # A float32 of 0.1 is above 0.1. It is within the bound if it rounds to no more.
            limit = max(bound, math.ldexp(largest + 0.49, -scale))
    if -limit <= values.min(initial=0).item() and values.max(initial=0).item() <= limit:
        return None
    if values.dtype.kind == "f":
        values = values.astype(np.float64)
    place = tuple(np.argwhere(~((values >= -limit) & (values <= limit)))[0].tolist())
    fault = f"beyond ±{limit:,.0f}" if bound is None else f"beyond its `bound` of {bound:g}"
    fault = fault if np.isfinite(values[place]) else "NaN or infinite"
    return f"{fault} at index {list(place)}"


def share_array(
    engine: Engine,
    owner: int,
    shape: tuple[int, ...],
    kind: str,
    values: npt.NDArray[Any] | None,
    bound: float | None = None,
) -> Tensor:
    """The owner's values, whose shape and type all parties know. The others pass None."""
    dtype, scale, largest = _encoding(engine, kind, bound)
    tensor = Tensor(Fixed.input(engine, owner, shape, values, scale, largest), dtype)
    tensor.declared = kind
    return tensor


def plausible(shape: Any) -> bool:
    """Whether a peer's list of sizes is the shape of an input within the limits."""
    if len(shape) > MAX_AXES or not all(type(size) is int and size >= 0 for size in shape):
        return False
    return bool(np.prod(np.maximum(shape, 1), dtype=np.float64) <= MAX_ELEMENTS)
