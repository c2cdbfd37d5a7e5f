"""A model's public side, which all parties know and `model.shares` holds. It is checked data."""

import math
from abc import abstractmethod
from pathlib import Path
from typing import Annotated, ClassVar

from pydantic import Field

from mpcnet.config.job_file import Job
from mpcnet.config.layer_kinds import Size
from mpcnet.config.yaml_file import Section
from mpcnet.data.own_data import Classes, Form
from mpcnet.ml import nn


def outputs_for(classes: list[str] | None) -> int:
    """The usual number of outputs: a logit for each class, or one for two classes or a number."""
    return len(classes) if classes and len(classes) > 2 else 1


class Description(Section):
    """What a model takes and gives. A kind's subclass adds what else its module is built from."""

    CLASSES: ClassVar[str] = "classes"  # the field that has the classes' names
    FLOATS: ClassVar[str] = "float64"  # the dtype of a revealed model's weights
    SCALED_LABEL: ClassVar[bool] = True  # whether a measurement comes out standardized

    kind: str
    form: Form
    shape: Annotated[tuple[Size, ...], Field(min_length=1)]  # of an example, as the model takes it
    classes: Classes | None = None  # or the model gives a measurement

    @abstractmethod
    def build(self) -> nn.Module:
        """The untrained module. It maps standardized examples to logits, or to a standardized
        measurement, and its `state_dict` is what is saved."""

    @property
    def features(self) -> int | None:
        """How many features the owners bring together."""
        return math.prod(self.shape)

    @property
    def outputs(self) -> int:
        return outputs_for(self.classes)

    @property
    def rows_at_once(self) -> int:
        """A batch size for running the model, which bounds its memory."""
        return 256

    def ends(self, job: Job) -> tuple[dict[str, slice], str | None]:
        """Where a revealed model absorbs the scaling, so that it takes and gives raw values.

        Returns the prefixes of the linear layers that absorb the features' scaling, each with its
        columns, and the prefix of the one that absorbs the label's. A kind that does not override
        this cannot be revealed.
        """
        raise NotImplementedError

    @classmethod
    def can_be_revealed(cls) -> bool:
        return cls.ends is not Description.ends

    def unfit_for(self, audit: str, path: Path) -> str | None:
        """Why this kind of audit cannot be made of the model in `path`, if so, and what to do."""
        return None

    def check_job(self, job: Job) -> None:
        """Raise `job.error` if a job that names this saved model's kind describes another model."""
