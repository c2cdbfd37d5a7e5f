"""The one place that calls the tokenizers library, whose interface changed with its release 1.0."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from mpcnet.ml.importers.hub.config_files import needs

Text = str | Sequence[str]  # one text, or a pair

_PROBE = "a", "b \U0001f5ff"  # a pair, with a character that few vocabularies have


class Backend:
    """Runs a tokenizer.json. Whatever the library refuses is a ValueError that quotes no text."""

    def __init__(self, definition: str, keeps_end: bool = False, splits: bool = False) -> None:
        self._library, self._splits_special = needs("tokenizers"), splits
        self._side = "left" if keeps_end else "right"  # that truncation takes tokens from
        self._compiles = hasattr(self._library.Tokenizer, "compile")
        with _guarded():
            loaded = self._library.Tokenizer.from_str(definition)
            self._tokenizer = loaded.compile() if self._compiles else loaded
            self.vocabulary: dict[str, int] = self._tokenizer.get_vocab()
        probes = [_PROBE[0], _PROBE]
        whole, bare = self.encode(probes), self.encode(probes, special=False)
        self.sample = whole[1]  # the encoding of a pair
        # How many tokens, such as [CLS], every text gets, and every pair.
        self.added = [len(ours) - len(plain) for ours, plain in zip(whole, bare, strict=True)]

    def encode(self, texts: Sequence[Text], limit: int = 0, special: bool = True) -> list[Any]:
        """Encodings with `ids` and `type_ids`, not padded, and cut to `limit` tokens if given."""
        tokenizer, side = self._tokenizer, self._side
        batch = [text if isinstance(text, str) else tuple(text) for text in texts]
        with _guarded():
            if self._compiles:
                cut = self._library.Truncation(limit, direction=side) if limit else None
                options = {"add_special_tokens": special, "padding": None, "truncation": cut}
                options["encode_special_tokens"] = self._splits_special
                return list(tokenizer.encode_batch(batch, **options))
            tokenizer.encode_special_tokens = self._splits_special
            tokenizer.no_padding()
            tokenizer.no_truncation()
            if limit:
                tokenizer.enable_truncation(limit, direction=side)
            return list(tokenizer.encode_batch_fast(batch, add_special_tokens=special))

    def decode(self, ids: list[int]) -> str:
        """The text of some ids, without special tokens. An id that no token has gives no text."""
        return str(self._tokenizer.decode(ids))


@contextmanager
def _guarded() -> Iterator[None]:
    """The library raises plain exceptions and panics, and may quote its input."""
    try:
        yield
    except BaseException as error:
        if isinstance(error, Exception) or type(error).__name__ == "PanicException":
            raise ValueError("the tokenizers library refuses this") from None
        raise
