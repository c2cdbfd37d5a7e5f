"""What `party.table` and `party.categories` give to a program whose job has a `data` section."""

from functools import partial
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from mpcnet.commitments.backends import data_source
from mpcnet.config.column_names import canonical
from mpcnet.config.job_file import Job
from mpcnet.data import columns, own_data, vocabulary
from mpcnet.data.alignment import gather
from mpcnet.data.coding import MAX_CATEGORIES
from mpcnet.data.own_data import OwnExamples
from mpcnet.errors import ConfigError, InputError
from mpcnet.ml.scaling import Floats, column_means
from mpcnet.observer import Observer
from mpcnet.online import Party, Tensor
from mpcnet.online.party import LARGEST_BOUND, damaged, out_of_range, share_array

Kind = Literal["absent", "numbers", "categories"]


class ProgramTables:
    """The matched tables. Of the columns, the others learn only the kinds of those asked for."""

    def __init__(
        self, party: Party, job: Job, own: OwnExamples | None, unknown: bool, observer: Observer
    ) -> None:
        self._party, self._job, self._data, self._unknown = party, job, job.data_section, unknown
        self._source = data_source(party, job, own, observer, features=job.features)
        with party.phase("match"):
            self._own = self._source.for_columns()
        self.rows = self._source.rows
        self._names: dict[str, list[str]] = {}  # of the categories of each column so far

    def columns(self, owner: int, names: list[str], bound: float | None) -> Tensor:
        engine, kinds = self._party.engine, self._kinds(owner, names, bound)
        if len(set(kinds)) > 1:
            problem = (
                f"the column {names[kinds.index('categories')]!r} holds categories, which are "
                "not shared among numbers; ask `party.table` for it in a call of its own"
            )
            engine.fail_together(ConfigError(problem))
        mine, coded = owner == self._party.id, kinds[0] == "categories"
        cells = [self._codes(x, mine) if coded else mine and self._numbers(x, bound) for x in names]
        engine.monitor.activities.add("input")
        shape, kind = (
            (self._source.layouts[owner].rows, len(names)),
            "int16" if coded else "float64",
        )
        values = np.column_stack(cells) if mine else None
        return share_array(engine, owner, shape, kind, values, None if coded else bound)

    def categories(self, owner: int, name: str) -> list[str]:
        kinds = self._kinds(owner, [name], None)
        if self._party.engine.protocol.on_values(lambda: kinds != ["categories"], lambda: False):
            problem = (
                f"the column {name!r} holds numbers; its owner can list it under `categorical`"
            )
            self._party.engine.fail_together(ConfigError(problem))
        names = self._categories(name, owner == self._party.id)
        if self._source.withholds_names:
            names = list(map(str, range(len(names))))
        kind = Annotated[list[str], Field(max_length=MAX_CATEGORIES * len(self._data.owners))]
        engine = self._party.engine
        engine.revealed[f"the categories of {name!r}", (), engine.channel.group] += 1
        told = names if owner == self._party.id else None
        return gather(self._party, [owner], told, kind, "categories")[owner]

    def _kinds(self, owner: int, names: list[str], bound: float | None) -> list[Kind]:
        party, own, kinds = self._party, self._own, list[Kind]()
        if owner not in self._data.owners:
            raise ConfigError(f"party {owner!r} has no table, as it is not among data.owners")
        what = f"columns of party {owner}"
        party.engine.channel.note(what, operands=[*map(canonical, names), repr(bound)])
        for name in names if own and owner == party.id else ():
            assert own is not None
            if own_data.missing([name], own.columns) is not None:
                kinds.append("numbers" if self._unknown else "absent")
            else:
                kinds.append("categories" if self._title(name) in own.spellings else "numbers")
        listed = Annotated[list[Kind], Field(min_length=len(names), max_length=len(names))]
        kinds = gather(party, [owner], kinds, listed, "kinds of columns")[owner]
        for name in (name for name, kind in zip(names, kinds, strict=True) if kind == "absent"):
            problem = f"{party.engine.channel.members[owner]} has no column {name!r}; correct it"
            if canonical(name) in map(canonical, self._data.id_columns):
                problem = f"{name!r} is data.id, which is never shared; name another column"
            party.engine.fail_together(ConfigError(problem))
        return kinds

    def _title(self, name: str) -> str:
        """The owner's spelling of a column's name."""
        assert self._own is not None
        return self._own.columns[int(own_data.places([name], self._own.columns)[0])]

    def _cells(self, name: str) -> tuple[list[str], Floats]:
        """A column's spellings, if it holds categories, and its cells."""
        own = self._own
        assert own is not None
        if own_data.missing([name], own.columns):  # in a plan
            return list("0123456789"), np.resize(np.arange(10, dtype=np.float64), own.layout.rows)
        title = self._title(name)
        return own.spellings.get(title, []), own.features[:, own.columns.index(title)]

    def _categories(self, name: str, mine: bool) -> list[str]:
        """At the owner: the column's categories, which by rows are those of all owners."""
        key, by_rows = canonical(name), self._data.split == "rows"
        if key not in self._names and (mine or by_rows):
            found = {key: list(columns.counted(*self._cells(name))) if self._own else []}
            if by_rows:
                found = vocabulary.unite_categories(self._party, self._job, [key], found)
            self._names[key] = columns.in_order(found.get(key, ()))
        return self._names.get(key, [])

    def _codes(self, name: str, mine: bool) -> np.ndarray:
        names = self._categories(name, mine)
        if not mine:
            return np.zeros(0)
        spellings, cells = self._cells(name)
        self._refuse_gaps(name, cells)
        return columns.codes(spellings, cells, names, -1, -1)

    def _refuse_gaps(self, name: str, cells: Floats) -> None:
        gaps = self._party.engine.protocol.on_values(lambda: np.isnan(cells), lambda: np.zeros(0))
        if self._data.missing == "refuse" and gaps.any():
            assert self._own is not None
            raise InputError(
                f"{self._own.place(int(gaps.argmax()))}, column {name!r}: the value is missing; "
                "fill it in, or set data.missing in the job to a number or to mean"
            )

    def _numbers(self, name: str, bound: float | None) -> Floats:
        """A dry run checks nothing, since its rows are not those that match."""
        _, cells = self._cells(name)
        checked = partial(self._checked, name, cells, bound)
        return self._party.engine.protocol.on_values(checked, lambda: cells)

    def _checked(self, name: str, cells: Floats, bound: float | None) -> Floats:
        engine, own, rule = self._party.engine, self._own, self._data.missing
        assert own is not None
        self._refuse_gaps(name, cells)
        fill = column_means(cells[:, None])[0][0] if isinstance(rule, str) else rule
        cells = np.where(np.isnan(cells), fill, cells)
        if out_of_range(engine, cells, "float64", bound):
            raise InputError(
                f"{own.place(int(np.abs(cells).argmax()))}, column {name!r}: the value is beyond "
                f"±{bound or engine.limit:,.10g}; give `party.table` a larger `bound`, up to "
                f"{LARGEST_BOUND:g}, or rescale the column"
            )
        if damaged(engine, cells, bound):
            raise InputError(
                f"{own.path}, column {name!r}: the values are so small that rounding would spoil "
                "them; ask `party.table` for the column alone, with a `bound` near their size"
            )
        return cells
