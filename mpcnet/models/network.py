"""`kind: network`: the layers that the job lists."""

from mpcnet.config.job_file import Job
from mpcnet.data.dataset import Dataset
from mpcnet.models.architecture import Architecture, check_batches
from mpcnet.models.kind import ModelKind


class Network(ModelKind):
    description = Architecture

    def describe(self, job: Job, data: Dataset) -> Architecture:
        made = Architecture.of(job, data.form, data.features.shape, data.classes)
        check_batches(job, made.layers, len(data.training))
        return made
