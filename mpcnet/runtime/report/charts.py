"""The geometry of the charts, which the template draws as SVG."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from mpcnet.runtime.report.blocks import Bar, Cell, Curve, Interval, Plot, Tick
from mpcnet.runtime.report.wording import plain

Point = tuple[float, float]

_MARGIN = 7  # percent of a cell, which leaves room for the outer labels of its axis
_RATIOS = (1.02, 1.05, 1.1, 1.25, 1.5, 2, 3, 4, 5, 10, 25, 100)


class Series(NamedTuple):
    name: str
    points: Sequence[Point]
    band: Sequence[Point] = ()  # its outline
    dots: Sequence[Point] = ()


def bars(values: Sequence[float | None]) -> list[Cell]:
    """A cell for each value, with bars from zero on a common scale."""
    known = [0, *(x for x in values if x is not None)]
    low, span = min(known), max(known) - min(known) or 1

    def bar(value: float) -> Bar:
        start, end = (round(100 * (x - low) / span, 1) for x in sorted((0, value)))
        return Bar(start, end, value < 0)

    return [Cell(style="chart", bar=None if x is None else bar(x)) for x in values]


def round_up(value: float) -> float:
    """The least of 1, 2 and 5 times a power of ten that is at least the positive value."""
    power = 10.0 ** math.floor(math.log10(value))
    return next(x * power for x in (1, 2, 5, 10) if x * power >= value * (1 - 1e-9))


class Forest:
    """The axis of a forest plot, with no effect in its middle. Ratios are given as logarithms.

    It reaches as far as the intervals do, unless a few of them would squeeze all the others.
    """

    def __init__(self, intervals: Sequence[Point], ratios: bool) -> None:
        reaches = sorted(max(-low, high) for low, high in intervals) or [1]
        reach = min(reaches[-1], 6 * reaches[len(reaches) // 2]) or 1
        if ratios:
            end = next((x for x in _RATIOS if math.log(x) >= reach), _RATIOS[-1])
            self._reach = math.log(end)
            marks = [1 / end, 1, end]
            marks += [1 / root, root] if (root := math.sqrt(end)).is_integer() else []
            ticks = [
                (math.log(x), plain(float(f"{x:.3g}" if x > 1 else f"{x:.2g}"))) for x in marks
            ]
        else:
            self._reach = round_up(reach)
            ticks = [(x, plain(x)) for x in (-self._reach, 0, self._reach)]
        self.ticks: list[Tick] = [(self._at(x), label) for x, label in ticks]

    def _at(self, value: float) -> float:
        return round(50 + (50 - _MARGIN) * max(-1, min(1, value / self._reach)), 1)

    def cell(self, point: float | None = None, ends: Point | None = None) -> Cell:
        drawn = Interval(50, None if point is None or abs(point) > self._reach else self._at(point))
        if ends is not None:
            low, high = ends
            arrows = low < -self._reach, high > self._reach
            drawn = Interval(*drawn[:2], self._at(low), self._at(high), arrows, low * high > 0)
        return Cell(style="chart", interval=drawn)


def square(caption: str, x_label: str, y_label: str, points: Sequence[Point], joined: bool) -> Plot:
    """Shares against shares, with the diagonal. The axes end early where all shares are small."""
    ticks = _shares(min(round_up(max(0.001, *map(max, points))), 1))
    series = Series("", points if joined else (), dots=points)
    return _plot(caption, 260, x_label, y_label, ticks, ticks, [series], diagonal=True)


def _shares(end: float) -> list[Tick]:
    return [(end * n / 5, f"{plain(20 * end * n)}%") for n in range(6)]


def over_time(caption: str, x_label: str, y_label: str, series: Sequence[Series]) -> Plot:
    """Shares against a time that starts at zero."""
    last = max((x for each in series for x, _ in each.points), default=0) or 1
    step = round_up(last / 8)
    ticks = [(n * step, plain(n * step)) for n in range(math.ceil(last / step - 1e-9) + 1)]
    return _plot(caption, 640, x_label, y_label, ticks, _shares(1), series, diagonal=False)


def _plot(
    caption: str,
    width: int,
    x_label: str,
    y_label: str,
    x_ticks: Sequence[Tick],
    y_ticks: Sequence[Tick],
    series: Sequence[Series],
    diagonal: bool,
) -> Plot:
    height, end, top = 260, x_ticks[-1][0], y_ticks[-1][0]

    def placed(points: Sequence[Point]) -> list[Point]:
        return [(round(width * x / end, 1), round(height * (1 - y / top), 1)) for x, y in points]

    def listed(points: Sequence[Point]) -> str:
        return " ".join(f"{x:g},{y:g}" for x, y in placed(points))

    curves = [Curve(x.name, listed(x.points), listed(x.band), placed(x.dots)) for x in series]
    across = [(round(width * x / end, 1), label) for x, label in x_ticks]
    up = [(round(height * (1 - y / top), 1), label) for y, label in y_ticks]
    return Plot(caption, width, height, x_label, y_label, across, up, curves, diagonal)
