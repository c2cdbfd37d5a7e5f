"""An audit's answer as bars. Users' text is drawn as it is, never as markup."""

import importlib.util
import io
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MOST_BARS = 20  # in a panel

_LONGEST = 40  # characters of a name
_UP, _DOWN = "#3b75af", "#d1605e"


class Bars(NamedTuple):
    """A panel, from the top down. `notes` stand at the bars' ends, by default their values."""

    title: str
    axis: str
    names: Sequence[str]
    values: Sequence[float]
    notes: Sequence[str] | None = None


def available() -> bool:
    return importlib.util.find_spec("matplotlib") is not None


def short(name: str) -> str:
    """The text on one line, cut in the middle if it is long, as names often differ at the end."""
    text = "".join(x if x.isprintable() else " " for x in name)
    half = _LONGEST // 2
    return text if len(text) <= _LONGEST else f"{text[:half]}…{text[1 - half :]}"


def draw(panels: Sequence[Bars]) -> bytes:
    """A PNG file. A letter that the font lacks becomes a box."""
    picture = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        figure(panels).savefig(picture, format="png", dpi=130)
    return picture.getvalue()


def figure(panels: Sequence[Bars]) -> "Figure":
    from matplotlib.figure import Figure

    heights = [0.27 * len(panel.names) + 0.3 for panel in panels]
    made = Figure(figsize=(9, sum(heights) + 0.9 * len(panels)), layout="constrained")
    grid = made.subplots(len(panels), squeeze=False, height_ratios=heights)
    for (axes,), panel in zip(grid, panels, strict=True):
        _bars(axes, panel)
    return made


def _bars(axes: "Axes", panel: Bars) -> None:
    places, values = range(len(panel.names)), panel.values
    bars = axes.barh(places, values, 0.7, color=[_DOWN if x < 0 else _UP for x in values])
    axes.bar_label(bars, panel.notes or [f"{x:.3g}" for x in values], fontsize=8, padding=3)
    axes.set_yticks(places, map(short, panel.names), parse_math=False, usetex=False)
    axes.set_title(panel.title, parse_math=False, usetex=False)
    low, high = min(0, *values), max(0, *values)
    room = (high - low or 1) * (0.4 if panel.notes else 0.15)
    axes.set(xlabel=panel.axis, xlim=(low - room * (low < 0), high + room))
    axes.set_ylim(len(places) - 0.4, -0.6)
    axes.axvline(0, color="0.3", linewidth=0.8)
    axes.set_axisbelow(True)
    axes.grid(axis="x", color="0.9")
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right", "left"]].set_visible(False)
