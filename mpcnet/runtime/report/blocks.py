"""The parts of a page. All their text is plain, and the template escapes it."""

from collections.abc import Sequence
from typing import NamedTuple

Tick = tuple[float, str]  # a position and its label


class Bar(NamedTuple):
    """A bar in a cell. Positions in a cell are percentages of its width."""

    start: float
    end: float
    negative: bool


class Interval(NamedTuple):
    """An estimate and its interval in a cell. An arrow marks an end that lies off the axis."""

    zero: float
    point: float | None = None
    low: float | None = None
    high: float | None = None
    arrows: tuple[bool, bool] = False, False
    filled: bool = False


class Cell(NamedTuple):
    text: str = ""
    below: str = ""  # in small print
    style: str = ""  # classes of the style sheet
    bar: Bar | None = None
    interval: Interval | None = None
    ticks: Sequence[Tick] = ()
    items: Sequence[str] = ()  # of a list


class Text(NamedTuple):
    text: str
    style: str = ""


class Heading(NamedTuple):
    text: str


class Bullets(NamedTuple):
    """A list of mpcnet's own sentences, in which backticks mark a job's keys."""

    items: Sequence[str]


class Tiles(NamedTuple):
    """Large figures, each with its name and meaning."""

    items: Sequence[tuple[str, str, str]]


class Table(NamedTuple):
    head: Sequence[Cell]
    rows: Sequence[Sequence[Cell]]
    style: str = ""


class Curve(NamedTuple):
    name: str
    line: str  # points as SVG lists them
    band: str
    dots: Sequence[tuple[float, float]]


class Plot(NamedTuple):
    """Curves between two axes. Positions count from the top left corner of that area."""

    caption: str
    width: int
    height: int
    x_label: str
    y_label: str
    x_ticks: Sequence[Tick]
    y_ticks: Sequence[Tick]
    curves: Sequence[Curve]
    diagonal: bool


Block = Text | Heading | Bullets | Tiles | Table | Plot


class Section(NamedTuple):
    title: str
    blocks: Sequence[Block]
