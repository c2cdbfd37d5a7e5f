"""Numbers and names as the page writes them."""

import math
from collections.abc import Sequence

from mpcnet.runtime.report.blocks import Text

EMPTY = "–"

_LONGEST = 80  # characters of a name
_RAISED = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


def short(name: str) -> str:
    """The name on one line. A long one is cut in the middle, as names often differ at the end."""
    if len(name) > _LONGEST:
        name = f"{name[: _LONGEST // 2]}…{name[1 - _LONGEST // 2 :]}"
    return name if name.isprintable() else "".join(x if x.isprintable() else " " for x in name)


def number(value: float | None, digits: int = 3) -> str:
    """At least `digits` significant digits, unless the number is whole."""
    if value is None or math.isnan(value):
        return EMPTY
    size = abs(value)
    if math.isinf(size):
        text = "∞"
    elif size == int(size) < 1e15:
        text = f"{size:,.0f}"
    elif 1e-4 <= size < 1e15:
        power = int(f"{size:.{digits - 1}e}".partition("e")[2])
        text = f"{size:,.{max(digits - 1 - power, 0)}f}"
    else:
        mantissa, _, exponent = f"{size:.{digits - 1}e}".partition("e")
        text = f"{mantissa} × 10{str(int(exponent)).translate(_RAISED)}"
    return f"−{text}" if value < 0 else text


def plain(value: float, digits: int = 6) -> str:
    """A round number, such as an axis has, with no zeros after its last digit."""
    text = number(value, digits)
    mantissa, times, power = text.partition(" × ")
    mantissa = mantissa.rstrip("0").rstrip(".") if "." in mantissa else mantissa
    return power if times and mantissa == "1" else mantissa + times + power


def fixed(value: float | None, places: int) -> str:
    return EMPTY if value is None else f"{value:z,.{places}f}".replace("-", "−")


def percent(share: float | None) -> str:
    return EMPTY if share is None else f"{fixed(100 * share, 1)}%"


def ratio(logarithm: float) -> str:
    if abs(logarithm) > math.log(1e6):
        return "over 10⁶" if logarithm > 0 else "under 10⁻⁶"
    if abs(logarithm) < 0.01:
        return f"{math.exp(logarithm):.3f}"
    return fixed(math.exp(logarithm), 2) if abs(logarithm) < 2.3 else number(math.exp(logarithm))


def p_value(value: float | None) -> str:
    return "< 0.001" if value is not None and value < 0.001 else fixed(value, 3)


def size(count: int) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:,.1f} {unit}"
    return counted(count, "byte")


def duration(seconds: float) -> str:
    for unit, scale in (("h", 3600), ("min", 60)):
        if seconds >= 2 * scale:
            return f"{seconds / scale:,.1f} {unit}"
    return f"{seconds:.2f} s"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('s') else 's'}"


def listed(words: Sequence[str], most: int = 32) -> str:
    """The words as in "a, b and c"."""
    *others, last = [*words[:most], f"{len(words) - most:,} more"] if words[most:] else words
    return f"{', '.join(others)} and {last}" if others else last


def sentence(phrase: str) -> str:
    return phrase[:1].upper() + phrase[1:]


def left_out(shown: int, total: int, which: str, what: str, file: str) -> list[Text]:
    """A note that only some are shown, if that is so. `which` has a place for their number."""
    if shown >= total:
        return []
    text = f"Of {total:,} {what}, this shows {which.format(f'{shown:,}')}. All are in {file}."
    return [Text(text, "note")]
