"""Labels as classes: which texts are the same class, and which cannot be classes at all.

The owners' distinct labels become public unless the job lists the classes. So whatever looks like a
measurement, an id or a slip is refused here, at its owner, first. No message quotes a label.
"""

import difflib
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from mpcnet.config.class_names import MAX_CHARACTERS, MAX_CLASSES, PAIRS, as_number, key
from mpcnet.config.column_names import canonical
from mpcnet.data.coding import MARKS
from mpcnet.data.faults import Faults

_MISSING = {*MARKS, "inf", "-inf"}
_RARE = 10  # times less frequent than a label that is spelt almost alike
_LIST = "correct it, or list the classes as data.classes in the job"
_MEASURED = (
    "to predict a number, set `model: {kind: linear}`, or `train.loss: mse` for a network or "
    "trees; or list the classes as data.classes in the job"
)


def ordered(labels: Iterable[str]) -> list[str]:
    """The distinct classes, each as first spelt: numbers by size, then words by their letters."""
    spellings: dict[str, str] = {}
    for label in labels:
        spellings.setdefault(
            key(label), label if as_number(canonical(label)) is None else key(label)
        )
    keys = sorted(spellings, key=lambda k: (as_number(k) is None, as_number(k) or 0, k))
    return [spellings[k] for k in keys]


def places_by_key(classes: Sequence[str]) -> dict[str, int]:
    """For an imported model's classes, the place of every key that a label may have.

    A name that two classes have is neither's. A number is a place, unless the names are numbers.
    """
    keys = list(map(key, classes))
    times = Counter(keys)
    places = {name: at for at, name in enumerate(keys) if times[name] == 1}
    if all(name == str(at) or not name.isdecimal() for at, name in enumerate(keys)):
        places |= {str(at): at for at in range(len(keys))}
    return places


@dataclass(frozen=True, repr=False)
class Labels:
    """An owner's labels: the distinct ones, and for each row its place among them."""

    names: list[str]
    codes: npt.NDArray[np.intp]
    texts: Sequence[str] | None = None  # each row's label as it is spelt

    @classmethod
    def of(
        cls, texts: Sequence[str], classes: Sequence[str] | None, where: Callable[[int], str]
    ) -> "Labels":
        """Check the labels, against `classes` if given. `where` names a row in messages."""
        spellings: dict[str, int] = {}
        spelt = np.array([spellings.setdefault(text, len(spellings)) for text in texts])
        places: dict[str, int] = {}
        codes = np.array([places.setdefault(key(text), len(places)) for text in spellings])[spelt]
        _, firsts, counts = np.unique(codes, return_index=True, return_counts=True)
        found: dict[str, str] = {}  # the first label with each problem
        for label, problem in _faults(dict(zip(places, counts.tolist(), strict=True)), classes):
            found.setdefault(problem, label)
        with Faults() as faults:
            faults.add(*(f"{where(int(firsts[places[x]]))}: {why}" for why, x in found.items()))
        return cls([texts[row].strip() for row in firsts], codes, texts)

    def take(self, rows: npt.NDArray[np.intp]) -> "Labels":
        """The labels of some rows. No class or spelling of the other rows remains."""
        if self.texts is None:
            return Labels(self.names, self.codes[rows])
        texts = [self.texts[row] for row in rows.tolist()]
        _, firsts, codes = np.unique(self.codes[rows], return_index=True, return_inverse=True)
        return Labels([texts[row].strip() for row in firsts], codes, texts)

    def first(self, count: int) -> "Labels":
        """The labels of the first rows, without the classes that only later rows have."""
        present, codes = np.unique(self.codes[:count], return_inverse=True)
        return Labels([self.names[code] for code in present], codes)

    def check_among(self, classes: Sequence[str], place: Callable[[int], str]) -> None:
        """Refuses the labels of a `test` table that are none of the training's classes."""
        known = set(map(key, classes))
        with Faults() as faults:
            for code in (code for code, name in enumerate(self.names) if key(name) not in known):
                faults.add(
                    f"{place(int((self.codes == code).argmax()))}: no training row has this label; "
                    "spell it as the `train` table does, or list the classes as data.classes in "
                    "the job"
                )

    def pair(self) -> list[str] | None:
        """If all labels mean 0 or 1, both classes as this owner spells them, present or not."""
        if not {key(name) for name in self.names} <= {"0", "1"}:
            return None
        first = self.names[0]
        style = str.upper if first.isupper() else str.title if first.istitle() else str.lower
        for pair in PAIRS:
            if {name.lower() for name in self.names} <= set(pair):
                return list(map(style, pair))
        return ["0", "1"]

    def among(self, classes: Sequence[str]) -> npt.NDArray[np.intp]:
        """Each row's place among classes that include all of this owner's."""
        places = {key(name): place for place, name in enumerate(classes)}
        return np.array([places[key(name)] for name in self.names], np.intp)[self.codes]


def _faults(counts: dict[str, int], classes: Sequence[str] | None) -> Iterator[tuple[str, str]]:
    """Labels, by their keys, that cannot be classes, and why."""
    known, plausible = set(map(key, classes or ())), {}
    for label, count in counts.items():
        if not label:
            yield label, "the label is empty; fill it in or remove the row"
        elif classes is not None:
            if label not in known:
                problem = "is not among data.classes of the job; correct it, or add it there"
                yield label, f"the label {problem}"
        elif label in _MISSING:
            yield label, "the label seems to be missing; fill it in or remove the row"
        elif as_number(label) is not None and "." in label:
            yield label, f"the label is a fraction, so it looks like a measurement; {_MEASURED}"
            return
        elif len(label) > MAX_CHARACTERS:
            yield label, f"the label is over the limit of {MAX_CHARACTERS} characters; shorten it"
        else:
            plausible[label] = count
    if fault := _rare(plausible):
        yield fault


def _rare(counts: dict[str, int]) -> tuple[str, str] | None:
    """The first label, by its key, that too few rows have for a class, and why."""
    single = [label for label, count in counts.items() if count == 1 and label not in ("0", "1")]
    if len(counts) > MAX_CLASSES or len(single) > 5:
        return [*single, *counts][0], (
            f"there are {len(counts):,} different labels in {sum(counts.values()):,} rows, so "
            f"they look like measurements or ids; {_MEASURED}"
        )
    # In a few rows of many classes, some are bound to stand alone.
    usually_0_or_1 = 0 < len(counts.keys() & {"0", "1"}) == len(counts) - len(single)
    if single and (usually_0_or_1 or sum(counts.values()) >= _RARE * len(counts)):
        return single[0], f"no other row has this label, so it looks like a typo; {_LIST}"
    for label, count in counts.items():
        usual = [
            other
            for other, times in counts.items()
            if times >= _RARE * count and re.sub(r"\D", "", other) == re.sub(r"\D", "", label)
        ]
        if as_number(label) is None and difflib.get_close_matches(label, usual, 1, 0.8):
            return label, f"a much commoner label is spelt almost alike, as with a typo; {_LIST}"
    return None
