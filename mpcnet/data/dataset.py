"""The joint examples for training, as a `DataSource` gives them."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import numpy.typing as npt

from mpcnet.config.job_file import Job
from mpcnet.data import alignment
from mpcnet.data.batches import JointRows
from mpcnet.data.coding import Coding
from mpcnet.data.own_data import Form, Layout, Rows
from mpcnet.ml.scaling import Scaling, Unit
from mpcnet.online.fixed import Fixed

FILLS = "fills"  # in a secret coding: one row with the joint means, as the module takes them


@dataclass(frozen=True)
class Dataset:
    """The joint examples. Which rows are for training and which are held out is public."""

    features: JointRows
    labels: JointRows  # each row's place among the classes, or its standardized measurement
    training: Rows
    held_out: Rows
    layouts: dict[int, Layout]
    form: Form
    classes: list[str] | None
    scaling: Scaling | None  # of a table's features
    label_scaling: Scaling | None  # of measurements
    coding: Mapping[str, Fixed] = field(default_factory=dict)  # what is secret of a table's coding
    withholds_names: bool = False  # whether an owner must not send its categories' names
    weights: JointRows | None = None  # over their mean in the training rows; 0 for held-out rows
    inverse_mean_weight: Unit | None = None  # which takes the weights as given to `weights`
    times: JointRows | None = None  # with the events, as `survival.encoded` has them
    references: Fixed | None = None  # for inference: 1 for the feature of a reference level
    # For keys alone, an entry for each feature: whether it is the 0 or 1 of a category
    indicators: npt.NDArray[np.bool_] = field(default_factory=lambda: np.zeros(0, bool))


def padded_rows(job: Job, data: Dataset) -> int:
    """The training rows. In a run from a store, those that it was filled for, if all ids match."""
    return alignment.padded(job, data.layouts, len(data.training), data.features.engine.from_store)


def public_coding(job: Job, data: Dataset) -> Coding | None:
    """What all parties know of the coding of tables that are split by rows: all but the means."""
    layout = data.layouts[job.data_section.owners[0]]
    missing = job.data_section.missing_in(job.model.spec.features)
    if not layout.columns:
        return None
    return Coding.of(layout.columns, layout.categories, missing, FILLS in data.coding)
