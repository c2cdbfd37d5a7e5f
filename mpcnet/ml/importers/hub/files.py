"""A model's files, in a folder or on the hub. Only JSON, text and safetensors are ever read."""

import json
import math
import os
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from mpcnet.errors import InputError
from mpcnet.ml.importers.blueprint import Array
from mpcnet.ml.importers.hub.config_files import read_json

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
PREPARATION = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.txt",
    "vocab.json",
    "merges.txt",
    "preprocessor_config.json",
]
# What sentence-transformers and generation read. They are fetched with config.json.
_SETTINGS = ["modules.json", "*sentence_*.json", "generation_config.json", "processor_config.json"]

# A bfloat16 is read as the upper half of a float32.
FLOATS = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_TYPES = FLOATS | {"I64": "<i8"}


class Stored(NamedTuple):
    """Where a tensor lies."""

    path: Path
    offset: int
    kind: str
    shape: tuple[int, ...]

    def load(self) -> Array:
        try:
            count = math.prod(self.shape)
            flat = np.fromfile(self.path, _TYPES[self.kind], count, offset=self.offset)
            if self.kind == "BF16":
                flat = (flat.astype(np.uint32) << 16).view(np.float32)
            return flat.reshape(self.shape)
        except (OSError, ValueError):
            raise InputError(f"{self.path} changed while it was being read: run again") from None


def _tensors_in(path: Path) -> dict[str, Stored]:
    """The library checks the file. The data is read directly, since NumPy has no bfloat16."""
    try:
        with safe_open(path, "numpy"), path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length))
    except (OSError, SafetensorError):
        raise InputError(
            f"{path} is missing, or is not a whole safetensors file: download or save it again "
            "(a git clone needs `git lfs pull`)"
        ) from None
    header.pop("__metadata__", None)
    return {
        name: Stored(path, 8 + length + x["data_offsets"][0], x["dtype"], tuple(x["shape"]))
        for name, x in header.items()
    }


def _download(name: str, files: Sequence[str], revision: str | None) -> Path:
    """The folder in the hub's cache that holds whichever of the files the repository has."""
    try:
        from huggingface_hub import errors, snapshot_download
    except ImportError:
        raise InputError(
            f"there is no folder {name}, and downloading a model by name needs an extra: "
            'pip install ".[hub]"'
        ) from None
    bars = import_module("huggingface_hub.utils")
    quiet = bars.are_progress_bars_disabled()
    bars.disable_progress_bars()
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=list(files)))
    except errors.HFValidationError:
        cause = "that cannot be a model's name on Hugging Face: correct it"
    except Exception as error:  # the client's errors differ by version and transport
        responses = (getattr(x, "response", None) for x in (error, error.__cause__))
        statuses = {getattr(response, "status_code", None) for response in responses}
        cause = (
            "Hugging Face serves no model of that name: correct it, or for a private or gated "
            "model set HF_TOKEN"
            if statuses & {401, 403, 404}
            else f"no model of that name could be downloaded ({type(error).__name__}): check the "
            "network and the disk, or copy the model's folder to this host"
        )
    finally:
        if not quiet:
            bars.enable_progress_bars()
    raise InputError(f"there is no folder {name}, and {cause}")


class Files:
    """A model's folder. A name is downloaded in steps, so that a refusal comes early."""

    def __init__(self, source: str | Path) -> None:
        self.source, self.folder = source, Path(source)
        self._local = os.path.exists(source)
        if not self._local:
            self.folder = _download(str(source), ["config.json", *_SETTINGS], None)
        elif not self.folder.is_dir():
            raise InputError(f"{source} is a file: name the folder that holds config.json")

    def fetch(self, *names: str) -> None:
        if not self._local:  # the cache names a folder after its revision
            _download(str(self.source), names, self.folder.name)

    def mapping(self, name: str) -> dict[str, Any]:
        """A JSON file of keys and values."""
        if not os.path.isfile(self.folder / name):
            raise InputError(
                f"{self.source} has no {name}: give a model as transformers' save_pretrained "
                "writes it"
            )
        return read_json(self.folder / name)

    def tensors(self, part: str = "") -> dict[str, Stored]:
        """The tensors stored in the folder, or in `part`, a subfolder's name with its slash.

        It also fetches the tokenizer's files, or the images' settings.
        """
        self.fetch(part + _WEIGHTS, _INDEX, *PREPARATION)
        if (self.folder / part / _WEIGHTS).exists():
            return _tensors_in(self.folder / part / _WEIGHTS)
        if part or not (self.folder / _INDEX).exists():
            raise InputError(
                f"{self.source} has no {part}{_WEIGHTS}. Pickled weights, such as "
                "pytorch_model.bin, can run code and are never read: load the model in its own "
                "library, and write it with save_pretrained"
            )
        places = self.mapping(_INDEX).get("weight_map")
        if not isinstance(places, dict) or not all(map(_is_shard, places.values())):
            raise InputError(
                f"{self.folder / _INDEX}: weight_map must name .safetensors files beside it"
            )
        shards = sorted(set(places.values()))
        self.fetch(*shards)
        return {k: x for shard in shards for k, x in _tensors_in(self.folder / shard).items()}


def _is_shard(name: Any) -> bool:
    return isinstance(name, str) and Path(name).name == name and name.endswith(".safetensors")
