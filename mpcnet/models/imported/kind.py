"""`kind: imported`: a model that one party brings, which says how its examples are prepared."""

from typing import Any

from mpcnet.config.job_file import Job
from mpcnet.config.party_file import PartyFile
from mpcnet.data.own_data import Own
from mpcnet.models.context import RunContext
from mpcnet.models.imported import predicting, training
from mpcnet.models.imported.description import Brought, Imported, read_early
from mpcnet.models.kind import Built, ModelKind
from mpcnet.models.predictor import Predictor
from mpcnet.models.saved_model import Saved, Trained
from mpcnet.online import Party


class ImportedKind(ModelKind):
    description = Imported

    def read(self, party_file: PartyFile) -> Brought:
        return read_early(party_file.source("model"))

    def build(
        self, party: Party, job: Job, own: Own | None, brought: Any, context: RunContext
    ) -> Built:
        return Built(*training.start(party, job, brought, own, context))

    def load(self, party: Party, saved: Saved) -> Trained:
        return predicting.restore(party, saved)

    def predict(
        self, party: Party, job: Job, own: Own | None, given: Any, context: RunContext
    ) -> Predictor:
        if isinstance(given, Saved):
            return predicting.resume(party, job, given, own, context.observer)
        return predicting.start(party, job, given, own, context)
