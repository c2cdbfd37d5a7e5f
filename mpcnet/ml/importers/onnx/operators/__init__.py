"""What each node of a graph computes. Importing this fills the table."""

from mpcnet.ml.importers.onnx.operators import (  # noqa: F401
    elementwise,
    layers,
    loops,
    reductions,
    resize,
    scaling,
    shapes,
    tables,
)
from mpcnet.ml.importers.onnx.operators.table import OPERATORS

__all__ = ["OPERATORS"]
