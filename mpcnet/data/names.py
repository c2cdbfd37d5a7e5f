"""Who learns the names of classes and categories: the parties that bring data or get a result.

Any other party computes with numbers in their place, and so learns only how many there are.
"""

from collections.abc import Iterable, Sized
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from mpcnet.config.job_file import Job
from mpcnet.errors import PeerError
from mpcnet.net import Channel

T = TypeVar("T")


def entitled(job: Job, channel: Channel) -> list[int]:
    """With `commit: true` every party gets the receipt, which names the classes."""
    recipients = (x for _, given in job.reveal if isinstance(given, tuple) for x in given)
    parties = {*job.data_section.owners, job.model.owner, *recipients}
    return [party for party in channel.group if job.commit or party in parties]


def numbered(names: Sized | int) -> list[str]:
    """The numbers that replace these names, or so many names."""
    return list(map(str, range(names if isinstance(names, int) else len(names))))


def send_names(
    channel: Channel, sender: int, to: Iterable[int], names: Any, kind: type[T]
) -> T | None:
    """Send the sender's names to these parties. Every party calls it, and the others get None."""
    others = [party for party in to if party != sender]
    if channel.id == sender:
        for party in others:
            channel.send_public(party, names)
    elif channel.id in others:
        names = channel.receive_public(sender)
    else:
        return None
    try:
        return TypeAdapter(kind).validate_python(names)
    except ValidationError:
        raise PeerError(f"{channel.members[sender]} sent no valid names", sender) from None
