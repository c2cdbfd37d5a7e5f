"""What a party learns of another's data under `paillier`, which the job's `reveal` must allow.

The guest learns a linear image of each host's activations. In training, a host with layers to
train gets each row's gradient, and from those it learns the labels.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING

from mpcnet.config.split_section import WITHOUT_LEAKS
from mpcnet.errors import LeakError

if TYPE_CHECKING:
    from mpcnet.config.job_file import Job
    from mpcnet.models.split.design import Design
    from mpcnet.net import Member


def check(job: "Job", guests: Collection[int], learners: Collection[int], premise: str) -> None:
    """Raises unless `reveal` allows what is learnt, if one of the `guests` is the guest.

    `learners` have layers to train, and `premise` says how the guest is known.
    """
    named = sorted(set(guests) & set(job.reveal.activations))
    if not named:
        raise _refusal(
            job,
            "activations",
            f"does not name the guest, which would learn the hosts' activations ({premise}). To "
            f"allow that, list the guest here",
        )
    missing = [sorted(set(learners) - {guest, *job.reveal.labels}) for guest in named]
    if job.trains and all(missing):
        hosts = ", ".join(f"party {host}" for host in min(missing, key=len))
        raise _refusal(
            job,
            "labels",
            f"does not name {hosts}, and under paillier a host with layers to train learns the "
            f"labels ({premise}). To allow that, list every such host here",
        )


def _refusal(job: "Job", key: str, problem: str) -> LeakError:
    return LeakError(str(job.error(("reveal", key), f"{problem}. {WITHOUT_LEAKS}")))


def check_design(job: "Job", design: "Design") -> None:
    learners = [host for host, feed in design.hosts.items() if feed.learns]
    check(job, [design.guest], learners, f"party {design.guest} is the guest")


def learnt(job: "Job", design: "Design", members: Sequence["Member"]) -> Iterator[str]:
    """The sentences for the report."""
    for host, feed in design.hosts.items():
        fixed = "" if feed.learns else ", which are a public function of its scaled features"
        yield (
            f"The guest, {members[design.guest]}, learnt for each row a linear image of the "
            f"activations of {members[host]}{fixed}."
        )
        if feed.learns and job.trains:
            yield (
                f"The host {members[host]} learnt the training rows' labels: it got each row's "
                "gradient, which shows its label."
            )
