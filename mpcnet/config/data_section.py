"""The section `data` of a job file: who brings examples, and how they fit together."""

from contextlib import suppress
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter, model_validator

from mpcnet.config import class_names
from mpcnet.config.column_names import ColumnName, canonical
from mpcnet.config.model_kinds import Features
from mpcnet.config.sections import MAX_TOKENS, PartyIds
from mpcnet.config.yaml_file import ONE_OR_MORE, Fault, Section, each_once, one_of

USUAL_TOKENS = 128
MAX_ID_COLUMNS = 16
MAX_FOLDS = 20

Split = Literal["columns", "rows"]
Match = Literal["position"]
Unseen = Literal["refuse", "ignore"]
Missing = Literal["refuse", "mean", "keep"] | float  # "keep" is the default for keys alone


def _distinct(classes: tuple[str, ...]) -> tuple[str, ...]:
    each_once(tuple(map(class_names.key, classes)), "names a class twice, letter case aside")
    return classes


TextColumns = Annotated[tuple[ColumnName, ...], ONE_OR_MORE, Field(min_length=1, max_length=2)]
ClassName = Annotated[str, Field(min_length=1, max_length=class_names.MAX_CHARACTERS)]
Classes = Annotated[
    tuple[ClassName, ...],
    Field(min_length=2, max_length=class_names.MAX_CLASSES),
    AfterValidator(_distinct),
]


_IdColumns = Annotated[tuple[ColumnName, ...], Field(min_length=1, max_length=MAX_ID_COLUMNS)]


def _id(given: object) -> str | tuple[str, ...]:
    """A single column is a plain name, also if it is given as a list."""
    if isinstance(given, str):
        return TypeAdapter[str](ColumnName).validate_python(given.strip())
    names = TypeAdapter[tuple[str, ...]](_IdColumns).validate_python(given)
    return names[0] if len(names) == 1 else names


def _rule(given: object) -> str | float:
    text = str(given).strip().lower()
    if text in ("refuse", "mean"):
        return text
    with suppress(ValueError):
        if abs(float(text)) <= 1e15:
            return float(text)
    raise ValueError("must be refuse, mean, or the number to fill in, such as 0")


class Data(Section):
    owners: PartyIds
    """The ids of the parties that bring examples."""
    split: Annotated[Split, one_of(Split)] = "columns"
    """Whether owners have different columns or different rows. Several owners must say."""
    id: Annotated[str | tuple[str, ...], BeforeValidator(_id)] | None = None
    """The column, or list of columns, that identifies a row and by which rows are matched."""
    match: Annotated[Match, one_of(Match)] | None = None
    """States that row n is the same person in every table, in a job with no `data.id`."""
    label: ColumnName | None = None
    """The column to predict. Training on tables requires it."""
    weight: ColumnName | None = None
    """The column of row weights for training. It is no feature, and metrics are not weighted."""
    time: ColumnName | None = None
    """The column of follow-up times for `cox`. The owner of the label has it. It is no feature."""
    text: TextColumns | None = None
    """The column of texts for a language model, or two columns for pairs of texts."""
    max_tokens: int = Field(default=USUAL_TOKENS, ge=1, le=MAX_TOKENS)
    """The length to which texts are padded."""
    truncate: bool = False
    """Whether a longer text is cut, and not refused."""
    classes: Classes | None = None
    """The classes, in order. By default they are the labels that the owners have."""
    holdout: float | None = Field(default=None, gt=0, lt=1)
    """The fraction of the rows that is kept out of training, for the metrics."""
    folds: int | None = Field(default=None, ge=2, le=MAX_FOLDS)
    """The folds of a cross-validation, which then gives the metrics. The model uses all rows."""
    max_rows: int | None = Field(default=None, ge=1, le=100_000_000)
    """The most rows that the job may use. It also bounds the plan and the preprocessing."""
    min_rows: int = Field(default=50, ge=1)
    """The fewest rows that several owners may use jointly. `holdout` must leave half."""
    min_group: int = Field(default=10, ge=1)
    """The fewest rows behind a revealed metric, statistic or best learning rate."""
    missing: Annotated[Literal["refuse", "mean"] | float, BeforeValidator(_rule)] = "refuse"
    """What to do with a missing value. A number is filled in. By default only trees accept one."""
    unseen: Annotated[Unseen, one_of(Unseen)] = "refuse"
    """What to do, in predicting, with a category that training did not have."""

    @property
    def matches(self) -> bool:
        """Whether the rows are those whose ids all owners have."""
        return self.id is not None and self.split == "columns" and len(self.owners) > 1

    @property
    def by_position(self) -> bool:
        """Whether row n of each owner is joined to row n of the others."""
        return self.id is None and self.split == "columns" and len(self.owners) > 1

    @property
    def id_columns(self) -> tuple[str, ...]:
        return (self.id,) if isinstance(self.id, str) else self.id or ()

    def missing_in(self, features: Features) -> Missing:
        """The rule for missing values in a table of this form."""
        stated = "missing" in self.model_fields_set
        return "keep" if features == "keys" and not stated else self.missing

    def repeated(self) -> Self:
        """This section with its limits lifted, to read a finished, committed run's tables again."""
        match = "position" if self.by_position else None
        return self.model_copy(update={"match": match, "min_rows": 1, "min_group": 1})

    def terms(self, features: Features) -> dict[str, Any]:
        """The section's meaning as plain data. The letter case of a column's name has none."""
        ids = list(map(canonical, self.id_columns))
        optional = {"weight": self.weight, "time": self.time}
        return self.model_dump(mode="json", exclude={*optional}) | {
            **{key: canonical(name) for key, name in optional.items() if name},
            "missing": self.missing_in(features),
            "label": self.label and canonical(self.label),
            "id": ids[0] if len(ids) == 1 else ids or None,
            "text": self.text and list(map(canonical, self.text)),
        }

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not self.owners:
            raise Fault(("owners",), "is empty; list the parties that bring a table")
        if len(self.owners) > 1 and "split" not in self.model_fields_set:
            raise Fault(("split",), "is missing; set columns (the same people) or rows (others)")
        if self.match and self.id is not None:
            raise Fault(("match",), "clashes with data.id, which matches the rows; keep one")
        if self.match and not self.by_position:
            raise Fault(("match",), "has no use unless several owners split the columns; remove it")
        if self.folds and self.holdout:
            raise Fault(("folds",), "clashes with data.holdout; keep one of the two")
        columns = [
            *(("id", name) for name in self.id_columns),
            ("label", self.label),
            ("weight", self.weight),
            ("time", self.time),
            *(("text", name) for name in self.text or ()),
        ]
        seen: dict[str, str] = {}
        for key, name in columns:
            if name and canonical(name) in seen:
                problem = f"is the same column as data.{seen[canonical(name)]}; name two columns"
                raise Fault((key,), problem)
            seen[canonical(name or "")] = key
        for key in ("max_tokens", "truncate"):
            if self.text is None and key in self.model_fields_set:
                raise Fault((key,), "needs data.text, the column of the texts; add that")
        return self
