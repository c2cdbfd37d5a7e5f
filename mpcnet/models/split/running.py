"""A party's side of a split network at work, and the record of what that shows to whom."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from mpcnet.config.job_file import Job
from mpcnet.data.own_data import Rows
from mpcnet.ml.scaling import Floats
from mpcnet.ml.training import batches_of, mode
from mpcnet.models.checkpoints.checkpointer import POLL_PRODUCTS, Checkpointer
from mpcnet.models.context import CheckpointStore, RunContext
from mpcnet.models.predictions import Results
from mpcnet.models.split.design import Design
from mpcnet.models.split.examples import Examples, Inputs
from mpcnet.models.split.paillier.engines import work_alone
from mpcnet.models.split.paillier.interactive import GuestSide, HostSide, Side, Terms
from mpcnet.models.split.paillier.network import Guest, Host, Role
from mpcnet.models.split.paillier.workers import Workers
from mpcnet.observer import Observer
from mpcnet.online import Party

_STEPS_PER_POLL = 4


@dataclass(frozen=True, repr=False)
class SplitRun:
    party: Party
    design: Design
    role: Role[Side]
    examples: Examples
    checkpoints: CheckpointStore | None

    def shown(self, what: str, shape: tuple[int, ...], to: Sequence[int]) -> None:
        """List something in the report's `revealed`. Every party lists the same."""
        self.party.engine.revealed[what, shape, tuple(sorted(set(to)))] += 1

    def went_forward(self, rows: int) -> None:
        for host in self.design.hosts:
            what = f"party {host}'s part of the interactive layer's pre-activations"
            self.shown(what, (rows, self.design.size), [self.design.guest])

    def went_backward(self, rows: int, of: int) -> None:
        learners = {host: feed for host, feed in self.design.hosts.items() if feed.learns}
        if rows < of and learners:
            self.shown("which rows of a batch are the hardest", (rows,), list(learners))
        for host, feed in learners.items():
            what = f"each row's gradient of party {host}'s activations, which shows its label"
            self.shown(what, (rows, feed.width), [host])

    def pace(self, every: int | None = None, *, adds: bool = False) -> Checkpointer:
        """A step's encryption costs far more than a poll, so polls are frequent."""
        products = POLL_PRODUCTS // _STEPS_PER_POLL
        return Checkpointer(self.party.engine, self.checkpoints, products, every, adds=adds)

    def outputs(
        self, rows: Rows, observer: Observer, activity: str, pace: Checkpointer | None = None
    ) -> Floats | None:
        """The top network's outputs in eval mode. Only the guest gets them."""
        results = Results(self.design.rows_at_once)
        checking = pace.checking if pace else contextlib.nullcontext
        if pace:
            pace.resume(results.load)
        parts = batches_of(rows, results.size)
        with checking():
            results.check([len(part) * (self.party.id == self.design.guest) for part in parts])
        with mode(self.role.network, False):
            for part in parts[results.steps :]:
                if pace:
                    pace.reach(results.steps, results.news)
                results.add(self.role.outputs(self.examples.features(part)))
                self.went_forward(len(part))
                observer.progress(results.steps, len(parts), activity)
        with checking():
            return results.whole()

    def hand_out(
        self, values: Floats | None, shape: tuple[int, ...], to: Sequence[int]
    ) -> Floats | None:
        """Send the guest's values to the parties listed."""
        channel, guest = self.party.engine.channel, self.design.guest
        if values is not None:
            buffers = [np.ascontiguousarray(values, "<f8").ravel()]
            channel.exchange({party: buffers for party in to if party != guest}, {})
            return values if guest in to else None
        wanted = {guest: [8 * int(np.prod(shape))]} if channel.id in to else {}
        arrived = channel.exchange({}, wanted)
        return arrived[guest][0].view("<f8").reshape(shape) if arrived else None


@contextlib.contextmanager
def started(
    party: Party, job: Job, design: Design, inputs: Inputs, examples: Examples, context: RunContext
) -> Iterator[SplitRun]:
    """Make the keys, and draw the weights or take the saved ones."""
    channel, layer, part = party.engine.channel, job.model.interactive, inputs.part
    encrypted = party.engine.protocol.hides_values
    terms = Terms(design.guest, design.hosts, design.size, layer.key_bits, encrypted)
    role: Guest | Host
    with Workers(inputs.threads if encrypted else 1) as workers:
        context.observer.stage("making keys")
        with party.phase("keys"):
            work_alone(channel, job.precision)
            network = design.network(party.id, layer.dropout)
            if party.id == design.guest:
                role = Guest(GuestSide(channel, terms, job.precision, workers), network)
            else:
                role = Host(HostSide(channel, terms, job.precision, workers), network)
            if part is not None:
                shares = {host: part.share(host, x.shape) for host, x in role.side.shares.items()}
                role.side.restore(shares, part.header.updates)
                state = role.network.state_dict().items()
                role.network.load_state_dict({k: part.tensor(k, x.shape) for k, x in state})
            elif isinstance(role, Guest):
                role.side.start(design.deviation)
            else:
                role.side.start()
        yield SplitRun(party, design, role, examples, context.checkpoints)
