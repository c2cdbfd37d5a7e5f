"""Every bilinear map in one form, whose operands can be shortened without changing the map.

The left operand is (stack, rows, depth, ...), the right one (stack, columns, depth, ...), and the
result (stack, rows, columns, ...). Each row of the result is linear in that row of the left operand
alone, and likewise each column. Only a convolution has a further axis, of its positions.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from mpcnet.kernels.bilinear import MATMUL, Bilinear, Shape
from mpcnet.kernels.jit import Words
from mpcnet.kernels.stacks import Stacking
from mpcnet.kernels.windows import IMAGE, OUTPUT, WEIGHT, Axis, Convolution
from mpcnet.online.protocols.base import PRODUCT, Protocol, Share, zeros

View = Callable[[Words], Words]

# The first two axes of each array of a convolution: batch, channels or filters.
_AXES = {IMAGE: "bc", WEIGHT: "fc", OUTPUT: "bf"}


class Matrices(NamedTuple):
    """A stack of matrix products."""

    def terms(self, depth: int) -> int:
        return depth

    def multiply(self, protocol: Protocol, x: Share, y: Share, bound: int) -> Share:
        """The exact product, which is within ±bound."""
        return protocol.bilinear(MATMUL, x, protocol.linear(lambda part: part.mT, y))


class Windows(NamedTuple):
    """A convolution's map from the first two `roles` to the third. Its groups are the stack."""

    roles: tuple[int, int, int]
    rows: Axis
    columns: Axis

    def terms(self, depth: int) -> int:
        return depth * Convolution(1, 1, 1, 1, self.rows, self.columns).terms(self.roles[2])

    def multiply(self, protocol: Protocol, x: Share, y: Share, bound: int) -> Share:
        """The exact product. If it fits, it is doubled and truncated, which saves local work."""
        if shift := int(2 * bound <= PRODUCT):
            x = protocol.linear(np.add, x, x)
        groups = x.shape[0]
        lengths = dict(zip(self._axes(0) + self._axes(1), x.shape[1:3] + y.shape[1:3], strict=True))
        channels, filters = groups * lengths["c"], groups * lengths["f"]
        sizes = Convolution(lengths["b"], channels, filters, groups, self.rows, self.columns)

        def restored(index: int, part: Words) -> Words:
            order = np.argsort(self._order(index)).tolist()
            return part.transpose(order).reshape(sizes.shape(self.roles[index]))

        operands = (protocol.linear(partial(restored, at), z) for at, z in enumerate((x, y)))
        left, right = operands
        result = protocol.bilinear(Bilinear.convolution(sizes, *self.roles[:2]), left, right, shift)
        return protocol.linear(partial(self.view, 2, groups), result)

    def view(self, index: int, groups: int, array: Words) -> Words:
        first, second, height, width = array.shape
        if self.roles[index] == WEIGHT:
            grouped = array.reshape(groups, first // groups, second, height * width)
        else:
            grouped = array.reshape(first, groups, second // groups, height * width)
        return grouped.transpose(self._order(index))

    def _axes(self, index: int) -> str:
        """The names of the two axes after the stack."""
        left, right, result = (set(_AXES[role]) for role in self.roles)
        (rows,), (columns,), (depth,) = left & result, right & result, left & right
        return (rows + depth, columns + depth, rows + columns)[index]

    def _order(self, index: int) -> list[int]:
        names = _AXES[self.roles[index]]
        stored = "g" + names if self.roles[index] == WEIGHT else "g".join(names)
        return [*map(stored.index, "g" + self._axes(index)), 3]


Form = Matrices | Windows


class Layout(NamedTuple):
    """How the two operands and the result of an operation are brought into a form."""

    form: Form
    views: Sequence[View]
    shapes: tuple[Shape, ...]


@lru_cache(4096)
def layout(operation: Bilinear, left: Shape, right: Shape) -> Layout:
    form: Form
    views: Sequence[View]
    if operation.name == "convolution":
        first, second, *numbers = operation.arguments
        sizes = Convolution.from_flat(tuple(numbers))
        roles = first, second, IMAGE + WEIGHT + OUTPUT - first - second
        form = Windows(roles, sizes.rows, sizes.columns)
        views = [partial(form.view, at, sizes.groups) for at in range(3)]
    else:
        form, views = Matrices(), _stacked(operation, left, right)
    shapes = left, right, operation.shape(left, right)
    return Layout(form, views, tuple(views[at](zeros(x)).shape for at, x in enumerate(shapes)))


def _stacked(operation: Bilinear, left: Shape, right: Shape) -> tuple[View, ...]:
    """Views as stacks of matrices. Operands broadcast along summed axes, so no view grows."""
    shapes = [left, right]
    if operation == MATMUL and len(left) == len(right) == 2:
        return itemgetter(None), lambda part: part.T[None], itemgetter(None)
    if operation.name == "multiply" and operation.arguments:
        full = np.broadcast_shapes(left, right)
        summed = tuple(size if at in operation.arguments else 1 for at, size in enumerate(full))
        shapes = [np.broadcast_shapes(shape, summed) for shape in shapes]
    stacking = Stacking(operation, *shapes)

    def operand(side: int, part: Words) -> Words:
        whole = part if part.shape == shapes[side] else np.broadcast_to(part, shapes[side])
        return stacking.operand(whole, side).mT if side else stacking.operand(whole, side)

    return partial(operand, 0), partial(operand, 1), stacking.products
