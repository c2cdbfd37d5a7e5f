"""Where tokens stand in their text. From its release 1.0 on, the tokenizers library does not say.

A text can be cut after n tokens at a place where the part before it gives exactly those n tokens.
"""

import unicodedata

from mpcnet.ml.importers.hub.text import Tokenizer

# A part of a word may have more tokens than the whole word, but not by more than this.
_SLACK = 128


def surroundings(tokenizer: Tokenizer, question: str | None = None) -> tuple[list[int], list[int]]:
    """The ids that stand before a text and after it, or around the context of this question."""
    probes = [text if question is None else (question, text) for text in ("", "a")]
    without, with_one = (encoding.ids for encoding in tokenizer.tokenize(probes))
    start = next((at for at, x in enumerate(without) if with_one[at] != x), len(without))
    return without[:start], without[start:]


class Offsets:
    """The character offsets of the `count` tokens that truncation has kept of a text."""

    def __init__(self, tokenizer: Tokenizer, text: str, count: int) -> None:
        self.text, self._tokenizer, self._count = text, tokenizer, count
        self._before, self._after = map(len, surroundings(tokenizer))
        self._ids = self._start(len(text))
        self._skipped = len(self._ids) - count if tokenizer.keeps_end else 0
        self._cuts = {0: 0, len(self._ids): len(text)}  # the last place after so many tokens
        self._search(0, [], len(text), self._ids)

    def _start(self, characters: int) -> list[int]:
        (encoding,) = self._tokenizer.tokenize([self.text[:characters]])
        return list(encoding.ids[self._before : len(encoding) - self._after])

    def _search(self, low: int, below: list[int], high: int, above: list[int]) -> None:
        """Find the cuts between two places, given the ids up to each. Halving passes quickly over
        what adds no token, and over what was not kept."""
        kept = range(self._skipped - _SLACK, self._skipped + self._count + _SLACK)
        if high - low < 2 or below == above or len(above) < kept.start or len(below) > kept.stop:
            return
        ids = self._start(middle := (low + high) // 2)
        if ids == self._ids[: len(ids)]:
            self._cuts[len(ids)] = max(middle, self._cuts.get(len(ids), 0))
        self._search(low, below, middle, ids)
        self._search(middle, ids, high, above)

    def span(self, first: int, last: int) -> tuple[int, int]:
        """The characters of these tokens and those between, without outer spaces. A character
        that is spelt with several tokens counts for each of them."""
        start = self._cuts[max(x for x in self._cuts if x <= self._skipped + first)]
        end = self._cuts[min(x for x in self._cuts if x > self._skipped + last)]
        start += len(part := self.text[start:end]) - len(part.lstrip())
        return start, start + len(part.strip())

    def words(self, first: int, last: int) -> tuple[int, int]:
        """These tokens, extended to whole words."""
        while first > 0 and self._continues(first):
            first -= 1
        while last + 1 < self._count and self._continues(last + 1):
            last += 1
        return first, last

    def _continues(self, token: int) -> bool:
        """Whether a token is in the word of the one before it. WordPiece marks that with ##.

        Otherwise a word is a run of digits, or of letters of a script that puts spaces between
        words, for which not being wide stands.
        """
        place, cut = self._skipped + token, self._cuts.get(self._skipped + token)
        if cut is None or self._tokenizer.decode([self._ids[place]]).startswith("##"):
            return cut is None or not self.text.startswith("#", cut)
        pair = self.text[max(cut - 1, 0) : cut + 1]
        if self._tokenizer.decode([self._ids[place - 1]]) == " ":  # a word's space, by itself
            return not pair.isspace()
        narrow = all(unicodedata.east_asian_width(x) != "W" for x in pair)
        return len(pair) == 2 and (pair.isdigit() or (pair.isalpha() and narrow))
