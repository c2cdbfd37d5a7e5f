"""Programs and protocol bodies on every protocol, with all parties in this process."""

from functools import partial

import numpy as np
import pytest
from support.memory import run_in_memory
from support.transfers import quick_base_transfers

from mpcnet.models.context import RunContext
from mpcnet.online import Party
from mpcnet.preproc import serve
from mpcnet.tasks.settings import Settings

# name: protocol, computing parties
SETUPS = {
    "emulated": ("emulated", 2),
    "replicated": ("replicated", 3),
    "additive2": ("additive", 2),
    "additive3": ("additive", 3),
    "additive5": ("additive", 5),
    "ot2": ("additive", 2),
    "ot3": ("additive", 3),
    "fantastic4": ("fantastic4", 4),
}
BY_TRANSFER = ["ot2", "ot3"]  # secure too, with no dealer
SECURE = [name for name in SETUPS if name not in ("emulated", *BY_TRANSFER)]

every_setup = pytest.mark.parametrize("setup", SETUPS)
every_protocol = pytest.mark.parametrize("setup", ["emulated", "replicated", "additive2"])
secure_protocols = pytest.mark.parametrize("setup", ["replicated", "additive2"])


def setups(names, slow):
    """Parametrize over these setups, of which some run only with the slow tests."""
    marked = [pytest.param(name, marks=[pytest.mark.slow] * (name in slow)) for name in names]
    return pytest.mark.parametrize("setup", marked)


def start(channel, name, dealer=None):
    """Set a protocol up. With no dealer, `additive` uses transfers."""
    return Settings(name, None, dealer, 20, "probabilistic", True).start(channel)


def _run(setup, body):
    name, count = SETUPS[setup]
    if setup in BY_TRANSFER:
        with quick_base_transfers():
            return run_in_memory([partial(body, name, None)] * count)
    dealer = count if name == "additive" else None
    bodies = [partial(body, name, dealer)] * count + [serve] * (dealer is not None)
    return run_in_memory(bodies, range(count))


def run_protocol(setup, program):
    """Run `program(protocol)` at every computing party."""

    def body(name, dealer, channel):
        protocol = start(channel, name, dealer)
        result = program(protocol)
        protocol.close()
        return result

    return _run(setup, body)


def run_program(setup, program, inputs=(), **options):
    """Run `program(party)` at every computing party. `inputs` has a dict for the first few."""

    def body(name, dealer, channel):
        own = inputs[channel.id] if channel.id < len(inputs) else {}
        party = Party(channel, start(channel, name, dealer), own, **options)
        result = program(party)
        party.finish()
        return result

    return _run(setup, body)


def _secrets(party, count):
    return [party.input(str(index), owner=index % 2) for index in range(count)]


def _inputs(arrays):
    return [{str(i): array for i, array in enumerate(arrays) if i % 2 == p} for p in (0, 1)]


def evaluate(setup, function, *arrays, **options):
    """`function` of the arrays as secrets, revealed: one array, or a list if it returns several."""

    def program(party):
        result = function(*_secrets(party, len(arrays)))
        if isinstance(result, list | tuple):
            return [tensor.reveal() for tensor in result]
        return result.reveal()

    return run_program(setup, program, _inputs(arrays), **options).results[0]


def cost(setup, function, *arrays, **options):
    """The rounds of `function` of the arrays as secrets, and the computing parties' bytes."""

    def program(party):
        secrets = _secrets(party, len(arrays))
        with party.phase("function"):
            function(*secrets)
            party.engine.channel.drain()
        return party.phases["function"]

    phases = run_program(setup, program, _inputs(arrays), **options).results[: SETUPS[setup][1]]
    return phases[0]["rounds"], sum(phase["bytes_sent"] for phase in phases)


def encoded(values, precision=20):
    """Floats as an input holds them."""
    return np.rint(np.asarray(values, float) * 2.0**precision) / 2.0**precision


def error(result, expected):
    """The largest error, relative to the true value or to 1, whichever is larger."""
    assert np.shape(result) == np.shape(expected)
    return np.max(np.abs(result - expected) / np.maximum(1, np.abs(expected)), initial=0)


def context_of(party):
    """The `RunContext` that a test's harness has given this party, or else a plain one."""
    return getattr(party, "context", RunContext())


def with_context(program):
    """A test's program as a task. It finds its context with `context_of`."""

    def task(party, context):
        party.context = context
        return program(party)

    return task
