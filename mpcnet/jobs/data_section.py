"""The section `data` of a job file: who brings examples, and how they fit together."""

from contextlib import suppress
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from mpcnet.jobs import labels
from mpcnet.jobs.column_names import canonical
from mpcnet.jobs.sections import MAX_TOKENS, ONE_OR_MORE, ColumnName, PartyIds
from mpcnet.jobs.yaml_file import Fault, Section, one_of

USUAL_TOKENS = 128

Split = Literal["columns", "rows"]
Unseen = Literal["refuse", "ignore"]


def _distinct(classes: tuple[str, ...]) -> tuple[str, ...]:
    if len(set(map(labels.key, classes))) < len(classes):
        raise ValueError("names a class twice, letter case aside; list each once")
    return classes


TextColumns = Annotated[tuple[ColumnName, ...], ONE_OR_MORE, Field(min_length=1, max_length=2)]
ClassName = Annotated[str, Field(min_length=1, max_length=labels.MAX_CHARACTERS)]
Classes = Annotated[
    tuple[ClassName, ...],
    Field(min_length=2, max_length=labels.MAX_CLASSES),
    AfterValidator(_distinct),
]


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
    split: Annotated[Split, one_of(Split)] = "columns"
    id: ColumnName | None = None
    label: ColumnName | None = None
    text: TextColumns | None = None
    max_tokens: int = Field(default=USUAL_TOKENS, ge=1, le=MAX_TOKENS)
    truncate: bool = False
    classes: Classes | None = None
    holdout: float | None = Field(default=None, gt=0, lt=1)
    max_rows: int | None = Field(default=None, ge=1, le=100_000_000)
    missing: Annotated[Literal["refuse", "mean"] | float, BeforeValidator(_rule)] = "refuse"
    unseen: Annotated[Unseen, one_of(Unseen)] = "refuse"  # categories, when predicting

    @property
    def matches(self) -> bool:
        """Whether the rows are those whose ids all owners have."""
        return self.id is not None and self.split == "columns" and len(self.owners) > 1

    def terms(self) -> dict[str, Any]:
        """The section's meaning as plain data. The letter case of a column's name has none."""
        return self.model_dump(mode="json") | {
            "label": self.label and canonical(self.label),
            "id": self.id and canonical(self.id),
            "text": self.text and list(map(canonical, self.text)),
        }

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not self.owners:
            raise Fault(("owners",), "is empty; list the parties that bring a table")
        if len(self.owners) > 1 and "split" not in self.model_fields_set:
            raise Fault(("split",), "is missing; set columns (the same people) or rows (others)")
        columns = ("id", self.id), ("label", self.label), *(("text", x) for x in self.text or ())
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
