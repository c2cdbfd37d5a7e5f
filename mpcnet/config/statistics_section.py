"""The section `statistics` of a job file: the tables that `task: describe` makes."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from mpcnet.config.column_names import ColumnName, canonical
from mpcnet.config.data_section import ClassName
from mpcnet.config.yaml_file import ONE_OR_MORE, Fault, Section, each_once, suggest

MAX_STATISTICS = 100
MAX_NAMED = 1000  # columns in one list
MAX_TIMES = 200

KINDS = ("summary", "correlation", "group_by", "crosstab", "information_value", "kaplan_meier")

Role = Literal["any", "numbers", "times", "groups", "outcome"]


def _distinct(names: tuple[str, ...]) -> tuple[str, ...]:
    each_once(tuple(map(canonical, names)), "names a column twice")
    return names


Names = Annotated[
    tuple[ColumnName, ...], ONE_OR_MORE, Field(max_length=MAX_NAMED), AfterValidator(_distinct)
]
Times = Annotated[
    tuple[Annotated[float, Field(ge=0, le=1e15)], ...],
    ONE_OR_MORE,
    Field(min_length=1, max_length=MAX_TIMES),
    AfterValidator(lambda times: tuple(sorted(each_once(times)))),
]


class Use(NamedTuple):
    """A column that a statistic names, and what it must hold."""

    name: str
    role: Role
    positive: str | None = None  # the value of an outcome that means an event


class KaplanMeier(Section):
    time: ColumnName
    """The column of follow-up times, which are not negative."""
    event: ColumnName
    """The column that is 1 if the time ends in an event, and 0 if it is censored."""
    by: ColumnName | None = None
    """The column of groups. Each gets a curve, and the log-rank test compares them."""
    times: Times | None = None
    """The times at which the curves are read. By default they are round numbers."""


class Statistic(Section):
    summary: Names | None = None
    """The columns to summarize. With no list, all of them."""
    correlation: Names | None = None
    """The columns to correlate. With no list, all columns of numbers."""
    group_by: ColumnName | None = None
    """The column whose groups are counted."""
    mean: Names = ()
    """With `group_by`: the columns whose means each group gets."""
    crosstab: Annotated[Names, Field(min_length=2, max_length=2)] | None = None
    """The two columns of a cross table."""
    information_value: ColumnName | None = None
    """The outcome against which all other columns get their information value."""
    kaplan_meier: KaplanMeier | None = None
    positive: ClassName | None = None
    """The value that means an event, if the outcome or `event` is not 0 or 1, or yes or no."""

    @property
    def kind(self) -> str:
        return next(kind for kind in KINDS if getattr(self, kind) is not None)

    @property
    def takes_all(self) -> bool:
        """Whether it is also about columns that it does not name."""
        return () in (self.summary, self.correlation) or self.information_value is not None

    def uses(self) -> Iterator[Use]:
        yield from (Use(name, "any") for name in self.summary or ())
        yield from (Use(name, "numbers") for name in (*(self.correlation or ()), *self.mean))
        survival = self.kaplan_meier
        grouping = self.group_by, *(self.crosstab or ()), survival.by if survival else None
        yield from (Use(name, "groups") for name in grouping if name)
        if survival:
            yield Use(survival.time, "times")
        if outcome := survival.event if survival else self.information_value:
            yield Use(outcome, "outcome", self.positive)

    def terms(self) -> dict[str, Any]:
        """Its meaning as plain data. The letter case of a name has none."""

        def folded(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: folded(inner) for key, inner in value.items()}
            if isinstance(value, list):
                return list(map(folded, value))
            return canonical(value) if isinstance(value, str) else value

        return dict(folded(self.model_dump(mode="json", exclude_defaults=True)))

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        kinds = [kind for kind in KINDS if getattr(self, kind) is not None]
        if not kinds:
            raise Fault((), f"names no statistic; give one of {', '.join(KINDS)}")
        if kinds[1:]:
            raise Fault((kinds[1],), f"clashes with {kinds[0]}; give each an entry of its own")
        if self.mean and self.group_by is None:
            raise Fault(("mean",), "needs `group_by`; add that, or use `summary`")
        if self.positive and not (self.information_value or self.kaplan_meier):
            raise Fault(("positive",), f"has no use with {self.kind}; remove it")
        return self


def _spelt_out(given: object) -> object:
    """`summary` and `correlation` may stand alone, or with no value."""
    if isinstance(given, str):
        if (word := given.strip().lower()) not in KINDS:
            raise ValueError(f"unknown statistic; {suggest(word, KINDS)}")
        if word not in KINDS[:2]:
            raise ValueError(f"needs its columns, as in {{{word}: …}}")
        given = {word: None}
    if isinstance(given, dict):
        return {key: [] if key in KINDS[:2] and x is None else x for key, x in given.items()}
    return given


Statistics = Annotated[
    tuple[Annotated[Statistic, BeforeValidator(_spelt_out)], ...],
    BeforeValidator(lambda given: given if isinstance(given, list) else [given]),
    Field(min_length=1, max_length=MAX_STATISTICS),
]
