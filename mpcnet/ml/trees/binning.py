"""Where a feature may be cut: at quantiles of its values, in which no single value counts for much.

So a feature with few values is cut between all of them, and one that is mostly 0 still has its
other values told apart. `in_the_clear` and `in_secret` give the same cuts for the same values.

Among n values for b bins, only the first 2n/b copies of a value count. The cuts divide what counts
into b equal parts. A value is below a cut or it is not, so a cut that repeats the one before it is
raised by one, which gives that value a bin of its own.
"""

from functools import partial

import numpy as np

from mpcnet.kernels.bilinear import Bilinear
from mpcnet.ml.training import shuffled
from mpcnet.online.fixed import Fixed, Integers
from mpcnet.online.functions import conditions, exact, order

SAMPLE = 4096  # rows from which quantiles are found in secret

_AT_ONCE = 1 << 22  # comparisons


def sample(rows: int, seed: int) -> Integers:
    """The public rows that `in_secret` is given."""
    return np.sort(shuffled(rows, seed, "bins", 0)[:SAMPLE])


def _copies(rows: int, bins: int) -> int:
    return min(-(-2 * rows // bins), rows)


def in_the_clear(values: Integers, bins: int, missing: int) -> Integers:
    """A row of `bins` - 1 cuts for each column of values. `missing` is above all others."""
    cuts, copies = [], _copies(len(values), bins)
    for column in values.T:
        line = np.sort(column)
        counts = line < missing
        counts[copies:] &= line[copies:] > line[:-copies]
        ranks, line = np.cumsum(counts), np.minimum(line, missing - 1)
        places = np.searchsorted(ranks[:-1] * bins, np.arange(bins) * ranks[-1], "right")
        found = line[places * (np.arange(bins) > 0)]
        cuts.append(found[1:] + (found[1:] == found[:-1]))
    return np.array(cuts, np.int64).reshape(-1, bins - 1)


def in_secret(values: Fixed, bins: int, missing: int) -> Fixed:
    """`in_the_clear`, for secret integers."""
    rows, width = values.shape
    line, step = order.ascending(values), max(_AT_ONCE // (rows * bins), 1)
    first, *rest = (_cuts(line[:, at : at + step], bins, missing) for at in range(0, width, step))
    return first.linear(lambda *parts: np.concatenate(parts), *rest)


def _cuts(line: Fixed, bins: int, missing: int) -> Fixed:
    """The cuts of sorted columns."""
    engine, rows = line.engine, line.shape[0]
    copies = _copies(rows, bins)
    earlier = line.rearrange(lambda part: np.pad(part[:-copies], ((copies, 0), (0, 0))))
    first_copies = np.arange(rows)[:, None] < copies
    rise = line.gap(earlier).times(~first_copies).plus(first_copies)
    absent = line.plus(-missing)  # each is negative where the value counts
    counts, present = engine.together(
        lambda: Fixed.from_bits(engine, conditions.all_negative(absent.stack(-rise)))[0],
        partial(exact.count_below, line, [missing]),
    )
    line = (line + present).plus(-1).assume(missing)
    ranks = counts.linear(partial(np.cumsum, axis=0), growth=rows)
    targets = ranks[-1].times(np.arange(1, bins)[:, None])
    reached = exact.count_below(ranks[:-1, None].times(bins).gap(targets), [1])
    steps = (line[1:] - line[:-1])[:, None]
    found = (
        line[:1] + reached.product(steps, None, Bilinear("multiply", (0,)), bound=2 * missing)[0]
    )
    before = line[:1].linear(lambda a, b: np.concatenate([a, b[:-1]]), found)
    cuts: Fixed = found + exact.count_below(found - before, [1])
    return cuts.assume(missing).rearrange(np.transpose)
