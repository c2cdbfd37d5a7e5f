"""A model's tokenizer as public data, with which the owner of a text tokenizes it.

It may come from a peer. So it is limited in size and in its number of steps, and to kinds of steps
that run no pattern or program of their author's. No message quotes a text.
"""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import numpy.typing as npt
from pydantic import ConfigDict, Field

from mpcnet.errors import ConfigError, InputError
from mpcnet.ml.importers.blueprint import Public, UnsupportedModelError
from mpcnet.ml.importers.hub import text_files
from mpcnet.ml.importers.hub.beside import read_json
from mpcnet.ml.importers.hub.text_backend import Backend, Text

MAX_BYTES = 15 << 20  # as compact JSON
MAX_IDS = 1 << 20
MAX_TOKENS = 8192  # of a text
MAX_STEPS = 32

_STEPS = {
    "Sequence",
    *("BertNormalizer", "Lowercase", "NFC", "NFD", "NFKC", "NFKD", "Nmt", "Strip", "StripAccents"),
    *("BertPreTokenizer", "Digits", "Metaspace", "Punctuation", "Whitespace", "WhitespaceSplit"),
    *("BertProcessing", "RobertaProcessing", "TemplateProcessing"),
    *("BPEDecoder", "ByteFallback", "ByteLevel", "Fuse", "WordPiece"),
}
_AT_ONCE = 1024  # texts

Id = Annotated[int, Field(ge=0, lt=MAX_IDS)]


class Tokenizer(Public):
    """`definition` is a tokenizer.json of version 1.0 that neither pads nor truncates."""

    model_config = ConfigDict(defer_build=True)

    definition: Annotated[str, Field(max_length=MAX_BYTES, repr=False)]
    size: Annotated[int, Field(ge=1, le=MAX_IDS)]  # one more than the largest id
    pad: Id
    typed: bool = True  # whether the model is told which text of a pair a token is from
    keeps_end: bool = False  # whether truncation takes tokens from the start

    @cached_property
    def _backend(self) -> Backend:
        """Only a party that has a text builds it, and so needs the library."""
        with suppress(ValueError, AttributeError, TypeError, RecursionError):
            parts = json.loads(self.definition)
            if parts.get("version") == text_files.VERSION and not _foreign(parts):
                backend = Backend(self.definition)
                ids = self.pad, *backend.sample.ids, *backend.vocabulary.values()
                if max(ids) < self.size and max([0, *backend.sample.type_ids]) <= 1:
                    return backend
        raise InputError(
            "the model's tokenizer does not work with this party's release of the tokenizers "
            "library; install the release that the model's owner has, or ask it to save the "
            "tokenizer again"
        )

    def encode(
        self,
        texts: Sequence[Text],
        max_tokens: int,
        truncate: bool = False,
        where: Callable[[int], str] = "text {}".format,
    ) -> npt.NDArray[np.int32]:
        """For each text or pair, three rows: its ids padded at the end, its mask, and its types."""
        backend, rows = self._backend, np.zeros((len(texts), 3, max_tokens), np.int32)
        rows[:, 0] = self.pad
        if max_tokens <= (added := backend.added[len(texts) > 0 and not isinstance(texts[0], str)]):
            raise ConfigError(f"max_tokens must be above {added}, which the tokenizer adds itself")
        limit = max_tokens if truncate else None
        for start in range(0, len(texts), _AT_ONCE):
            try:
                encodings = backend.encode(texts[start : start + _AT_ONCE], limit, self.keeps_end)
            except ValueError:
                raise InputError(
                    f"{where(start)} or a later one: the model's tokenizer fails on the text; "
                    "ask the model's owner to check its tokenizer files"
                ) from None
            for row, encoding in enumerate(encodings, start):
                if (count := len(encoding)) > max_tokens:
                    raise InputError(
                        f"{where(row)}: the text is longer than {max_tokens:,} tokens; shorten it, "
                        "raise max_tokens, or set truncate to true"
                    )
                if not count:
                    raise InputError(f"{where(row)}: the text is empty; fill it in or remove it")
                rows[row, 0, :count], rows[row, 1, :count] = encoding.ids, 1
                rows[row, 2, :count] = encoding.type_ids if self.typed else 0
        return rows

    def decode(self, ids: Sequence[int] | npt.NDArray[np.integer[Any]]) -> str:
        """The text of some ids, without special tokens."""
        return self._backend.decode([int(token) for token in ids])


def read_tokenizer(folder: Path) -> Tokenizer | None:
    """The tokenizer in a model's folder, as transformers would set it up, or None if it has none.

    It is in tokenizer.json, in vocab.txt, or in vocab.json and merges.txt.
    """
    names = ("tokenizer.json", "vocab.txt", "vocab.json")
    path = next((folder / name for name in names if (folder / name).is_file()), None)
    if path is None:
        return None
    options = read_json(folder / "tokenizer_config.json")
    if "added_tokens_decoder" not in options:
        options |= read_json(folder / "special_tokens_map.json")
    try:
        return _read(path, options)
    except UnsupportedModelError:
        raise
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise InputError(
            f"{path} is damaged, does not fit tokenizer_config.json, or is over the limit of "
            f"{MAX_IDS:,} tokens or {MAX_BYTES >> 20} MiB; save the tokenizer again"
        ) from None


def _read(path: Path, options: Mapping[str, Any]) -> Tokenizer:
    parts = text_files.read_definition(path, options)
    if foreign := _foreign(parts):
        raise UnsupportedModelError(foreign)
    definition = json.dumps(parts | {"padding": None}, ensure_ascii=False, separators=(",", ":"))
    vocabulary = Backend(definition).vocabulary
    own = vocabulary if path.name == "tokenizer.json" else parts["model"]["vocab"]
    style = text_files.style_of(own)
    roles = text_files.roles_of(style, options)
    ids = {role: vocabulary.get(token["content"]) for role, token in roles.items()}
    pads = ids.get("pad_token"), (parts["padding"] or {}).get("pad_id"), ids.get("eos_token"), 0
    return Tokenizer(
        definition=definition,
        size=max(vocabulary.values()) + 1,
        pad=next(pad for pad in pads if pad is not None),
        typed=style == "bert",
        keeps_end=options.get("truncation_side") == "left",
    )


def _foreign(definition: Mapping[str, Any]) -> list[str]:
    """What a tokenizer.json holds that is not run."""
    steps = [step for stage in text_files.STAGES for step in _steps(definition.get(stage))]
    found = [f"the tokenizer step {str(step)[:40]}" for step in steps if step not in _STEPS]
    if len(steps) > MAX_STEPS:
        found.append(f"a tokenizer of over {MAX_STEPS} steps")
    if definition.get("model", {}).get("dropout"):
        found.append("a tokenizer with dropout")
    return found


def _steps(stage: Mapping[str, Any] | None) -> Iterator[Any]:
    if stage is not None:
        # The library tells a step by its fields where they do not fit its type.
        yield f"{stage.get('type')} with a pattern" if "pattern" in stage else stage.get("type")
        for key, texts in (("single", 1), ("pair", 2)):
            if sum("Sequence" in piece for piece in stage.get(key, ())) > texts:
                yield f"{stage.get('type')} that repeats a text"
        for key in ("normalizers", "pretokenizers", "processors", "decoders"):
            for inner in stage.get(key, ()):
                yield from _steps(inner)
