"""A program's handle on the run."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from mpcnet.errors import ConfigError, InputError, PeerError
from mpcnet.kernels.memory import keep_freed_memory
from mpcnet.net import Channel
from mpcnet.net.control import printable as printable
from mpcnet.online import protocols
from mpcnet.online.engine import Engine
from mpcnet.online.fixed import CAPACITY, Fixed
from mpcnet.online.guard import Guard, Refusals
from mpcnet.online.meter import Meter
from mpcnet.online.protocols.base import Protocol
from mpcnet.online.randomness import Random
from mpcnet.online.tensor import BOOL, FLOAT, INT, DType, Tensor
from mpcnet.online.watch import Watch

MAX_ELEMENTS = 1 << 31  # of one input
MAX_AXES = 16

# The public types of inputs. An integer's bound is that of its type, which keeps comparisons short.
_INTEGER_TOPS = {
    f"{sign}int{bits}": min((1 << bits) - 1 if sign else 1 << bits - 1, CAPACITY)
    for sign in ("", "u")
    for bits in (8, 16, 32, 64)
}


class Party:
    """One party of a run. Every party runs the same program on its own `Party`."""

    def __init__(
        self,
        channel: Channel,
        protocol: str | Protocol,
        inputs: Mapping[str, Any],
        *,
        dealer: int | None = None,
        precision: int = 20,
        rounding: str = "probabilistic",
        guard: bool = True,
        range: str = "normal",
        committed: bool = False,
    ) -> None:
        """Where inputs are `committed`, their owners are not trusted to keep them in range."""
        keep_freed_memory()
        self.id = channel.id
        if isinstance(protocol, str):
            protocol = protocols.start(channel, protocol, dealer)
        self.engine = Engine(protocol, precision, rounding, range)
        if protocol.name == "emulated":
            self.engine.monitor = Watch(precision)
        elif guard:
            self.engine.monitor = Guard(self.engine, protocol.malicious or committed)
        else:
            self.engine.monitor = Refusals(self.engine)
        self.random = Random(self.engine)
        self.phases: dict[str, dict[str, float]] = {}
        self.inputs = inputs

    def __repr__(self) -> str:
        return f"Party(id={self.id})"

    def input(self, name: str, owner: int) -> Tensor:
        """The owner's input of that name, as a secret. Its shape and dtype become public."""
        channel, what = self.engine.channel, f"input {name!r}"
        check_owner(self.engine, what, owner)
        channel.note(f"{what} of party {owner}")
        self.engine.monitor.activities.add("input")
        values = self._read(name) if owner == self.id else None
        layout = None if values is None else [values.dtype.name, values.shape]
        declared: Any = channel.publish(layout)[owner]
        match declared:
            case [str(kind), [*shape]] if plausible(shape):
                with self.engine.witness.admitting(name, owner):
                    return share_array(self.engine, owner, tuple(shape), kind, values)
        raise PeerError(f"{channel.members[owner]} declared an impossible input", owner)

    def _read(self, name: str) -> npt.NDArray[Any]:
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
        if fault := out_of_range(self.engine, values, values.dtype.name):
            raise InputError(f"input {name!r} is {fault}: correct or rescale the data")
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


def _encoding(engine: Engine, kind: str) -> tuple[DType, int, int]:
    """The dtype, scale and bound of an input, from NumPy's name of its type."""
    if kind in _INTEGER_TOPS:
        return INT, 0, _INTEGER_TOPS[kind]
    return (BOOL, 0, 1) if kind == "bool" else (FLOAT, engine.precision, engine.top)


def out_of_range(engine: Engine, values: npt.NDArray[Any], kind: str) -> str | None:
    """Where and how the values do not fit an input of this type, if so. It quotes none of them."""
    _, scale, top = _encoding(engine, kind)
    limit = top / (1 << scale) if scale else top
    if -limit <= values.min(initial=0).item() and values.max(initial=0).item() <= limit:
        return None
    if values.dtype.kind == "f":
        values = values.astype(np.float64)
    place = tuple(np.argwhere(~((values >= -limit) & (values <= limit)))[0].tolist())
    fault = f"beyond ±{limit:,.0f}" if np.isfinite(values[place]) else "NaN or infinite"
    return f"{fault} at index {list(place)}"


def share_array(
    engine: Engine, owner: int, shape: tuple[int, ...], kind: str, values: npt.NDArray[Any] | None
) -> Tensor:
    """The owner's values, whose shape and type all parties know. The others pass None."""
    dtype, scale, top = _encoding(engine, kind)
    return Tensor(Fixed.input(engine, owner, shape, values, scale, top), dtype)


def plausible(shape: Any) -> bool:
    """Whether a peer's list of sizes is the shape of an input within the limits."""
    if len(shape) > MAX_AXES or not all(type(size) is int and size >= 0 for size in shape):
        return False
    return bool(np.prod(np.maximum(shape, 1), dtype=np.float64) <= MAX_ELEMENTS)
