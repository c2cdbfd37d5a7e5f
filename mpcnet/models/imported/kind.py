"""`kind: imported`: a model that one party brings, which says how its examples are prepared."""

from pathlib import Path
from typing import Any

from mpcnet.config.job_file import Job
from mpcnet.config.party_file import PartyFile
from mpcnet.data.own_data import OwnExamples
from mpcnet.ml.importers.hub.files import PREPARATION, Files
from mpcnet.models.context import RunContext
from mpcnet.models.imported import predicting, training
from mpcnet.models.imported.description import Brought, Imported, read_early
from mpcnet.models.kind import Built, ModelKind
from mpcnet.models.predictions import Predictor
from mpcnet.models.saved_model import Saved, Trained
from mpcnet.online import Party

_OF_A_MODEL = (".json", ".txt", ".safetensors")


class ImportedKind(ModelKind):
    description = Imported

    def read(self, party_file: PartyFile) -> Brought:
        return read_early(self.source(party_file))

    def source(self, party_file: PartyFile) -> Path | str:
        return party_file.source("model")

    def files(self, job: Job, source: Path) -> list[Path]:
        return [*_model_files(source), *_modules(job, source)]

    def revision(self, job: Job, party_file: PartyFile) -> str | None:
        if not isinstance(name := self.source(party_file), str):
            return None
        folder = Files(name).folder
        return folder.name + " with its modules" * bool(_modules(job, folder))

    def build(
        self, party: Party, job: Job, own: OwnExamples | None, brought: Any, context: RunContext
    ) -> Built:
        return Built(*training.start(party, job, brought, own, context))

    def load(self, party: Party, saved: Saved) -> Trained:
        return predicting.restore(party, saved)

    def predict(
        self, party: Party, job: Job, own: OwnExamples | None, given: Any, context: RunContext
    ) -> Predictor:
        if job.pretrained:
            return predicting.resume(party, job, given, own, context.observer)
        return predicting.start(party, job, given, own, context)


def _modules(job: Job, folder: Path) -> list[Path]:
    """The files of sentence-transformers' modules, which only a prediction runs."""
    if not job.predicts or not (listed := folder / "modules.json").is_file():
        return []
    return [listed, *sorted(x for x in folder.glob("[0-9]*_*/*") if x.suffix in _OF_A_MODEL)]


def _model_files(source: Path) -> list[Path]:
    """A model's folder; or an ONNX file, its external data, and the small files beside it."""
    if source.is_dir():
        return sorted(x for x in source.iterdir() if x.suffix in _OF_A_MODEL and x.is_file())
    import onnx

    graph = onnx.load(source, format="protobuf", load_external_data=False).graph
    tensors = [*graph.initializer, *(x.t for node in graph.node for x in node.attribute)]
    names = {x.value for tensor in tensors for x in tensor.external_data if x.key == "location"}
    paths = [source.parent / name for name in sorted(names)]
    for folder in (source.parent, source.parent.parent):
        paths += (folder / name for name in ("config.json", *PREPARATION))
    return [source, *filter(Path.is_file, paths)]
