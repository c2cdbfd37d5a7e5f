"""A party's part of a split network, in its `model.shares`: see docs/reference/formats.md."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import Field

from mpcnet.config.job_file import Job
from mpcnet.data import alignment, shares_file
from mpcnet.data.coding import Coding
from mpcnet.errors import DisagreementError, InputError
from mpcnet.ml.scaling import Moments
from mpcnet.models import saved_model
from mpcnet.models.split.design import Design
from mpcnet.models.split.paillier.packing import Integers
from mpcnet.models.split.paillier.scales import Scales
from mpcnet.online import Party

Count = Annotated[int, Field(ge=0, lt=1 << 63)]


class Header(saved_model.BaseHeader):
    """The same at every party, but for `party` and the `own_` entries."""

    model: Design
    updates: Count  # of the interactive weights, their drawing included
    epochs: Count
    own_shape: tuple[int, ...]  # of its part of an example
    own_coding: Coding | None  # of its table


@dataclass(frozen=True, repr=False)
class SavedPart:
    path: Path
    header: Header
    tensors: dict[str, np.ndarray]

    def tensor(self, name: str, shape: tuple[int, ...], kinds: str = "fi") -> np.ndarray:
        found = self.tensors.get(name)
        if found is None or found.shape != shape or found.dtype.kind not in kinds:
            raise saved_model.invalid(self.path)
        return found

    def moments(self, prefix: str, width: int) -> Moments:
        return Moments(*(self.tensor(prefix + name, (width,)) for name in ("mean", "spread")))

    def share(self, host: int, shape: tuple[int, ...]) -> Integers:
        size = share_bytes(Scales(self.header.precision, self.header.updates))
        return unpacked(self.tensor(f"share.{host}", (*shape, size), "u"))


def share_bytes(scales: Scales) -> int:
    return scales.share_bits // 8 + 1


def packed(share: Integers, scales: Scales) -> np.ndarray:
    """A share's integers as bytes along a further axis."""
    size = share_bytes(scales)
    data = b"".join(number.to_bytes(size, "little", signed=True) for number in share.flat)
    return np.frombuffer(data, np.uint8).reshape(*share.shape, size)


def unpacked(data: np.ndarray) -> Integers:
    rows = data.reshape(-1, data.shape[-1])
    numbers = [int.from_bytes(row.tobytes(), "little", signed=True) for row in rows]
    return np.array(numbers, object).reshape(data.shape[:-1])


def encode(header: Header, own: Mapping[str, np.ndarray], shares: Mapping[int, Integers]) -> bytes:
    scales = Scales(header.precision, header.updates)
    tensors = {**own, **{f"share.{host}": packed(x, scales) for host, x in shares.items()}}
    return shares_file.encode(header.model_dump(mode="json"), tensors)


def read(path: Path, job: Job, party: int) -> SavedPart:
    """This party's file, if it can serve the job as far as can be told without a peer."""
    header, tensors = saved_model.decode(path, job, party, Header)
    header.model.check_job(job)
    return SavedPart(path, header, tensors)


def check_together(party: Party, part: SavedPart | None) -> None:
    """All parties stop unless their parts are of one run like this one, or none has a part."""
    group, private = party.engine.channel.group, {"party", "own_shape", "own_coding", "label"}
    if not all(given := alignment.gather(party, group, bool(part), bool, "word").values()):
        if any(given):
            problem = "only some parties have an input `model`; all name theirs, or none does"
            party.engine.fail_together(DisagreementError(problem))
        return
    assert part is not None
    saved_model.check_one_run(party, part.header.model_dump_json(exclude=private))
    if part.header.protocol != party.engine.protocol.name:
        party.engine.fail_together(
            InputError(
                f"{part.path} was made under {part.header.protocol}, and this run is "
                f"{party.engine.protocol.name}; use --emulate if and only if training did"
            )
        )
