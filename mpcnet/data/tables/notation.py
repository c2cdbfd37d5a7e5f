"""How numbers, dates and categories are written, and which of them a cell is."""

from collections.abc import Collection
from enum import IntEnum, IntFlag
from typing import NamedTuple

import numpy as np
import polars as pl

from mpcnet.data.coding import MARKS

_MONTH = r"(jan|feb|m[aä]r|apr|ma[iy]|ju[nl]|aug|sep|o[ck]t|nov|de[cz])[a-zé]*\.?"
DATE = (  # in lower case
    r"^([a-z]+\.?,? )?"
    rf"(\d{{1,4}}[-/.年] ?\d{{1,2}}[-/.月] ?\d{{1,4}}([ t,日]|$)|\d{{1,2}}:\d\d"
    rf"|\d{{1,2}}(st|nd|rd|th|\.)?[ /-]?{_MONTH}([ ,/-]*\d|$)|{_MONTH}[ ,/-]+\d"
    r"|(19|20)\d\d[-/](0[1-9]|1[0-2])$)"
)

_SYMBOL = "[a-z]{0,3}[$¢-¥฿₠-₿]"
_CODE = "usd|eur|gbp|chf|jpy|cny|rmb|inr|cad|aud|sek|nok|dkk|pln|czk|huf|brl|kr|rs|fr|zł|kč|元|円"
AMOUNT = (  # in lower case
    rf"^(?P<sign1>[-+(]?) ?(?P<before>{_SYMBOL}|(?:{_CODE})[. ])? ?(?P<sign2>[-+(]?) ?"
    r"(?P<digits>[.,]?[0-9](?:[0-9.,' ]*[0-9])?)(?P<power>e[-+]?[0-9]+)?(?P<sign3>\)?) ?"
    rf"(?P<after>%|{_SYMBOL}|(?:{_CODE})\.?)? ?(?P<sign4>[-)]?)$"
)
_ACCOUNTING_ZERO = rf"^(?:({_SYMBOL}) *-|- +({_SYMBOL}))$"
_TYPOGRAPHY = {"−": "-", "–": "-", "’": "'", "％": "%", "￥": "¥", "\u00a0": " ", "\u202f": " "}
_SPACED = "[1-9][0-9]{0,2}([ '][0-9]{3})+"
_WITH_POINT = (  # the third form is India's
    rf"^([0-9]*|[1-9][0-9]{{0,2}}(,[0-9]{{3}})+|[1-9][0-9]?(,[0-9]{{2}})+,[0-9]{{3}}|{_SPACED})"
    r"(\.[0-9]+)?$"
)
_WITH_COMMA = rf"^([0-9]*|[1-9][0-9]{{0,2}}(\.[0-9]{{3}})+|{_SPACED})(,[0-9]+)?$"
_EITHER = r"^[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}$"

_ERROR = r"^#[a-z]|^#+$|^[-+]?inf(inity)?$|^err:\d"
_BAND = r"^[<>≤≥=]|\d ?\+$|^[^-]*\d[^-]*(-|—|~|\.\.)[^-]*\d[^-]*$|^[(\[].*\d.*[,;].*[)\]]$"
_UNIT = r"[\p{L}°][^\s\d]*[23]?"
_FRACTION = rf"^(\p{{L}}+\.? |~ ?|{_SYMBOL})?[-+]?\d+([.,]\d+)+ ?({_UNIT})?$"
_QUANTITY = rf"^\p{{Sc}}\d+ ?\p{{L}}+$|^[-+]?\d+( {_UNIT}|[\p{{Ll}}°][^\s\d]+|[gklmsKM])$"
_ORDINAL = r"^\d+(st|nd|rd|th|er|re|ème|eme)$|^\d0s$"


class Shows(IntFlag):
    """What the spelling of a number shows."""

    POINT = 1  # the decimal mark must be the point, as in `0.5` and `1,234,567`
    COMMA = 2
    EITHER_POINT = 4  # its point may mark decimals or thousands, as in `1.234`
    EITHER_COMMA = 8
    LAST_ZERO = 16  # it is one of those two, and ends in 0
    CURRENCY = 32
    PERCENT = 64
    UNMARKED = 128  # it has neither a point nor a comma


BY_MARK = {".": (Shows.POINT, Shows.EITHER_POINT), ",": (Shows.COMMA, Shows.EITHER_COMMA)}


class Kind(IntEnum):
    MISSING = 0
    NUMBER = 1
    DATE = 2
    QUANTITY = 3  # a whole number with a unit, such as `12 kg` or `1 year`
    GARBLED = 4  # neither a number nor a word, such as `#REF!`, `1.2.3` or `1.5 kg`
    WORD = 5  # also `11th`, `18-25` and `< 0 EUR`


class Parsed(NamedTuple):
    """Some cells as numbers. A mark that may be either is taken to mark decimals."""

    values: np.ndarray  # NaN where a cell is no number
    shows: np.ndarray  # flags of `Shows`, as uint8
    currencies: pl.Series  # of the cells that show one, in their order


def marks_shown(text: pl.Series, mark: str) -> np.ndarray:
    """The flags of numbers that have digits, a sign, an exponent and `mark` at most."""
    sure, either = BY_MARK[mark]
    marked = text.str.contains(mark, literal=True).to_numpy()
    shows = np.full(len(text), Shows.UNMARKED, np.uint8)
    if not marked.any():
        return shows
    shows[marked] = sure
    some = np.flatnonzero(text.str.contains(_EITHER).to_numpy() & marked)
    shows[some] = either + Shows.LAST_ZERO * text.gather(some).str.ends_with("0").to_numpy()
    return shows


def parse(text: pl.Series) -> Parsed:
    """Cells that are not plain numbers with a point, which Polars casts as they are."""
    numbers = text.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)
    values = numbers.to_numpy(writable=True)
    shows = np.where(np.isnan(values), np.uint8(0), marks_shown(text, ","))
    rest = np.flatnonzero(numbers.is_null() & (text != ""))
    amounts = _amounts(text.gather(rest))
    values[rest], shows[rest] = amounts.values, amounts.shows
    return Parsed(values, shows, amounts.currencies)


def plain(text: pl.Series) -> pl.Series:
    """With the keyboard's signs for typographic ones, and single spaces."""
    text = text.str.replace_many(list(_TYPOGRAPHY), list(_TYPOGRAPHY.values()))
    return text.str.replace_all(r"\s{2,}|[^\S ]", " ")


def _amounts(text: pl.Series) -> Parsed:
    """Numbers with thousands separators, a currency or a percent sign, or as accounts have them."""
    text = plain(text).str.to_lowercase().str.replace(_ACCOUNTING_ZERO, "${1}${2}0")
    parts = text.str.extract_groups(AMOUNT).struct.unnest().fill_null("")
    digits, sign = (
        parts["digits"],
        parts["sign1"] + parts["sign2"] + parts["sign3"] + parts["sign4"],
    )
    unit = (parts["before"] + parts["after"]).str.strip_chars(". ")
    point, comma = digits.str.contains(_WITH_POINT), digits.str.contains(_WITH_COMMA)
    valid = (point | comma) & sign.is_in(["", "+", "-", "()"]) & (digits != "")
    valid = valid & ((parts["before"] == "") | (parts["after"] == ""))
    # No currency that is written so has three decimals, so `$1,234` is over a thousand.
    comma = comma & ~(parts["before"].is_in(["$", "£", "¥", "₹"]) & point & _has(digits, ","))
    either = point & comma & (digits + parts["power"]).str.contains(_EITHER)
    as_comma = comma & (~point | _has(digits, ","))
    bare = digits.str.replace_all("[. ']", "").str.replace(",", ".", literal=True)
    bare = bare.zip_with(as_comma, digits.str.replace_all("[, ']", ""))
    percent = unit == "%"
    bare = (bare + "e-2").zip_with(percent, bare) + parts["power"]
    values = bare.cast(pl.Float64, strict=False).to_numpy()
    flags = {
        Shows.POINT: point & ~comma,
        Shows.COMMA: comma & ~point,
        Shows.EITHER_POINT: either & ~as_comma,
        Shows.EITHER_COMMA: either & as_comma,
        Shows.LAST_ZERO: either & digits.str.ends_with("0"),
        Shows.CURRENCY: (currency := (unit != "") & ~percent),
        Shows.PERCENT: percent,
        Shows.UNMARKED: ~digits.str.contains("[.,]"),
    }
    shows = np.sum([(x & valid).to_numpy() * np.uint8(flag) for flag, x in flags.items()], 0)
    signs = np.where(valid, np.where(sign.is_in(["-", "()"]), -1.0, 1.0), np.nan)
    return Parsed(values * signs, shows.astype(np.uint8), unit.filter(currency & valid))


def _has(text: pl.Series, mark: str) -> pl.Series:
    return text.str.contains(mark, literal=True)


def kinds(text: pl.Series) -> np.ndarray:
    """The `Kind` of each trimmed cell."""
    found = np.full(len(text), Kind.NUMBER, np.uint8)
    other = np.flatnonzero(~np.isfinite(text.cast(pl.Float64, strict=False).to_numpy()))
    spelt = plain(text.gather(other))
    lower = spelt.str.to_lowercase()
    has = lower.str.contains
    rules = [
        (lower.is_in(MARKS), Kind.MISSING),
        (np.isfinite(parse(spelt).values), Kind.NUMBER),
        (has(DATE), Kind.DATE),
        (has(_ERROR) | has(_FRACTION), Kind.GARBLED),
        (spelt.str.contains(_QUANTITY) & ~has(_ORDINAL), Kind.QUANTITY),
        (has(r"\d") & ~has(r"\p{L}") & ~has(_BAND), Kind.GARBLED),
    ]
    found[other] = np.select([np.asarray(x) for x, _ in rules], [x for _, x in rules], Kind.WORD)
    return found


def are_codes(spellings: Collection[str]) -> bool:
    """Whether at least half are codes such as `EU` and `APAC`, among which `NA` is one too."""
    codes = sum(x.isupper() and x.isalpha() and 2 <= len(x) <= 5 for x in spellings)
    return codes > 0 and 2 * codes >= len(spellings)
