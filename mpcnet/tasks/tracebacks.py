"""The way through a user's program to an exception, as plain data that can leave its process.

It has files, lines and the exceptions' types, and no variable and no message. It stays with the
party's own operator, as the error does.
"""

import itertools
import os
import traceback
from collections.abc import Sequence
from pathlib import Path

from mpcnet.errors import Error, Raised

_PACKAGE = os.path.join(Path(__file__).parents[1], "")
_LONGEST_CHAIN = 5


class ProgramTraceback(Exception):
    """Stands as the cause of an error from another process, so that Python prints its way there."""


def capture(error: BaseException) -> list[Raised]:
    """The exception, after those that led to it. mpcnet's own errors show only the user's lines."""
    chain: list[Raised] = []
    link: BaseException | None = error
    for _ in range(_LONGEST_CHAIN):
        if link is None:
            break
        frames = [
            (frame.f_code.co_filename, line, frame.f_code.co_name)
            for frame, line in traceback.walk_tb(link.__traceback__)
        ]
        if link is not error and all(map(_is_mpcnets, frames[:1])):  # mpcnet has explained it
            break
        frames = list(itertools.dropwhile(_is_mpcnets, frames))
        if isinstance(link, Error):
            frames = list(itertools.filterfalse(_is_mpcnets, frames))
        if frames:
            chain.insert(0, (type(link).__name__, frames))
        link = link.__cause__ or (None if link.__suppress_context__ else link.__context__)
    return chain


def _is_mpcnets(frame: tuple[str, int, str]) -> bool:
    return frame[0].startswith(_PACKAGE) or os.path.basename(frame[0]) == "contextlib.py"


def text(chain: Sequence[Raised]) -> str:
    """As Python prints it. The source is looked up here, since only a notebook knows its cells."""
    return "\n\nThat led to:\n\n".join(
        "Traceback (most recent call last):\n"
        + "".join(traceback.format_list([(*frame, None) for frame in frames]))
        + kind
        for kind, frames in chain
    )
