"""Lanes for parties that run in one process: `run_program(setup, laned(program, 2))`."""

import copy
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

from greenlet import getcurrent, greenlet
from support import committed, jobs
from support.memory import run_in_memory
from support.runs import run_program, with_context

from mpcnet.models.context import RunContext
from mpcnet.models.parallel.worker_group import WorkerEngine, WorkerGroup
from mpcnet.online import Party
from mpcnet.online.guard import Guard
from mpcnet.online.meter import Meter
from mpcnet.preproc import serve

_TURNS = 100_000  # that a party waits for the others to ask their lanes too


class Mesh:
    """Lane k of every party, and of the dealer. It runs only while `ask` does.

    `outcome` is that of `run_in_memory`, once the lanes have finished.
    """

    def __init__(self, engine):
        channel = engine.channel
        self.dealer = next((m.id for m in channel.members if m.id not in channel.group), None)
        self.protocol = engine.protocol.name
        self.options = {
            "precision": engine.precision,
            "rounding": "nearest" if engine.nearest else "probabilistic",
            "guard": isinstance(engine.monitor, Guard),
            "range": "wide" if engine.wide else "normal",
            "committed": engine.monitor.distrusts,
        }
        bodies = [serve if m.id == self.dealer else self._lane for m in channel.members]
        self.strand = greenlet(partial(run_in_memory, bodies, channel.group))
        self.resume, self.outcome = self.strand, None

    def ask(self, name, arguments):
        self.name, self.arguments, self.replies = name, arguments, {}
        self.strand.parent = getcurrent()
        self.outcome = self.resume.switch()
        return self.replies

    def _lane(self, channel):
        meter = Meter(channel)
        desk = WorkerEngine(
            Party(channel, self.protocol, {}, dealer=self.dealer, **self.options).engine, meter
        )
        while True:
            if channel.id not in self.replies:
                given = copy.deepcopy(self.arguments[channel.id])
                self.replies[channel.id] = copy.deepcopy(getattr(desk, self.name)(*given))
            elif self.name == "finish":
                return
            elif len(self.replies) < len(self.arguments):
                channel._transport.wait((), ())
            else:
                self.resume = getcurrent()
                self.strand.parent.switch()


class Laned:
    """A program with a team. After a run, `teams` has each party's, and `meshes` each lane's."""

    def __init__(self, program, count):
        self.program, self.count = program, count
        self.teams, self.meshes, self.asked, self.answered = {}, [], {}, {}

    def __call__(self, party):
        if self.count == 1:
            return self.program(party)
        if not self.meshes or self.meshes[0].strand.dead:
            self.meshes = [Mesh(party.engine) for _ in range(self.count)]
        team = self.teams[party.id] = MemoryTeam(party.engine, self)
        result = with_context(self.program)(party, RunContext(workers=team))
        team.finish()
        return result


laned = Laned


@contextmanager
def workers(count):
    """A block in which the jobs of `support.jobs` and `support.committed` run on so many lanes.

    It gives a list that gets each run's `Laned`.
    """
    runs = []

    def run(setup, program, *arguments, **options):
        runs.append(Laned(program, count))
        return run_program(setup, runs[-1], *arguments, **options)

    with patch.object(jobs, "run_program", run), patch.object(committed, "run_program", run):
        yield runs


def lane_bytes(run):
    """What each lane of a `Laned` has sent, at all computing parties together."""
    teams = run.teams.values()
    return [sum(team.spent[lane]["bytes_sent"] for team in teams) for lane in range(run.count)]


class MemoryTeam(WorkerGroup):
    """The last party to ask runs the lanes of all, one mesh after another."""

    def __init__(self, engine, shared):
        super().__init__(engine, shared.count)
        self.shared = shared

    def charge(self, spent):
        super().charge([{**x, "cpu_seconds": 0} for x in spent])  # the process has counted it

    def ask(self, name, arguments):
        channel, shared = self.engine.channel, self.shared
        channel.flush()
        shared.asked[channel.id] = arguments
        if len(shared.asked) == len(channel.group):
            asked, shared.asked = shared.asked, {}
            replies = [
                {} if own is None else mesh.ask(name, {p: x[lane] for p, x in asked.items()})
                for lane, (mesh, own) in enumerate(zip(shared.meshes, arguments, strict=True))
            ]
            shared.answered = {party: [x.get(party) for x in replies] for party in asked}
        for _ in range(_TURNS):
            if channel.id in shared.answered:
                return shared.answered.pop(channel.id)
            channel._transport.wait((), ())
        raise AssertionError("not every party asks its lanes")
