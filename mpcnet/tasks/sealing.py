"""A task under a ledger: its results are committed, and all parties sign the receipt."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from mpcnet.commitments import receipts, results
from mpcnet.commitments.ledger import Ledger
from mpcnet.commitments.owning import Owner
from mpcnet.commitments.records import Opening
from mpcnet.config.job_file import Job
from mpcnet.models import saved_model
from mpcnet.models.context import Outcome, RunContext
from mpcnet.online import Party
from mpcnet.online.fixed import Fixed
from mpcnet.online.witness import Opened


def run(
    task: Callable[[Party, RunContext], Outcome],
    job: Job,
    owner: Owner | None,
    party: Party,
    context: RunContext,
) -> Outcome:
    """The task's outcome, with `receipt.json`. A rehearsal needs no `owner`."""
    ledger = Ledger(party, job, owner, context.observer, context.carried)
    files, report = task(party, context)
    ledger.settle()
    party.engine.monitor.settle()  # nobody signs for a run that the guard is yet to stop
    done = ledger.meter.read()
    party.phases["load and check"] = ledger.loaded
    party.phases.setdefault("compute", {k: done[k] - x for k, x in ledger.loaded.items()})
    context.observer.stage("committing to the results")
    with party.phase("commit"):
        model = None
        if ledger.model is not None:
            model = results.commit(
                party.engine, "model", ledger.model[0], {"header": ledger.model[1]}
            )
        revealed = list(_commit_revealed(ledger))
        receipt = _sign(party, ledger, [model, *revealed] if model else revealed)
    if receipt is None or owner is None:
        return Outcome(files, report)
    for opening in revealed:
        owner.store.keep(opening)
    owner.store.keep_receipt(receipt)
    files = {**files, "receipt.json": receipt.encode()}
    if model is not None:
        files["model.shares"] = saved_model.with_commitment(files["model.shares"], receipt, model)
    return Outcome(files, {**report, "receipt": receipt.digest})


def _commit_revealed(ledger: Ledger) -> Iterator[Opening]:
    """One commitment for each set of recipients. Reveals that are alike are joined, in order."""
    engine, task = ledger.engine, ledger.job.task_spec
    audiences = defaultdict[tuple[int, ...], dict[Any, list[Opened]]](lambda: defaultdict(list))
    for each in _all_opened(ledger):
        if each.what.startswith(task.reveals) and each.to:
            audiences[each.to][each.what, each.value.shape[1:], each.value.scale].append(each)
    for to, groups in audiences.items():
        values: dict[str, Fixed] = {}
        words = {}
        for (what, *_), group in groups.items():
            name = f"{what[:900]} #{len(values)}" if what in values or len(what) > 900 else what
            first, *rest = (each.value for each in group)
            values[name] = first.linear(_joined, *rest)
            if engine.channel.id in to and not engine.dry_run:
                words[name] = _joined(*(each.words for each in group))
        opening = results.commit(engine, task.result, values, {"to": list(to)})
        yield results.hand_over(engine, opening, to, words or None)


def _joined(*parts: Any) -> Any:
    return np.concatenate([np.atleast_1d(part) for part in parts]) if parts[1:] else parts[0]


def _all_opened(ledger: Ledger) -> list[Opened]:
    """A rehearsal has counted most turns of a loop without running them."""
    if not ledger.engine.dry_run:
        return ledger.opened
    seen = {(each.what, each.value.shape, each.to): each for each in ledger.opened}
    counted = ledger.engine.revealed.items()
    keys = (((what, shape, tuple(sorted(to))), times) for (what, shape, to), times in counted)
    return [seen[key] for key, times in keys if key in seen for _ in range(times)]


def _sign(party: Party, ledger: Ledger, made: list[Opening]) -> receipts.Receipt | None:
    channel, run = party.engine.channel, saved_model.name_run(party)
    if ledger.owner is None:
        receipts.rehearse_signing(channel)
        return None
    statement = receipts.Statement.model_validate(
        {
            "task": ledger.job.task,
            "run": run,
            "protocol": party.engine.protocol.name,
            "job": ledger.job.terms(),
            "roster": receipts.roster_of(channel.members),
            "signers": channel.group,
            "inputs": tuple(ledger.inputs.values()),
            "outputs": [opening.record for opening in made],
            "facts": ledger.facts,
            "links": ledger.links,
        }
    )
    return receipts.sign_together(channel, statement, ledger.owner.signer)
