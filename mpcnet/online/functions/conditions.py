"""Secret conditions that combine several comparisons, for `Fixed.select` and `Fixed.from_bits`."""

from mpcnet.online.fixed import Fixed, Integers
from mpcnet.online.protocols import circuits
from mpcnet.online.protocols.base import Bits

Condition = Bits


def _signs(x: Fixed) -> Bits:
    """A row for each entry along the first axis: where it is negative."""
    return x.engine.protocol.regroup(x.negative(), x.shape[0], x.shape[1:])


def all_negative(x: Fixed) -> Condition:
    """Where all entries along the first axis are below 0."""
    return circuits.every(x.engine.protocol, _signs(x))


def patterns(x: Fixed, literals: Integers) -> Condition:
    """For each column of `literals`, along a new first axis, whether all its literals hold.

    Literal i says that x[i] is negative, and literal len(x) + i that it is not.
    """
    protocol, signs = x.engine.protocol, _signs(x)
    return protocol.stacked(protocol.conjunction(signs.above(protocol.invert(signs))[literals]))


def prepared(x: Fixed) -> Condition:
    """Where x is negative, ready for several selections in shared rounds."""
    condition = x.negative()
    x.engine.protocol.prepare(condition)
    return condition
