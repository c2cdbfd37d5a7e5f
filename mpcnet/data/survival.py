"""A row's follow-up time and event as one integer, whose order is that of the times.

It is twice the key of the time as a float32, plus 1 if the row is censored. So at equal times the
events come first, and the integers of different owners compare with no common scale.
"""

from collections.abc import Callable

import numpy as np

from mpcnet.errors import InputError
from mpcnet.ml.scaling import Floats
from mpcnet.ml.trees import keys
from mpcnet.online.fixed import Integers

TOP = 2 * keys.MISSING + 1


def encoded(times: Floats, events: Floats) -> Integers:
    return np.asarray(2 * keys.of(times) + (events == 0))


def check_events(labels: Floats, place: Callable[[int], str]) -> None:
    if (wrong := (labels != 0) & (labels != 1) & ~np.isnan(labels)).any():
        raise InputError(
            f"{place(int(wrong.argmax()))}: the label of `kind: cox` is 1 for an event and 0 for a "
            "censored row; recode it, and name the follow-up time as data.time"
        )
