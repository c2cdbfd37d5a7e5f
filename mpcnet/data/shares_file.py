"""The container of `model.shares`, checkpoints and openings: see docs/reference/formats.md.

It is a safetensors file whose metadata holds a format's name and version, a JSON header, and a
checksum over all of these and the tensors. The checksum finds damage; it is not a signature.
"""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
import safetensors.numpy
from pydantic_core import from_json
from safetensors import SafetensorError

from mpcnet.errors import InputError, IntegrityError, OutputError
from mpcnet.kernels import memory

MAX_HEADER_BYTES = 100_000_000  # the most that safetensors reads
_KINDS = {"u": "U", "i": "I", "f": "F"}


@dataclass(frozen=True)
class Format:
    """One kind of file. `noun` stands after "this party's"; `advice` is for a damaged file."""

    name: str
    version: int
    noun: str
    advice: str

    def encode(self, header: Mapping[str, object], tensors: Mapping[str, np.ndarray]) -> bytes:
        """The file's bytes. `header` must be plain JSON data."""
        return b"".join(self._pieces(header, tensors))

    def write(
        self, file: IO[bytes], header: Mapping[str, object], tensors: Mapping[str, np.ndarray]
    ) -> None:
        """Writes what `encode` gives to a buffered file, and copies no contiguous tensor."""
        for piece in self._pieces(header, tensors):
            file.write(piece)

    def decode(self, data: bytes, source: str) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """The header and tensors that were encoded. `source` names the file in errors."""
        damaged = IntegrityError(f"{source} is damaged or is no {self.noun}; {self.advice}")
        memory.require(len(data), f"reading {source}")
        try:
            tensors = safetensors.numpy.load(data)
            # The library gives metadata only for a path; it has just validated this JSON.
            length = int.from_bytes(data[:8], "little")
            metadata = json.loads(data[8 : 8 + length]).get("__metadata__") or {}
        except (SafetensorError, KeyError, ValueError):  # KeyError: a dtype that NumPy lacks
            raise damaged from None
        name, version, text = (metadata.get(key, "") for key in ("format", "version", "header"))
        if not metadata.keys() & {"checksum", "header"} and name != self.name:
            raise InputError(f"{source} holds tensors but no shares; name this party's {self.noun}")
        ours = (self.name, str(self.version))
        if metadata.get("checksum") == _checksum(*ours, text, tensors):
            # If the name or the version is not this one, it is they that were damaged.
            if (name, version) == ours and (header := _object(text)) is not None:
                return header, tensors
        elif name != self.name and re.fullmatch(r"mpcnet\.[a-z.]{1,40}", name):
            raise InputError(f"{source} has the format {name}; name this party's {self.noun}")
        elif re.fullmatch("[0-9]{1,9}", version) and int(version) > self.version:
            raise InputError(
                f"{source} has format version {int(version)}, and this mpcnet reads version "
                f"{self.version}; upgrade mpcnet"
            )
        raise damaged

    def _pieces(
        self, header: Mapping[str, object], tensors: Mapping[str, np.ndarray]
    ) -> list[bytes | memoryview]:
        """The file in parts, which the library cannot give without a copy of the whole."""
        # The widest types come first, so that every tensor is aligned.
        arrays = {
            name: np.asarray(tensor, tensor.dtype.newbyteorder("<"), order="C")
            for name, tensor in sorted(tensors.items(), key=lambda x: (-x[1].itemsize, x[0]))
        }
        text, version = json.dumps(dict(header), allow_nan=False), str(self.version)
        metadata = {"format": self.name, "version": version, "header": text}
        checksum = _checksum(self.name, version, text, arrays)
        table: dict[str, object] = {"__metadata__": {**metadata, "checksum": checksum}}
        end = 0
        for name, x in arrays.items():
            dtype = "BOOL" if x.dtype == bool else f"{_KINDS[x.dtype.kind]}{8 * x.itemsize}"
            table[name] = {"dtype": dtype, "shape": x.shape, "data_offsets": [end, end + x.nbytes]}
            end += x.nbytes
        head = json.dumps(table, separators=(",", ":")).encode()
        head += b" " * (-len(head) % 8)
        if len(head) > MAX_HEADER_BYTES:
            raise OutputError(
                f"the description in this party's {self.noun} would take {len(head):,} bytes, and "
                f"the limit is {MAX_HEADER_BYTES:,}; use fewer columns or categories"
            )
        return [len(head).to_bytes(8, "little"), head, *map(_bytes, arrays.values())]


MODEL = Format("mpcnet.shares", 1, "model.shares", "restore it from a copy or train again")
encode, decode = MODEL.encode, MODEL.decode


def _object(text: str) -> dict[str, Any] | None:
    try:
        header = from_json(text)  # which bounds the nesting
        json.dumps(header, allow_nan=False)
    except ValueError:
        return None
    return header if isinstance(header, dict) else None


def _bytes(tensor: np.ndarray) -> memoryview:
    return tensor.reshape(-1).view(np.uint8).data


def _checksum(name: str, version: str, header: str, tensors: Mapping[str, np.ndarray]) -> str:
    names = sorted(tensors)
    layout = [[key, tensors[key].dtype.name, tensors[key].shape] for key in names]
    preamble = json.dumps([name, version, header, layout], separators=(",", ":"))
    digest = hashlib.sha256(preamble.encode())
    for key in names:
        digest.update(_bytes(tensors[key]))
    return digest.hexdigest()
