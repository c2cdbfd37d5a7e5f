"""The solver's fixed-point scales. None depends on the engine's precision."""

from collections.abc import Sequence

from mpcnet.online.fixed import Fixed

FEATURE = 20  # also of logits and probabilities
COEFFICIENT = 22
GRADIENT = 36
CURVATURE = 40
PENALTY = 44
DECREMENT = 50  # of a gradient times a step


def by_interval(
    x: Fixed, edges: Sequence[float], *tables: tuple[Sequence[float], int]
) -> list[Fixed]:
    """Each table's entry for the interval in which x lies. Entry 0 is for all below the edges."""
    below = x.below(edges)
    rows = below[:1].above(below[:-1] ^ below[1:], x.engine.protocol.invert(below[-1:]))
    return Fixed.look_up(x.engine, rows, *tables)
