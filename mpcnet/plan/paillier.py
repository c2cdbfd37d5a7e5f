"""The dry run of a split network under `paillier`.

The real training and prediction run with roles that encrypt nothing and compute no layer. They
record the rounds of `paillier.interactive`, whose sizes follow from the same public packings.
"""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from mpcnet.config.job_file import Job
from mpcnet.config.party_file import PartyFile
from mpcnet.ml.scaling import Floats
from mpcnet.models.context import RunContext
from mpcnet.models.split import examples, parts
from mpcnet.models.split.design import Design
from mpcnet.models.split.examples import Examples, Inputs
from mpcnet.models.split.paillier.engines import work_alone
from mpcnet.models.split.paillier.interactive import Side, Terms
from mpcnet.models.split.paillier.network import Losses, Optimizers, Role
from mpcnet.models.split.paillier.packing import Packing
from mpcnet.models.split.parts import SavedPart
from mpcnet.models.split.running import SplitRun
from mpcnet.online import Party
from mpcnet.online.protocols.planned import PlannedChannel
from mpcnet.plan.sizes import Sizes
from mpcnet.plan.stand_ins import Example, encoded, is_here, stand_ins, with_saved_model
from mpcnet.plan.timeline import PRODUCT

# Seconds with a key of 2,048 bits. They are taken to grow with the cube of its length.
_HOST_SETUP, _GUEST_SETUP = 0.12, 0.16  # the key and the randomizers' tables
_HOST_ENCRYPTION, _GUEST_ENCRYPTION, _DECRYPTION = 0.8e-3, 2.3e-3, 3.2e-3
_WEIGHT_BIT = 1.7e-6  # for each bit of each weight in a weighted sum of ciphertexts
_VALUE_BITS = 32  # of a usual gradient or step


def inputs(job: Job, files: Mapping[int, PartyFile], sizes: Sizes) -> dict[int, Inputs]:
    """Stand-ins for every party's examples, and for its part of a saved model."""
    assert job.data is not None
    part = None
    if any("model" in file.inputs for file in files.values()):
        file = with_saved_model(files)
        part = parts.read(file.inputs["model"], job, file.id)
    read, wanted = {}, dict[int, Example]()
    for party, file in files.items():
        if is_here(file, job.task) and (part is None or is_here(file, "model")):
            read[party] = encoded(examples.load(job, file).own)
    if part is not None:
        design = part.header.model
        wanted = {party: _example(design, party) for party in job.data.owners}
        if job.trains:
            job = examples.with_classes(job, design.classes)
            sizes = replace(sizes, labels=design.guest)
    blank = part and _BlankPart(part.path, part.header, {})
    owners = stand_ins(job, read, sizes, wanted, None)
    return {party: Inputs(own, blank, 1, _started) for party, own in owners.items()}


def _example(design: Design, party: int) -> Example:
    if party not in design.bottoms:
        return Example("table", (0,))
    shape = design.bottoms[party].shape
    return Example(design.form, (math.prod(shape),) if design.form == "table" else shape)


class _BlankPart(SavedPart):
    """Any party's part of a saved model, with ones for its scaling."""

    def tensor(self, name: str, shape: tuple[int, ...], kinds: str = "fi") -> np.ndarray:
        return np.ones(shape)


class _CountedSide(Side):
    """Records the rounds between the guest and all hosts, alike at every party."""

    def __init__(self, channel: PlannedChannel, terms: Terms, precision: int) -> None:
        super().__init__(channel, terms, precision)
        self._planned = channel
        for host in terms.hosts:
            self._work(host, _HOST_SETUP)
            self._work(terms.guest, _GUEST_SETUP)
        self._to_guest(dict.fromkeys(terms.hosts, 2 * self._ciphertext_bytes))

    def start(self) -> None:
        self._products({x: [self._update(x, self._start_rows(x))] for x in self.terms.hosts})
        self._updated()

    def forward(self, rows: int) -> None:
        packings = {host: self._forward(host, rows) for host in self.terms.hosts}
        self._products({host: [x] for host, x in packings.items()}, self.scales.share_bits)
        self._to_guest({host: x.answered * self._plaintext_bytes for host, x in packings.items()})

    def step(self, rows: int, kept: int) -> None:
        self.forward(rows)
        hosts = self.terms.hosts
        if kept < rows:
            self._to_hosts({x: 4 * (kept if feed.learns else rows) for x, feed in hosts.items()})
        self._products(
            {
                host: [self._update(host, kept), self._backward(host, kept)]
                if feed.learns
                else [self._update(host, rows)]
                for host, feed in hosts.items()
            }
        )
        self._updated()

    def _products(self, packings: Mapping[int, list[Packing]], bits: int = _VALUE_BITS) -> None:
        """Each host's offers, and the guest's answers with weights of so many bits."""
        offered = {host: sum(x.offered for x in some) for host, some in packings.items()}
        answered = {host: sum(x.answered for x in some) for host, some in packings.items()}
        terms = sum(x.answered * x.inner * x.across for some in packings.values() for x in some)
        for host, count in offered.items():
            self._work(host, count * _HOST_ENCRYPTION)
        self._to_guest({host: count * self._ciphertext_bytes for host, count in offered.items()})
        seconds = sum(answered.values()) * _GUEST_ENCRYPTION + terms * bits * _WEIGHT_BIT
        self._work(self.terms.guest, seconds)
        self._to_hosts({host: count * self._ciphertext_bytes for host, count in answered.items()})
        for host, count in answered.items():
            self._work(host, count * _DECRYPTION)

    def _to_guest(self, sizes: Mapping[int, int]) -> None:
        self._planned.record_round({(host, self.terms.guest): x for host, x in sizes.items()})

    def _to_hosts(self, sizes: Mapping[int, int]) -> None:
        self._planned.record_round({(self.terms.guest, host): x for host, x in sizes.items()})

    def _work(self, party: int, seconds: float) -> None:
        seconds *= (self.terms.key_bits / 2048) ** 3
        self._planned.trace.work((party,), 0, 0, round(seconds / PRODUCT))


@dataclass(frozen=True, repr=False)
class _CountedRole(Role[_CountedSide]):
    width: int | None  # of the outputs, at the guest

    def outputs(self, features: Floats) -> Floats | None:
        self.side.forward(len(features))
        return None if self.width is None else np.zeros((len(features), self.width))

    def step(self, features: Floats, kept: int, optimizers: Optimizers, losses_of: Losses) -> None:
        """Returns no losses, so that training does not stop early."""
        self.side.step(len(features), kept)


class _CountedRun(SplitRun):
    def hand_out(self, values: Floats | None, shape: tuple[int, ...], to: Sequence[int]) -> None:
        channel, guest = self.party.engine.channel, self.design.guest
        assert isinstance(channel, PlannedChannel)
        channel.record_round({(guest, x): 8 * math.prod(shape) for x in to if x != guest})


@contextlib.contextmanager
def _started(
    party: Party, job: Job, design: Design, inputs: Inputs, examples: Examples, context: RunContext
) -> Iterator[SplitRun]:
    """The counterpart of `running.started`."""
    channel, layer = party.engine.channel, job.model.interactive
    assert isinstance(channel, PlannedChannel)
    work_alone(channel, job.precision)
    terms = Terms(design.guest, design.hosts, design.size, layer.key_bits)
    side = _CountedSide(channel, terms, job.precision)
    if inputs.part is None:
        side.start()
    else:
        side.restore(side.shares, inputs.part.header.updates)
    width = design.outputs if party.id == design.guest else None
    role = _CountedRole(side, design.network(party.id, layer.dropout), width)
    yield _CountedRun(party, design, role, examples, None)
