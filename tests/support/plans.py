"""A program run for real and then planned, with what each of the two sent and took."""

from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

from support import lanes as support
from support.memory import run_in_memory
from support.runs import SETUPS, with_context
from support.transfers import quick_base_transfers

from mpcnet.models.parallel.worker_group import WorkerEngine
from mpcnet.net import Link
from mpcnet.online import Party
from mpcnet.online.protocols.planned import PlannedChannel
from mpcnet.plan import Needs
from mpcnet.plan.costs import Costs
from mpcnet.plan.dry_run import record
from mpcnet.preproc import serve
from mpcnet.preproc.kinds import Triple
from mpcnet.tasks.settings import Settings


class Listening:
    """A source that lists its kinds, with borrowed masks named by their items' places."""

    def __init__(self, source):
        self.source, self.kinds, self.places, self.close = source, [], {}, source.close
        self.offers = source.offers

    def take(self, kind):
        item = self.source.take(kind)
        self.places[item.serial] = len(self.kinds)
        if isinstance(kind, Triple):
            left, right = (
                x and (self.places[x[0]], x[1]) for x in (kind.left_mask, kind.right_mask)
            )
            kind = replace(kind, left_mask=left, right_mask=right)
        self.kinds.append(kind)
        return item


class _Mesh(support.Mesh):
    """It notes the items that its lanes take, and what its dealer sends."""

    def __init__(self, engine):
        self.source = SimpleNamespace(kinds=[])
        with patch.object(support, "serve", self._deal):
            super().__init__(engine)

    def _deal(self, channel):
        serve(channel)
        self.dealt = channel.bytes_sent

    def ask(self, name, arguments):
        with patch.object(support, "WorkerEngine", self._desk):
            return super().ask(name, arguments)

    def _desk(self, engine, meter):
        if self.protocol == "additive":
            self.source = engine.protocol.source = Listening(engine.protocol.source)
        return WorkerEngine(engine, meter)


def _settings(setup, options):
    name, count = SETUPS[setup]
    options = {"precision": 20, "rounding": "probabilistic", "guard": True, **options}
    return name, count, count if setup.startswith("additive") else None, options


def _own(inputs, party):
    return inputs[party] if party < len(inputs) else {}


def real(setup, program, inputs=(), workers=1, **options):
    program = support.laned(program, workers)
    name, count, dealer, options = _settings(setup, options)

    def body(channel):
        party = Party(channel, name, _own(inputs, channel.id), dealer=dealer, **options)
        source = SimpleNamespace(kinds=[])
        if name == "additive":
            source = party.engine.protocol.source = Listening(party.engine.protocol.source)
        program(party)
        party.finish()
        return channel.bytes_sent, channel.rounds, source.kinds, party.revealed

    def deal(channel):
        serve(channel)
        return (channel.bytes_sent,)

    with quick_base_transfers(), patch.object(support, "Mesh", _Mesh):
        results = run_in_memory([body] * count + [deal] * bool(dealer), range(count)).results
    sent = [result[0] for result in results]
    lanes = [
        [team.spent[k]["bytes_sent"] for _, team in sorted(program.teams.items())]
        for k in range(len(program.meshes))
    ]
    for lane, mesh in zip(lanes, program.meshes, strict=True):
        if dealer:
            lane.append(mesh.dealt)
            sent[dealer] += mesh.dealt
    return SimpleNamespace(
        sent=sent,
        lanes=lanes,
        lane_kinds=[mesh.source.kinds for mesh in program.meshes],
        **dict(zip(("rounds", "kinds", "revealed"), results[0][1:], strict=True)),
    )


def planned(setup, program, inputs=(), workers=1, **options):
    name, count, dealer, options = _settings(setup, options)
    settings = Settings(name, None, dealer, **options)

    def body(channel):
        stage = PlannedChannel(channel)
        return stage, record(
            stage, settings, with_context(program), _own(inputs, channel.id), workers
        )

    outcome = run_in_memory([body] * count)
    stage, party = outcome.results[0]
    assert not any(outcome.received), "only public messages may travel"
    assert len({Needs(each.trace).digest() for each, _ in outcome.results}) == 1
    run = Costs([each for each, _ in outcome.results], Link(), dealer, False).on_the_fly()
    sent = [[mesh.sent(party) for party in range(count + bool(dealer))] for mesh in run.meshes]
    return SimpleNamespace(
        sent=list(map(sum, zip(*sent, strict=True))),
        lanes=sent[1:],
        lane_kinds=[list(lane.channel.trace.kinds()) for lane in stage.workers],
        rounds=stage.trace.rounds(),
        kinds=list(stage.trace.kinds()),
        revealed=party.revealed,
        trace=stage.trace,
    )


def assert_planned_exactly(setup, program, inputs=(), **options):
    """Returns the plan."""
    run, plan = real(setup, program, inputs, **options), planned(setup, program, inputs, **options)
    assert (plan.kinds, plan.lane_kinds, plan.lanes) == (run.kinds, run.lane_kinds, run.lanes)
    assert (plan.rounds, plan.sent, plan.revealed) == (run.rounds, run.sent, run.revealed)
    return plan
