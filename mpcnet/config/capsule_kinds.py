"""The capsule layers that a job can name, with the arguments that they have in `mpcnet.ml.nn`."""

import math

from pydantic import Field

from mpcnet.config.layer_kinds import Fit, Layer, Margins, Shape, Size, Sizes, slide


class Capsules(Layer):
    out_capsules: Size
    out_dim: Size


class Sliding(Capsules):
    kernel_size: Sizes
    stride: Sizes = (1,)
    padding: Margins = (0,)

    @classmethod
    def axes_in(cls, kind: str) -> int:
        return 2

    def _grid(self, sizes: Shape) -> Shape:
        sizes = slide(sizes, self.kernel_size, self.stride, self.padding, (1, 1))
        return self.out_capsules, *sizes, self.out_dim


class Primary(Sliding):
    in_channels: Size | None = None

    def fit(self, shape: Shape) -> Fit:
        self._spatial(shape)
        count = (shape[0] * math.prod(self.kernel_size) + 1) * self.out_capsules * self.out_dim
        return Fit(self._grid(shape[1:]), {"in_channels": shape[0]}, count)


class Shared(Capsules):
    in_dim: Size | None = None
    iterations: int = Field(default=3, ge=1, le=100)

    def fit(self, shape: Shape) -> Fit:
        (count, dim), size = self.named(shape, "capsules", "dim"), self.out_capsules * self.out_dim
        return Fit((self.out_capsules, self.out_dim), {"in_dim": dim}, dim * size, count * size)


class Dense(Shared):
    in_capsules: Size | None = None

    def fit(self, shape: Shape) -> Fit:
        fit = super().fit(shape)
        inferred = {"in_capsules": shape[0], **fit.inferred}
        return fit._replace(inferred=inferred, parameters=shape[0] * fit.parameters)


class Convolved(Sliding, Dense):
    def fit(self, shape: Shape) -> Fit:
        count, height, width, dim = self.named(shape, "capsules", "height", "width", "dim")
        grid, fit = self._grid((height, width)), Dense.fit(self, (count, dim))
        parameters = fit.parameters * math.prod(self.kernel_size)
        return Fit(grid, fit.inferred, parameters, count * math.prod(grid))


CAPSULES: dict[str, type[Layer]] = {
    "PrimaryCapsules": Primary,
    "SharedCapsules": Shared,
    "DenseCapsules": Dense,
    "ConvCapsules": Convolved,
    "Squash": Layer,
}
