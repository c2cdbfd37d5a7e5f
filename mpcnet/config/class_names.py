"""Which labels are the same class, in tables and in the job file alike."""

import re
from decimal import Decimal

from mpcnet.config.column_names import canonical

MAX_CLASSES = 1000
MAX_CHARACTERS = 200
PAIRS = (("no", "yes"), ("false", "true"))
_WORDS = {word: str(bit) for pair in PAIRS for bit, word in enumerate(pair)}
_NUMBER = re.compile(r"[-+]?([0-9]{1,30}([.,][0-9]{0,30})?|[.,][0-9]{1,30})(e[-+]?[0-9]{1,2})?")


def as_number(text: str) -> Decimal | None:
    return Decimal(text.replace(",", ".")) if _NUMBER.fullmatch(text) else None


def key(label: str) -> str:
    """The form in which `Yes`, `true`, `1` and `1.0` are equal, as are `Cat` and `cat`."""
    text = canonical(label)
    number = as_number(text.replace("−", "-"))
    return _WORDS.get(text, text) if number is None else format(number.normalize() + 0, "f")
