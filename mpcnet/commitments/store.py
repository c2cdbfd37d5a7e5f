"""A party's folder of commitments, openings and receipts.

An opening or a receipt is named by its digest, and is never replaced. `NAME.json` says which
commitment stands for an input. Every file appears whole or not at all.
"""

import contextlib
import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from urllib.parse import quote

import numpy as np
from pydantic import ValidationError

from mpcnet.commitments import receipts
from mpcnet.commitments.records import Digest, Opening, Record, Strict, digest_of
from mpcnet.config.party_file import PartyFile
from mpcnet.data import arrays
from mpcnet.data.atomic import replacing
from mpcnet.data.shares_file import Format
from mpcnet.errors import InputError, IntegrityError, OutputError

OPENING = Format("mpcnet.opening", 1, "opening", "restore it from a backup")

Seed = Digest  # 32 bytes in hex

_LONGEST_NAME = 100


class _Header(Strict):
    record: Record
    seeds: dict[int, Seed]


def tensors_of(opening: Opening) -> dict[str, np.ndarray]:
    """An opening's arrays as they are stored. Those of an item have its place in the record."""
    tensors: dict[str, np.ndarray] = {"points": np.frombuffer(opening.points, np.uint8)}
    for kind, named in (("summand", opening.summand), ("values", opening.values)):
        if named is not None:
            items = enumerate(opening.record.items)
            tensors |= {f"{kind}.{place}": named[item.name] for place, item in items}
    return tensors


def opening_of(
    record: Record, seeds: Mapping[int, str], tensors: Mapping[str, np.ndarray], source: object
) -> Opening:
    """The reverse of `tensors_of`."""
    unfit = IntegrityError(f"{source} does not open its commitment; {OPENING.advice}")

    def part(kind: str) -> dict[str, np.ndarray] | None:
        if f"{kind}.0" not in tensors:
            return None
        found = {}
        for place, item in enumerate(record.items):
            words = tensors.get(f"{kind}.{place}")
            if words is None or words.dtype != np.uint64 or words.shape != item.shape:
                raise unfit
            found[item.name] = words
        return found

    points = tensors["points"].tobytes() if "points" in tensors else b""
    if digest_of(points) != record.points or not seeds or not seeds.keys() <= set(record.holders):
        raise unfit
    keys = {party: bytes.fromhex(seed) for party, seed in seeds.items()}
    return Opening(record, points, keys, part("summand"), part("values"))


def encode_opening(opening: Opening) -> bytes:
    header = _Header(record=opening.record, seeds={k: x.hex() for k, x in opening.seeds.items()})
    return OPENING.encode(header.model_dump(mode="json"), tensors_of(opening))


def decode_opening(data: bytes, source: object) -> Opening:
    given, tensors = OPENING.decode(data, str(source))
    try:
        header = _Header.model_validate(given)
    except ValidationError:
        raise IntegrityError(f"{source} is no valid opening; {OPENING.advice}") from None
    return opening_of(header.record, header.seeds, tensors, source)


def read_opening(path: Path) -> Opening:
    return decode_opening(arrays.read_bytes(path), path)


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @classmethod
    def of(cls, own: PartyFile) -> "Store":
        return cls(own.commitments or own.output / "commitments")

    def opening(self, digest: str) -> Opening | None:
        if not os.path.lexists(path := self.opening_path(digest)):
            return None
        opening = read_opening(path)
        if opening.record.digest != digest:
            raise IntegrityError(f"{path} opens another commitment; {OPENING.advice}")
        return opening

    def own_opening(self, digest: str, party: int, what: str) -> Opening:
        """An opening that this party made. It is an error if the store lacks it."""
        opening = self.opening(digest)
        if opening is None or party not in opening.seeds:
            raise IntegrityError(
                f"{self.folder} has no opening of party {party} for the commitment {digest} to "
                f"{what}; restore the folder from a backup, or name it as `commitments` in the "
                "party file"
            )
        return opening

    def opening_path(self, digest: str) -> Path:
        return self.folder / f"{digest}.opening"

    def receipt(self, digest: str) -> bytes | None:
        path = self.folder / f"{digest}.receipt.json"
        return arrays.read_bytes(path) if os.path.lexists(path) else None

    def standing(self, name: str) -> Record | None:
        """The commitment that `mpcnet commit` last made to an input."""
        if not os.path.lexists(path := self.standing_path(name)):
            return None
        return receipts.decode_commitment(arrays.read_bytes(path), path).record

    def standing_path(self, name: str) -> Path:
        """The file of that commitment. Upper case is escaped, as some file systems ignore it."""
        stem = "".join(
            f"%{ord(x):02X}" if "A" <= x <= "Z" or x == "." else quote(x, "") for x in name
        )
        if not 0 < len(stem) <= _LONGEST_NAME:
            raise InputError(f"an input's name is empty or too long to commit to: {name[:40]!r}")
        return self.folder / f"{stem}.json"

    def keep(self, opening: Opening) -> None:
        self._put(self.opening_path(opening.record.digest), encode_opening(opening), 0o600)

    def keep_receipt(self, receipt: receipts.Receipt) -> None:
        self._put(self.folder / f"{receipt.digest}.receipt.json", receipt.encode(), 0o600)

    def stand(self, name: str, commitment: bytes) -> None:
        self._put(self.standing_path(name), commitment, 0o644)

    def prepare(self) -> None:
        """Check that files can be written here."""
        with self._writing(), tempfile.TemporaryFile(dir=self.folder):
            pass

    def _put(self, path: Path, content: bytes, mode: int) -> None:
        with self._writing(), replacing(path, mode) as file:
            file.write(content)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            yield
        except OSError as error:
            raise OutputError(
                f"cannot write commitments to the folder {self.folder}: {error.strerror}; mend "
                "that, or name another as `commitments` in the party file"
            ) from None
