"""Refuses an input or a product that is too large, before anything is allocated for it.

Their shapes may come from a peer, through a declared input, a table's layout, or a model.
"""

import math

from mpcnet.errors import ShapeError
from mpcnet.kernels.bilinear import MULTIPLY, Bilinear, Shape
from mpcnet.online.engine import Engine

MAX_PRODUCT = 1 << 31  # elements of one product's result, before any sum over its axes

_BYTES = 32  # for each element while it is made: a share's parts, and a message


def room_for_input(engine: Engine, shape: Shape) -> None:
    engine.protocol.require_memory(_BYTES * math.prod(shape), "sharing an input")


def room_for_product(engine: Engine, operation: Bilinear, left: Shape, right: Shape) -> None:
    if operation.name == "multiply" and (left == right or not right):
        return  # it is no larger than what exists
    shape = (MULTIPLY if operation.name == "multiply" else operation).shape(left, right)
    if (size := math.prod(shape)) > MAX_PRODUCT:
        raise ShapeError(
            f"a product of shape {shape} is over the limit of {MAX_PRODUCT:,} elements: "
            "use a smaller batch"
        )
    engine.protocol.require_memory(_BYTES * size, "a product")
