"""A task under a ledger: its results are committed, and all parties sign the receipt."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from mpcnet.commitments import results
from mpcnet.commitments.backends import open_ledger
from mpcnet.commitments.ledger import Ledger
from mpcnet.commitments.owner import Owner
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
    """The task's outcome, with `receipt.json`. A dry run needs no `owner`."""
    ledger = open_ledger(party, job, owner, context.observer, context.carried)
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
                ledger.prover, "model", ledger.model[0], {"header": ledger.model[1]}
            )
        revealed = list(_commit_revealed(ledger))
        made = [model, *revealed] if model else revealed
        receipt = ledger.sign(saved_model.name_run(party), made)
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
    prover, task = ledger.prover, ledger.job.task_spec
    audiences = defaultdict[tuple[int, ...], dict[Any, list[Opened]]](lambda: defaultdict(list))
    for each in ledger.all_opened():
        if each.what.startswith(task.reveals) and each.to:
            audiences[each.to][each.what, each.value.shape[1:], each.value.scale].append(each)
    for to, groups in audiences.items():
        values: dict[str, Fixed] = {}
        words = {}
        for (what, *_), group in groups.items():
            name = f"{what[:900]} #{len(values)}" if what in values or len(what) > 900 else what
            first, *rest = (each.value for each in group)
            values[name] = first.linear(_joined, *rest)
            if group[0].words is not None:
                words[name] = _joined(*(each.words for each in group))
        opening = results.commit(prover, task.result, values, {"to": list(to)})
        yield results.hand_over(prover, opening, to, words or None)


def _joined(*parts: Any) -> Any:
    return np.concatenate([np.atleast_1d(part) for part in parts]) if parts[1:] else parts[0]
