"""How column names are compared, in tables and in the job file alike."""

import unicodedata
from typing import Annotated

from pydantic import Field

ColumnName = Annotated[str, Field(min_length=1, max_length=1000)]


def canonical(name: str) -> str:
    """The form in which names that differ only in case, outer spaces or Unicode form are equal."""
    return unicodedata.normalize("NFC", unicodedata.normalize("NFD", name.strip()).casefold())
