"""The job's section `audit`: what is asked, and of which predictions."""

import math
from typing import Annotated, Literal, Self
from unicodedata import normalize

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from mpcnet.config.ids import join
from mpcnet.config.yaml_file import ONE_OR_MORE, Fault, PartyId, Section, each_once, one_of

MAX_AUDITED = 100_000  # predictions in one audit
MAX_COALITIONS = 1 << 16
MAX_PLAYERS = 512  # columns or patches
MAX_BACKGROUND = 10_000
MAX_NOISY_COPIES = 1_000_000

Kind = Literal["kernel_shap", "knn_shapley", "robustness"]
Detail = Literal["owners", "own_rows", "rows"]

_COMMON = ("kind", "rows", "ids", "owner")
_KEYS = {
    "kernel_shap": ("samples", "background", "patch", "seed"),
    "knn_shapley": ("neighbours", "detail"),
    "robustness": ("samples", "sigma", "confidence"),
}
_USUAL_SAMPLES = {"kernel_shap": 1024, "robustness": 1000}


def _whole(given: object, largest: int) -> int | None:
    text = str(given).strip()
    fits = text.isdecimal() and len(text) < 20 and 1 <= int(text) <= largest
    return int(text) if fits else None


def _rows(given: object) -> object:
    if str(given).strip().lower() == "all":
        return "all"
    rows = tuple(_whole(x, 1 << 36) for x in (given if isinstance(given, list) else [given]))
    if not rows or None in rows:
        raise ValueError("must be all, or numbers of rows from 1 on, as in [1, 7]")
    return each_once(rows)


def _background(given: object) -> str | int:
    if str(given).strip().lower() == "mean":
        return "mean"
    if count := _whole(given, MAX_BACKGROUND):
        return count
    raise ValueError(f"must be mean, or a number of training rows from 1 to {MAX_BACKGROUND:,}")


def _joined(given: object) -> object:
    """An id of several columns is a list of their cells."""
    if isinstance(given, list) and all(isinstance(part, str) for part in given):
        return join([part.strip() for part in given])
    return given


Id = Annotated[
    str,
    Field(min_length=1, max_length=1000),
    BeforeValidator(_joined),
    AfterValidator(lambda x: normalize("NFC", x)),
]
Ids = Annotated[tuple[Id, ...], ONE_OR_MORE, Field(min_length=1), AfterValidator(each_once)]


class Audit(Section):
    """`rows` and `ids` are those of the `predict` table of `owner`, or of the first owner."""

    kind: Annotated[Kind, one_of(Kind)]
    """The question that is asked."""
    rows: Annotated[Literal["all"] | tuple[int, ...], BeforeValidator(_rows)] | None = None
    """The predictions to audit: `all`, or a list of rows of `predictions.csv`, from 1."""
    ids: Ids | None = None
    """In place of `rows`, a list of values of `data.id`."""
    owner: PartyId | None = None
    """Whose table `rows` and `ids` refer to. By default it is the first of `data.owners`."""
    samples: int | None = Field(default=None, ge=2, le=MAX_NOISY_COPIES)
    """The most coalitions of `kernel_shap` (1024), or the copies of `robustness` (1000)."""
    background: Annotated[Literal["mean"] | int, BeforeValidator(_background)] = 16
    """For `kernel_shap`: how many training rows to compare with, or `mean` for their mean."""
    patch: int = Field(default=1, ge=1, le=1_000_000)
    """For `kernel_shap` on arrays: the side of the squares that count as one feature."""
    seed: int = Field(default=0, ge=0, le=2**63 - 1)
    """For `kernel_shap`: fixes the coalitions and the background rows."""
    neighbours: int = Field(default=5, ge=1, le=1_000_000)
    """For `knn_shapley`: the number of nearest neighbours."""
    detail: Annotated[Detail, one_of(Detail)] = "owners"
    """For `knn_shapley`: whether single rows' values are opened, or only owners' sums."""
    sigma: float | None = Field(default=None, ge=0.001, le=50)
    """The standard deviation of the noise. `robustness` requires it."""
    confidence: float = Field(default=0.999, ge=0.5, le=0.999999999)
    """For `robustness`: the confidence of each prediction's certificate."""

    @property
    def budget(self) -> int:
        """The number of coalitions, or of noisy copies."""
        return self.samples or _USUAL_SAMPLES[self.kind]

    @property
    def reads_training(self) -> bool:
        return self.kind != "robustness"

    @property
    def reads_labels(self) -> bool:
        return self.kind == "knn_shapley"

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for key in sorted(self.model_fields_set - {*_COMMON, *_KEYS[self.kind]}):
            raise Fault((key,), f"has no use with kind {self.kind}; remove it")
        if self.rows is None and self.ids is None:
            problem = "is missing; name the predictions, as `rows: [1]`, `rows: all` or `ids: [ID]`"
            raise Fault(("rows",), problem)
        if self.rows is not None and self.ids is not None:
            raise Fault(("ids",), "clashes with audit.rows; keep one of the two")
        if self.kind == "kernel_shap" and self.budget > MAX_COALITIONS:
            raise Fault(("samples",), f"must be at most {MAX_COALITIONS:,} with kernel_shap")
        if self.kind == "robustness":
            if self.sigma is None:
                raise Fault(("sigma",), "is missing; give the noise's deviation, such as 0.25")
            if self.budget < (least := int(-math.log2(1 - self.confidence)) + 1):
                problem = "are too few to certify anything at this confidence"
                raise Fault(("samples",), f"{problem}; take {least} or more")
        return self

    def terms(self, first_owner: int) -> dict[str, object]:
        """The keys of this kind, with what was left open filled in."""
        terms = self.model_dump(mode="json", include={*_COMMON, *_KEYS[self.kind]})
        terms["owner"] = first_owner if self.owner is None else self.owner
        return terms | ({"samples": self.budget} if "samples" in terms else {})
