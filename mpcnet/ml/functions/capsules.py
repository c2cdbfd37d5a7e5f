"""Capsules, after Sabour, Frosst and Hinton, "Dynamic Routing Between Capsules" (2017)."""

from functools import partial
from typing import NamedTuple

from numpy.lib.array_utils import normalize_axis_index

from mpcnet.errors import ShapeError
from mpcnet.kernels.bilinear import Bilinear
from mpcnet.ml.functions.activations import softmax
from mpcnet.ml.functions.convolution import sizes
from mpcnet.online import Tensor
from mpcnet.online.dispatch import gradient, operation
from mpcnet.online.fixed import Fixed
from mpcnet.online.functions import powers
from mpcnet.online.gradients.tools import Recorded, Run
from mpcnet.online.ops.operands import real
from mpcnet.online.ops.products import vecdot

__all__ = ["dynamic_routing", "squash"]

_FINE = 6  # further bits of an inverse length, which is small for a long vector


class _Squashed(NamedTuple):
    """A vector s of length n as its direction s / n, and 1 / sqrt(1 + n²)."""

    dot: Bilinear
    direction: Fixed
    damping: Fixed

    @classmethod
    def of(cls, s: Fixed, dim: int) -> "_Squashed":
        scale = s.scale
        dot = Bilinear("multiply", (normalize_axis_index(dim, len(s.shape)),))
        square = s.product(s, scale + scale // 2, dot)
        inverses = powers.rsqrt(square.stack(square.plus(1)), scale + _FINE)
        # A square that was rounded to one unit or more is over half the true one.
        direction = s.product(inverses[0], scale, bound=2 << scale)
        return cls(dot, direction, inverses[1].assume(2 << scale + _FINE))

    def length(self) -> Fixed:
        """n² / (1 + n²)."""
        scale = self.direction.scale
        return (-self.damping.product(self.damping, scale, bound=2 << scale)).plus(1)


@operation("squash")
def squash(input: Tensor, dim: int = -1) -> Tensor:
    """Each vector along `dim` in its own direction, with its length n made n² / (1 + n²).

    n² must be in range. A zero vector stays zero, and has a zero gradient.
    """
    parts = _Squashed.of(real(input), dim)
    return Tensor(parts.direction.product(parts.length(), input.engine.precision))


@gradient(squash)
def _squash(run: Run, input: Tensor, dim: int = -1) -> Recorded:
    s, engine = input.fixed, input.engine
    dot, direction, damping = parts = _Squashed.of(s, dim)
    scale, length = engine.precision, parts.length()

    def gain() -> Fixed:
        """n / (1 + n²), in an order that keeps its digits at both ends."""
        n = s.product(direction, scale, dot)
        return n.product(damping, scale, bound=2 << scale).product(damping, scale, bound=1 << scale)

    def bent(g: Fixed) -> Fixed:
        along = g.product(direction, scale, dot).product(length.times(-2).plus(1), scale)
        return g + direction.product(along, scale)

    def pull(g: Tensor) -> Tensor:
        factor, vector = engine.together(gain, partial(bent, g.fixed))
        return Tensor(vector.product(factor, scale))

    return Tensor(direction.product(length, scale)), [(input, pull)]


def dynamic_routing(predictions: Tensor, iterations: int = 3) -> Tensor:
    """Routing by agreement, from (..., inputs, outputs, dim) to capsules (..., outputs, dim).

    `predictions` has what each input capsule predicts for each output capsule. Gradients flow
    through every iteration.
    """
    (iterations,) = sizes("iterations", iterations, 1)
    if predictions.ndim < 3 or not predictions.shape[-2]:
        raise ShapeError(
            "dynamic_routing needs predictions of shape (..., inputs, outputs, dim), "
            f"not {predictions.shape}"
        )
    # The couplings start equal. Their logits are the agreements with the total of the results.
    capsules = total = squash(predictions.sum(-3) * (1 / predictions.shape[-2]))
    for _ in range(iterations - 1):
        couplings = softmax(vecdot(predictions, total[..., None, :, :]), -1)
        capsules = squash(vecdot(couplings[..., None], predictions, axis=-3))
        total = total + capsules
    return capsules
