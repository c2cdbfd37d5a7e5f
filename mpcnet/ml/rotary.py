"""Rotary position embeddings (Su et al., 2021).

Their tables are public constants, so they must have the same bits on every host. They come from
the four operations that IEEE 754 fixes and from `decimal`, which rounds correctly, and never from
the host's powers, sines or cosines.
"""

import math
from collections.abc import Mapping
from decimal import Context, Decimal
from typing import Annotated, Any, Literal, Self

import numpy as np
import numpy.typing as npt
from pydantic import BaseModel, ConfigDict, Field, model_validator

Floats = npt.NDArray[np.float64]
Factor = Annotated[float, Field(ge=1e-3, le=1e6)]

_DEGREE = 30  # of the cosine's Taylor series, whose next term is below 1e-19 within ±π


class Rope(BaseModel):
    """transformers' `rope_parameters`. They are public, and may come from a peer."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    rope_type: Literal["default", "linear", "llama3"] = "default"
    rope_theta: Annotated[float, Field(ge=1, le=1e15)] = 10000.0
    factor: Factor | None = None
    low_freq_factor: Factor | None = None
    high_freq_factor: Factor | None = None
    original_max_position_embeddings: Annotated[int, Field(ge=1, le=1 << 30)] | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.rope_type != "default" and self.factor is None:
            raise ValueError(f"{self.rope_type} scaling needs a factor")
        low, high = self.low_freq_factor, self.high_freq_factor
        ordered = low and high and low < high
        if self.rope_type == "llama3" and not (ordered and self.original_max_position_embeddings):
            raise ValueError(
                "llama3 scaling needs original_max_position_embeddings, and a low_freq_factor "
                "below its high_freq_factor"
            )
        return self


def rope_parameters(config: Mapping[str, Any]) -> Any:
    """The fields of a `Rope`, from a `config.json` in today's spelling or the older one."""
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(given, dict):
        return given
    fields = {"rope_theta": config.get("rope_theta", 10000)} | given
    fields.setdefault("rope_type", fields.pop("type", "default"))
    if length := config.get("original_max_position_embeddings"):
        fields["original_max_position_embeddings"] = length
    if fields.get("partial_rotary_factor") == 1:
        del fields["partial_rotary_factor"]
    return fields


def _frequencies(rope: Any, size: int) -> Floats:
    """For each pair of a head's elements, the turns from one position to the next."""
    exact = Context(prec=30)
    log = float(exact.ln(Decimal(rope.rope_theta)))
    powers = [float(exact.exp(Decimal(-at / size * log))) for at in range(0, size, 2)]
    turns: Floats = np.array(powers) / math.tau
    if rope.rope_type == "default":
        return turns
    unscaled: Any = 0.0
    if (
        rope.rope_type == "llama3"
    ):  # waves that are short beside the trained length stay as they are
        low, high = rope.low_freq_factor, rope.high_freq_factor
        unscaled = ((turns * rope.original_max_position_embeddings - low) / (high - low)).clip(0, 1)
    return np.asarray(turns * (unscaled + (1 - unscaled) / rope.factor))


def _cosine(turns: Floats) -> Floats:
    angle = (turns - np.rint(turns)) * math.tau
    result = np.ones_like(angle)
    for degree in range(_DEGREE, 0, -2):
        result = 1 - result * angle * angle / (degree * (degree - 1))
    return result


def table(rope: Rope, size: int, positions: npt.NDArray[np.integer[Any]]) -> Floats:
    """The cosine and the sine for each position and element, in shape (positions, size, 2)."""
    turns = positions[:, None] * np.tile(_frequencies(rope, size), 2)
    return _cosine(turns[..., None] - [0, 0.25])


def rotate(x: Any, rotation: Floats) -> Any:
    """Turn x, of shape (..., positions, size), by a `table`. Its two halves form the pairs."""
    first, second = np.split(x, 2, -1)
    return np.vecdot(np.stack([x, np.concatenate([-second, first], -1)], -1), rotation)
