"""Each feature's owner, column and category, for the parties that get a result about features."""

import json
from collections.abc import Sequence
from typing import NamedTuple

from pydantic import TypeAdapter, ValidationError

from mpcnet.config.job_file import Job
from mpcnet.data import dataset
from mpcnet.data.dataset import Dataset
from mpcnet.data.own_data import OwnExamples
from mpcnet.errors import PeerError
from mpcnet.models import predictions_file
from mpcnet.online import Party

_NAMES = TypeAdapter(list[tuple[str, str | None]])


class Feature(NamedTuple):
    owner: int | None  # None if the owners split the rows
    column: str
    category: str | None


def gathered(
    party: Party, job: Job, data: Dataset, own: OwnExamples | None, to: Sequence[int]
) -> list[Feature]:
    """The features in order, at the parties named."""
    if public := dataset.public_coding(job, data):
        return [Feature(None, *each) for each in public.features()]
    channel, features = party.engine.channel, []
    for owner, layout in data.layouts.items():
        named = own.coding.features() if own and own.coding else []
        if data.withholds_names:
            named = [(column, None) for column, _ in named]
        if owner == party.id:
            for recipient in sorted(set(to) - {owner}):
                channel.send_public(recipient, named)
        elif party.id in to:
            try:
                named = _NAMES.validate_python(channel.receive_public(owner))
            except ValidationError:
                named = []
            if len(named) != layout.width:
                raise PeerError(f"{channel.members[owner]} sent no valid column names", owner)
        if party.id in to:
            features += [Feature(owner, *each) for each in named]
    return features


def file(party: Party, job: Job, data: Dataset, own: OwnExamples | None) -> dict[str, bytes]:
    """`features.json`, for the parties that get the model."""
    features = [x._asdict() for x in gathered(party, job, data, own, job.reveal.model)]
    return {"features.json": json.dumps(features, indent=2).encode() + b"\n"}


def columns(features: Sequence[Feature]) -> list[list[str]]:
    """The first columns of a CSV file that has a row for each of these features."""
    return [
        predictions_file.texts(name, ("" if x[at] is None else str(x[at]) for x in features))
        for at, name in enumerate(Feature._fields)
    ]
