"""`run_local`: a Python function, run by one real process per party on this machine.

Each process is sent the program and its own inputs, and no other party's. Inputs and results pass
through sockets only. The TLS keys are files only until the parties have connected, and those lie
in memory where the system has /dev/shm.
"""

import dataclasses
import functools
import math
import os
import pickle
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mpcnet import net
from mpcnet.config.protocols import check_protocol
from mpcnet.errors import ConfigError, Error, InputError, ProgramError
from mpcnet.models.context import RunContext
from mpcnet.net import identity
from mpcnet.observer import Observer
from mpcnet.runtime import pickling
from mpcnet.runtime.processes import LOOPBACK, reserved_ports, run_children
from mpcnet.runtime.session import Session
from mpcnet.tasks import program as programs
from mpcnet.tasks.settings import Settings

if TYPE_CHECKING:
    from mpcnet.online import Party


@dataclasses.dataclass(frozen=True)
class Run:
    """What `run_local` returns: each party's result and report, then the dealer's report if any."""

    results: list[Any] = dataclasses.field(repr=False)
    reports: list[dict[str, Any]]


def run_local(
    program: Callable[["Party"], Any],
    inputs: Sequence[Mapping[str, Any]],
    protocol: str,
    preprocessing: str | None = None,
    network: str = "loopback",
    *,
    precision: int = 20,
    rounding: str = "probabilistic",
    guard: bool = True,
    range: str = "normal",
    timeout: float = 60,
    threads: int = 1,
) -> Run:
    """Call `program(party)` in one process per entry of `inputs`, over TLS on loopback.

    `inputs[i]` maps names to party i's own arrays. `replicated` takes three parties, and
    `fantastic4` four. `additive` needs `preprocessing`: "dealer" adds a dealer's process, and "ot"
    needs none. What `program` takes from its module or closure is copied to every party.
    `network` makes the links behave as `lan`, `wan`, or one such as `80ms,50mbit`.

    If a party fails, this raises the `mpcnet.Error` of the first cause, with that party's name.
    Its cause shows the traceback in that party's program. No process outlives the call.
    """
    programs.check(program)
    _check_inputs(inputs)
    check_protocol(protocol, preprocessing, len(inputs))
    link = net.Link.parse(network)
    _check_options(guard, timeout, threads)
    dealer = len(inputs) if preprocessing == "dealer" else None
    settings = Settings(protocol, preprocessing, dealer, precision, rounding, guard, range)
    names = [""] * len(inputs) + ["dealer"] * (dealer is not None)
    code, terms = _pack_program(program), dataclasses.asdict(settings)

    def order(endpoint: net.Endpoint) -> bytes:
        own = None if endpoint.id == dealer else (code, _pack_inputs(inputs, endpoint.id))
        session = Session(endpoint, terms, settings, threads, Observer(), link)
        return pickle.dumps(functools.partial(_one_party, session, own))

    memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
    keys = tempfile.TemporaryDirectory(prefix="mpcnet-", dir=memory)
    with keys, reserved_ports(len(names)) as ports:
        endpoints = _endpoints(Path(keys.name), names, ports, timeout)
        titles = [str(member) for member in endpoints[0].members]
        answers = run_children(titles, map(order, endpoints), _OnConnected(keys.cleanup), threads)
    results = [pickle.loads(result) for result, _ in answers[: len(inputs)]]
    return Run(results, [report for _, report in answers])


@dataclasses.dataclass
class _OnConnected(Observer):
    """Acts at every stage, the first of which begins when all parties have connected."""

    action: Callable[[], None]

    def stage(self, text: str) -> None:
        self.action()


def _check_inputs(inputs: object) -> None:
    if not isinstance(inputs, Sequence) or not all(
        isinstance(own, Mapping) and all(isinstance(name, str) for name in own) for own in inputs
    ):
        raise ConfigError(
            "inputs must be a list with one dict of named arrays per party, "
            'such as [{"x": X}, {"w": W}, {}]'
        )


def _check_options(guard: object, timeout: object, threads: object) -> None:
    if not isinstance(guard, bool):
        raise ConfigError(f"guard must be True or False, not {guard!r}")
    if not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
        raise ConfigError(f"timeout must be a positive number of seconds, not {timeout!r}")
    if not isinstance(threads, int) or threads < 1:
        raise ConfigError(f"threads must be a whole number from 1, not {threads!r}")


def _endpoints(
    keys: Path, names: list[str], ports: list[int], timeout: float
) -> list[net.Endpoint]:
    paths = [(keys / f"{party}.key", keys / f"{party}.pem") for party in range(len(names))]
    for party, (key, certificate) in enumerate(paths):
        identity.generate(party, key, certificate)
    members = tuple(
        net.Member(party, name, LOOPBACK, ports[party], identity.read_certificate(paths[party][1]))
        for party, name in enumerate(names)
    )
    return [net.Endpoint(party, members, *own, timeout=timeout) for party, own in enumerate(paths)]


def _pack_program(program: Callable[..., Any]) -> bytes:
    """The program's own module travels by value, so that no child runs its top level again."""
    function = program.func if isinstance(program, functools.partial) else program
    try:
        return pickling.dumps(program, by_value=[getattr(function, "__module__", "")])
    except Exception as error:
        raise ProgramError(
            f"the program cannot be sent to the parties' processes ({error}); "
            "make such objects inside the function"
        ) from error


def _pack_inputs(inputs: Sequence[Mapping[str, Any]], party: int) -> bytes:
    try:
        return pickling.dumps(dict(inputs[party]))
    except Exception as error:
        raise InputError(
            f"party {party}: its inputs cannot be sent to its process ({error}); give arrays"
        ) from error


def _one_party(
    session: Session, own: tuple[bytes, bytes] | None, observer: Observer
) -> tuple[bytes | None, dict[str, Any]]:
    """In a child: the party's pickled result, and its report. The dealer is given no program."""
    with programs.blaming_program():
        program, inputs = map(pickle.loads, own) if own else (None, {})

    def task(party: "Party", _: RunContext) -> bytes:
        with programs.blaming_program():
            result = program(party)
        try:
            return pickling.dumps(result)
        except Error:
            raise
        except Exception as error:
            raise ProgramError(
                f"the program's result cannot be sent back ({error}); return arrays or plain values"
            ) from error

    return dataclasses.replace(session, observer=observer).run(task, inputs)
