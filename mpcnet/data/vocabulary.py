"""The owners agree on the categories and the classes, without showing who has which."""

from collections import defaultdict

import numpy as np

from mpcnet.config import class_names
from mpcnet.config.column_names import canonical
from mpcnet.config.job_file import Job
from mpcnet.data import coding, labels, names, own_rows
from mpcnet.data.alignment import gather
from mpcnet.data.labels import Labels
from mpcnet.data.own_data import Classes, Layout, OwnExamples, places
from mpcnet.errors import ConfigError, PeerError
from mpcnet.online import Party


def hides_column_kinds(job: Job) -> bool:
    """Whether the owners find out in private which columns hold categories.

    An empty column is read as numbers, so an owner's own list would show that it is empty there.
    """
    data, features = job.data_section, job.model.spec.features
    gaps = data.missing_in(features) in ("mean", "keep") and features != "raw"
    return (job.task_spec.columns or (gaps and job.trains)) and data.split == "rows"


def agree_on_categories(
    party: Party, job: Job, own: OwnExamples | None, public: Layout, mine: dict[str, list[str]]
) -> dict[str, list[str]]:
    """At an owner: the categories of each column, for tables that are split by rows."""
    if not (public.categories or hides_column_kinds(job)):
        return mine
    columns = list(public.categories)
    if own is not None and hides_column_kinds(job):
        categorical = [str(at) for at in places(list(own.spellings), public.columns)]
        categorical = _union(party, job, categorical, len(public.columns)) or []
        columns = [name for at, name in enumerate(public.columns) if str(at) in categorical]
        own_rows.check_kinds(own, columns)
    return unite_categories(party, job, columns, mine)


def unite_categories(
    party: Party, job: Job, columns: list[str], mine: dict[str, list[str]]
) -> dict[str, list[str]]:
    """At an owner: for each of these columns, the categories that any owner gives."""
    owners = job.data_section.owners
    united = _united(party, job, columns, mine) if party.id in owners else None
    if not all(gather(party, owners, united is not None, bool, "word of the union").values()):
        problem = f"between them the owners have over {coding.MAX_FEATURES:,} categories"
        party.engine.fail_together(ConfigError(f"{problem}; group some"))
    return united or {}


def _united(
    party: Party, job: Job, columns: list[str], mine: dict[str, list[str]]
) -> dict[str, list[str]] | None:
    """At an owner: all owners' categories by column, unless they are too many."""
    numbers = {canonical(name): str(number) for number, name in enumerate(columns)}
    texts = [f"{numbers[canonical(name)]} {x}" for name, some in mine.items() for x in some]
    united = _union(party, job, texts, coding.MAX_FEATURES) if columns else []
    if united is None:
        return None
    spellings = defaultdict(list)
    for text in united:
        number, _, spelling = text.partition(" ")
        spellings[number].append(spelling)
    return {name: coding.distinct(spellings[numbers[canonical(name)]]) for name in columns}


def _union(party: Party, job: Job, texts: list[str], limit: int) -> list[str] | None:
    from mpcnet.data.union import union

    return union(party.engine.channel, job.data_section.owners, texts, limit)


def with_category_names(
    party: Party, job: Job, own: OwnExamples | None, layouts: dict[int, Layout]
) -> dict[int, Layout]:
    """The layouts with the categories' names, if those were left out and a training needs them."""
    channel, (first, *_) = party.engine.channel, layouts
    to = names.entitled(job, channel)
    if not job.trains or len(to) == len(channel.group) or not layouts[first].categories:
        return layouts
    mine, others = own.layout.categories if own else None, [x for x in to if x not in layouts]
    told = names.send_names(channel, first, others, mine, dict[str, list[str]]) or mine
    if told is None:
        return layouts
    if {x: names.numbered(each) for x, each in told.items()} != layouts[first].categories:
        raise PeerError(f"{channel.members[first]} sent no valid categories", first)
    return {owner: x.model_copy(update={"categories": told}) for owner, x in layouts.items()}


def agree_on_classes(
    party: Party, job: Job, senders: list[int], trained: Labels | None, numbered: bool = False
) -> list[str]:
    """All classes of the senders' `trained` labels. If all mean 0 or 1, both are classes.

    A party that is not entitled to the names gets numbers, and with `numbered` all parties do.
    """
    channel, first = party.engine.channel, senders[0]
    found: list[str] | None = []
    if trained is not None:
        pair, spelt = trained.pair(), labels.ordered(trained.names)
        if len(senders) > 1:
            others = _union(party, job, ["other"] if spelt and not pair else [], 1)
            found = _union(party, job, spelt if others else pair or [], class_names.MAX_CLASSES)
            if found and not others:  # any one spelling of the pair
                found = Labels(found[-1:], np.arange(0)).pair()
        else:
            found = names.numbered(pair or spelt) if numbered else pair or spelt
    classes = labels.ordered(found or ())
    size = class_names.MAX_CLASSES + 1 if found is None else len(classes)
    count = gather(party, senders, size, int, "number of classes")[first]
    if not 2 <= count <= class_names.MAX_CLASSES:
        amount = f"over {class_names.MAX_CLASSES:,}" if count > class_names.MAX_CLASSES else count
        party.engine.fail_together(
            ConfigError(
                f"the number of classes among the owners' labels is {amount}, and must be "
                f"2 to {class_names.MAX_CLASSES:,}; check data.label"
            )
        )
    to = names.entitled(job, channel)
    if len(to) == len(channel.group):  # so that a malicious owner must tell all the same
        mine = classes if party.id == first else None
        classes = gather(party, [first], mine, Classes, "classes")[first]
    else:
        classes = names.send_names(channel, first, to, classes, Classes) or names.numbered(count)
    if len(classes := labels.ordered(classes)) != count:
        raise PeerError(f"{channel.members[first]} sent no valid classes", first)
    return classes
