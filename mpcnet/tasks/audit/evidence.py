"""What one party brings to an audit, checked against the receipts before any peer is met."""

from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from pydantic import AliasPath, BaseModel, Field, ValidationError

from mpcnet.commitments import encoding, receipts
from mpcnet.commitments.owner import Owner
from mpcnet.commitments.receipts import Receipt
from mpcnet.commitments.store import Store
from mpcnet.config.data_section import Data
from mpcnet.config.job_file import Job
from mpcnet.config.party_file import PartyFile
from mpcnet.config.sections import Kind, Loss, Model, PartyIds, Reveal, Train
from mpcnet.config.tasks import TASKS
from mpcnet.config.yaml_file import Fault
from mpcnet.data import arrays, own_data
from mpcnet.data.own_data import OwnExamples
from mpcnet.errors import InputError, IntegrityError
from mpcnet.models import saved_model
from mpcnet.models.saved_model import Saved
from mpcnet.tasks import predict

_TRAINING_INPUTS = ("train", "train_labels", "test", "test_labels")


class _Terms(BaseModel):
    """What an audit reads of the job in a receipt."""

    data: dict[str, Any]
    kind: Kind = Field(validation_alias=AliasPath("model", "kind"))
    seed: int = Field(validation_alias=AliasPath("train", "seed"))
    loss: Loss | None = Field(None, validation_alias=AliasPath("train", "loss"))
    recipients: PartyIds = Field(validation_alias=AliasPath("reveal", "predictions"))

    @classmethod
    def of(cls, receipt: Receipt) -> Self:
        try:
            return cls.model_validate(receipt.statement.job)
        except ValidationError:
            problem = f"the receipt {receipt.digest} holds no job that mpcnet ran; do not trust it"
            raise IntegrityError(problem) from None


@dataclass(frozen=True, repr=False)
class Earlier:
    """An audited run: its receipt, the part of its job that shaped the examples, and ours."""

    receipt: Receipt
    job: Job
    own: OwnExamples | None


@dataclass(frozen=True, repr=False)
class Evidence:
    saved: Saved
    prediction: Earlier
    training: Earlier | None  # if the audit reads the training rows

    def require_classes(self, kind: str) -> None:
        if self.saved.header.model.classes is None:
            problem = f"{kind} needs classes, and the model gives measurements; use kernel_shap"
            raise Fault(("audit", "kind"), problem)

    def nbytes(self) -> int:
        runs = filter(None, (self.prediction, self.training))
        return sum(run.own.features.nbytes for run in runs if run.own)


def read(job: Job, file: PartyFile) -> Evidence:
    saved = saved_model.read(file.inputs["model"], job, file.id)
    trained, receipt = saved_model.commitment(saved)[0], _prediction_receipt(file)
    if receipt.statement.links.get("training") != trained.digest:
        raise IntegrityError(
            f"{file.inputs['receipt']} of party {file.id} is the receipt of a prediction by "
            f"another model than {saved.path}; name two that belong together (older ones are in "
            "earlier/N)"
        )
    predicting = predict.as_trained(_predicting(job, receipt), saved.header)
    prediction = Earlier(receipt, predicting, predict.load(predicting, file).own)
    training = _training(job, file, trained) if job.audit_section.reads_training else None
    return Evidence(saved, prediction, training)


def check_tables(job: Job, file: PartyFile, evidence: Evidence) -> None:
    """Raises IntegrityError if this party's examples are not those that the receipts name."""
    owner = Owner(job, file)
    for run in (evidence.prediction, evidence.training):
        if run is None or (own := run.own) is None:
            continue
        name = run.job.task
        for record in (each.record for each in run.receipt.statement.inputs):
            if (record.what, record.holders) == (name, (file.id,)):
                opening = owner.store.own_opening(record.digest, file.id, f"input {name!r}")
                make = partial(
                    encoding.encode, run.job, own, features=evidence.saved.header.features
                )
                owner.checked(name, opening, make)


def _prediction_receipt(file: PartyFile) -> Receipt:
    """The prediction's receipt. An audit's receipt, which replaces it in `output`, leads to it."""
    path = file.inputs["receipt"]
    receipt = receipts.decode(arrays.read_bytes(path, receipts.MAX_BYTES + 1), path)
    if digest := receipt.statement.links.get("prediction"):
        store = Store.of(file)
        if kept := store.receipt(digest):
            receipt = receipts.decode(kept, f"the receipt {digest} in {store.folder}")
    if (task := receipt.statement.task) not in TASKS or not TASKS[task].predicts:
        raise InputError(
            f"{path} is the receipt of a run of task {task!r}; name that of a prediction with "
            "`commit: true` (older ones are in earlier/N)"
        )
    return receipt


def _predicting(job: Job, receipt: Receipt) -> Job:
    """The prediction's job. A split that is not the model's is refused when the model is read."""
    terms = _Terms.of(receipt)
    for key, value in job.terms()["data"].items():
        if key != "split" and (then := terms.data.get(key, value)) != value:
            advice = "none; remove it" if then is None else f"{then!r}; set that"
            raise job.error(("data", key), f"the prediction was made with {advice}")
    reveal = Reveal(predictions=terms.recipients)
    return job.model_copy(update={"task": "predict", "audit": None, "reveal": reveal})


def _training(job: Job, file: PartyFile, receipt: Receipt) -> Earlier:
    terms = _Terms.of(receipt)
    idle: tuple[str, ...] = () if terms.data.get("text") else ("max_tokens", "truncate")
    idle += ("missing",) * (terms.data.get("missing") == "keep")  # which is a default
    data = Data(**{key: x for key, x in terms.data.items() if key not in idle}).repeated()
    model, train = Model.model_construct(kind=terms.kind), Train(seed=terms.seed, loss=terms.loss)
    update = {"task": "train", "data": data, "model": model, "train": train, "reveal": Reveal()}
    job, party = job.model_copy(update={**update, "audit": None}), f"party {file.id}"
    if file.id not in data.owners:
        for name in (name for name in _TRAINING_INPUTS if name in file.inputs):
            problem = f"would not be read, as {party} brought no rows to the training; remove it"
            raise file.error(("inputs", name), problem)
        return Earlier(receipt, job, None)
    records = (each.record for each in receipt.statement.inputs)
    tested = any(record.about.get("test_rows") for record in records)
    for name in (name for name in ("train", "test")[: 1 + tested] if name not in file.inputs):
        problem = f"is missing; this audit needs the inputs that {party} brought to the training"
        raise file.error(("inputs", name), problem)
    return Earlier(receipt, job, own_data.read(job, file, data.label, job.model.spec.features))
