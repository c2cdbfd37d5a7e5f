"""How column names are compared, in tables and in the job file alike."""

import unicodedata


def canonical(name: str) -> str:
    """The form in which names that differ only in case, outer spaces or Unicode form are equal."""
    return unicodedata.normalize("NFC", unicodedata.normalize("NFD", name.strip()).casefold())
