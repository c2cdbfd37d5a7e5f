"""What an owner states about one of its tables, in its party file. No peer is told."""

import io
import itertools
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from mpcnet.config.column_names import ColumnName, canonical
from mpcnet.config.yaml_file import ONE_OR_MORE, Fault, Section, one_of

WORKBOOKS = (".xlsx", ".xlsm", ".xls")
PARQUET = (".parquet", ".pq")
TABLES = (".csv", ".tsv", *WORKBOOKS, *PARQUET)

_NO_TABLES = (".npy", ".npz", ".gz", ".onnx", ".safetensors", ".shares")

Names = Annotated[tuple[ColumnName, ...], ONE_OR_MORE]
Mark = Literal["point", "comma"]


def table_suffix(path: Path) -> str:
    """A file's extension in lower case. That of gzipped text is the text's."""
    match = re.search(r"(\.(csv|tsv|txt))\.gz$", path.name.lower())
    return match[1] if match else path.suffix.lower()


class Reading(Section):
    encoding: str | None = None
    """A text file's encoding by its Python name, such as `cp1252`. By default UTF-8."""
    sheet: str | None = Field(default=None, min_length=1)
    """The name of a workbook's sheet."""
    categorical: Names = ()
    """Columns that hold categories, however they look."""
    ignore: Names = ()
    """Columns that are left out."""
    numeric: Names = ()
    """Columns that are features, although they look like ids."""
    columns: Names = ()
    """The names of all columns of a file that has no header."""
    rename: dict[ColumnName, ColumnName] = Field(default_factory=dict)
    """A mapping from this file's column names to the job's, as in `{cust_no: customer}`."""
    dates: str | None = Field(default=None, max_length=100)
    """The format of dates, in the codes of `strftime`, as in `"%d/%m/%Y"`."""
    decimal: Annotated[Mark, one_of(Mark)] | None = None
    """The decimal mark. By default the cells settle it."""
    na_values: Names = ()
    """Further cells that mark a missing value, spelt exactly, as in `[NA, "-999"]`."""

    def renamed(self, names: Iterable[str]) -> list[str]:
        """The job's names for these columns of the file."""
        new = {canonical(own): name for own, name in self.rename.items()}
        return [new.get(canonical(name), name) for name in names]

    def own_names(self, names: Iterable[str]) -> set[str]:
        """The canonical names under which the file may have these columns of the job."""
        wanted = set(map(canonical, names))
        return wanted | {canonical(own) for own, x in self.rename.items() if canonical(x) in wanted}

    def listed(self, key: str) -> set[str]:
        """The job's canonical names for the columns under a key, which may use the file's."""
        return set(map(canonical, self.renamed(getattr(self, key))))

    @field_validator("decimal", mode="before")
    @classmethod
    def _in_words(cls, mark: object) -> object:
        return {".": "point", ",": "comma"}.get(str(mark), mark)

    @field_validator("dates")
    @classmethod
    def _has_year_and_month(cls, spelling: str) -> str:
        if not (re.search("%[YyFD]", spelling) and re.search("%-?[mbBjFD]", spelling)):
            raise ValueError('must be a format with a year and a month, such as "%d/%m/%Y"')
        return spelling

    @field_validator("columns", "rename")
    @classmethod
    def _each_once(cls, names: tuple[str, ...] | dict[str, str]) -> object:
        for some in (names, names.values()) if isinstance(names, dict) else (names,):
            if len(set(map(canonical, some))) < len(some):
                raise ValueError("has a name twice, letter case aside; give each column its own")
        return names

    @field_validator("encoding")
    @classmethod
    def _is_known(cls, name: str) -> str:
        try:
            io.TextIOWrapper(io.BytesIO(), name)
        except (LookupError, ValueError):
            raise ValueError("is unknown; name one such as cp1252, utf-16 or gb18030") from None
        return name


class Input(Reading):
    """An entry under `inputs` that is more than a path."""

    path: str
    """The file."""
    bound: float | None = Field(default=None, ge=1e-12, le=1e12)
    """The `bound` that a program gives `party.input`. Only `mpcnet commit` needs it."""

    @model_validator(mode="after")
    def _applies(self) -> Self:
        suffix = table_suffix(Path(self.path))
        useless = {
            "encoding": suffix in (*WORKBOOKS, *PARQUET),
            "sheet": suffix not in WORKBOOKS,
            "columns": suffix in PARQUET,
        }
        for key in Reading.model_fields:
            if getattr(self, key) and (useless.get(key) or suffix in _NO_TABLES):
                raise Fault((key,), "has no use with this kind of file; remove it")
        for first, second in itertools.combinations(("categorical", "numeric", "ignore"), 2):
            if self.listed(first) & self.listed(second):
                raise Fault((second,), f"names a column that is also under {first}; keep one")
        return self
