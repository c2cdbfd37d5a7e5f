"""The table in docs/reference/operations.md is true. To write it again, run this file:

cd tests && python test_operations_page.py
"""

import math
from pathlib import Path

import numpy as np
import pytest
import scipy.special as special
from support.runs import cost, encoded, error, evaluate

from mpcnet.ml import functional as F

PAGE = Path(__file__).parents[1] / "docs/reference/operations.md"
HEADER = "| operation | domain | outside it | error | rounds | bytes | `additive`: rounds | bytes |"
COUNT, ROW = 4096, 128

_rng = np.random.RandomState(0)


def sweep(low, high, smallest, largest, signed=True):
    """Half dense between `low` and `high`, and half logarithmic in size, shuffled."""
    sizes = np.geomspace(smallest, largest, COUNT // 2)
    sizes[::2] *= -1 if signed else 1
    return encoded(_rng.permutation(np.r_[np.linspace(low, high, COUNT // 2), sizes]))


X, Y = sweep(-20, 20, 1e-6, 1e6), sweep(-20, 20, 1e-6, 1e6)
POSITIVE = sweep(2**-10, 8, 2**-10, 1e6, signed=False)
ROOT = sweep(-20, 20, 1e-6, 1e3)
DIVISOR = POSITIVE * _rng.choice([-1, 1], COUNT)
EXPONENT = np.where(X > 27.6, -X, X)
WHOLE, OTHER_WHOLE = _rng.randint(-(2**31), 2**31, (2, COUNT), np.int64) | 1
TRUTHS = _rng.rand(2, COUNT) < 0.5
CLASSES = _rng.randint(0, 16, COUNT)
ROWS = encoded(_rng.uniform(-1, 1, (COUNT // ROW, ROW)) * np.geomspace(1e-3, 1e3, 32)[:, None])
WIDE_ROWS = encoded(ROWS * 100)
SQUARE = encoded(ROOT.reshape(64, 64) / 8)
NEAR_ONE = encoded(1 - _rng.rand(*ROWS.shape) / 50)
EDGES = np.arange(-8, 8)

ANY, RANGE, CLAIM = "any", "result up to 10¹²", "overflow"


def gelu_tanh(x):
    return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def unit(x):
    return x / np.linalg.norm(x, axis=1, keepdims=True)


def row(name, function, *arrays, domain=ANY, outside="", truth=None):
    return name, (function, truth or function, arrays, domain, outside)


def product(name, function, *arrays, **options):
    return row(name, function, *arrays, domain=RANGE, outside=CLAIM, **options)


OPERATIONS = dict(
    [
        row("`x + y`, `x - y`, `-x`", lambda x, y: x + y, X, Y),
        product("`x * y`, `square`, `outer`", np.multiply, X, Y),
        row(
            "`x * y` of integers",
            np.multiply,
            WHOLE,
            OTHER_WHOLE,
            domain="result below 2⁶²",
            outside=CLAIM,
        ),
        row("`x * 0.3`, `x / 3`", lambda x: x * 0.3, X),
        row(
            "`x @ y`, `dot`, `einsum`, `cross`; 64 × 64",
            np.matmul,
            SQUARE,
            SQUARE.T,
            domain="result below 2²¹, or `range: wide`",
            outside=CLAIM,
        ),
        row(
            "`x / y`",
            np.divide,
            X,
            DIVISOR,
            domain="y ≠ 0, result up to 10¹²",
            outside="0 for y = 0",
        ),
        row("`reciprocal`", np.reciprocal, DIVISOR, domain="x ≠ 0", outside="0"),
        row("`x // 3`, `x % 3`", lambda x: x // 3, X),
        row(
            "`x // y`, `x % y`",
            np.floor_divide,
            ROOT,
            DIVISOR,
            domain="y ≠ 0",
            outside="`//` gives 0",
        ),
        product("`x ** 3`", lambda x: x**3, encoded(ROOT * 10)),
        row(
            "`x ** 0.7`, `x ** y`",
            lambda x: x**0.7,
            POSITIVE,
            domain="x > 0, or a whole power",
            outside="that of `abs(x)`; 0 for 0",
        ),
        row("`sqrt`", np.sqrt, POSITIVE, domain="x ≥ 0", outside="0"),
        row(
            "`x.rsqrt()`",
            lambda x: x.rsqrt(),
            POSITIVE,
            domain="x > 0",
            outside="0",
            truth=lambda x: x**-0.5,
        ),
        product("`exp`, `exp2`, `expm1`", np.exp, EXPONENT),
        row("`log`, `log2`, `log10`", np.log, POSITIVE, domain="x > 0", outside="the log of 2⁻²¹"),
        row("`log1p`", np.log1p, POSITIVE - 1, domain="x > -1", outside="the log of 2⁻²¹"),
        row("`logaddexp`", np.logaddexp, X, Y),
        row("`hypot`", np.hypot, X, Y),
        row("`sin`, `cos`", np.sin, X),
        row("`arctan`", np.arctan, X),
        row("`arctan2`", np.arctan2, X, Y),
        row("`tanh`", np.tanh, X),
        row("`x.erf()`", special.erf, X),
        row("`F.sigmoid`", F.sigmoid, X, truth=special.expit),
        row(
            "`F.sigmoid`, three pieces, against its own lines",
            lambda x: F.sigmoid(x, approximate="three_piece"),
            X,
            truth=lambda x: np.clip(x + 0.5, 0, 1),
        ),
        row(
            "`F.sigmoid`, five pieces, against the sigmoid",
            lambda x: F.sigmoid(x, approximate="five_piece"),
            X,
            truth=special.expit,
        ),
        row("`F.softplus`, `F.logsigmoid`", F.softplus, X, truth=special.softplus),
        row("`F.gelu`", F.gelu, X, truth=lambda x: x * special.ndtr(x)),
        row("`F.gelu`, tanh form", lambda x: F.gelu(x, "tanh"), X, truth=gelu_tanh),
        row("`F.silu`", F.silu, X, truth=lambda x: x * special.expit(x)),
        row("`F.mish`", F.mish, X, truth=lambda x: x * np.tanh(special.softplus(x))),
        row("`F.elu`, `F.selu`", F.elu, X, truth=lambda x: np.maximum(x, np.expm1(x.clip(max=0)))),
        row("`F.relu`", F.relu, X, truth=lambda x: np.maximum(x, 0)),
        row("`F.leaky_relu`", F.leaky_relu, X, truth=lambda x: np.maximum(x, x / 100)),
        row("`abs`", abs, X),
        row("`sign`", np.sign, X),
        row("`clip`", lambda x: np.clip(x, -1, 2), X),
        row("`floor`, `ceil`", np.floor, X),
        row("`trunc`, `astype(int)`", np.trunc, X),
        row("`round`, `rint`", np.round, X),
        row("`<`, `<=`, `>`, `>=`", np.less, X, Y),
        row("`==`, `!=`", np.equal, X, np.where(Y > 0, X, Y)),
        row("and, or, xor", np.logical_or, *TRUTHS),
        row("`where`, `masked_fill`", np.where, TRUTHS[0], X, Y),
        row("`maximum`, `minimum`", np.maximum, X, Y),
        row(
            "`F.one_hot`; 16 classes",
            lambda i: F.one_hot(i, 16),
            CLASSES,
            domain="0 ≤ i < 16",
            outside="refused",
            truth=lambda i: np.eye(16)[i],
        ),
        row(
            "`table[i]`, `i.look_up(table)`; 16 entries",
            lambda i, t: t[i],
            CLASSES,
            X[:16],
            domain="-16 ≤ i < 16",
            outside="refused",
        ),
        row("`searchsorted`, `digitize`; 16 edges", lambda x: np.searchsorted(EDGES, x), X),
        row("`histogram`; 16 edges", lambda x: np.histogram(x, EDGES)[0], X),
        row(
            "`bincount`; 16 classes",
            lambda i: np.bincount(i, minlength=16),
            CLASSES,
            domain="0 ≤ i < `minlength`",
            outside="refused",
        ),
        row("`sum`, `cumsum`, `trace`", lambda x: x.cumsum(1), WIDE_ROWS),
        row("`mean`", lambda x: x[:, 1:].mean(1), WIDE_ROWS),
        row("`any`, `all`", lambda x: x.all(1), np.abs(ROWS) > 1e-3),
        product("`var`", lambda x: x.var(1), ROWS),
        row("`std`", lambda x: x.std(1), WIDE_ROWS),
        product("`cov`", np.cov, ROWS),
        row("`corrcoef`", np.corrcoef, WIDE_ROWS, domain="no constant row", outside="0"),
        row(
            "`average` with weights",
            lambda x, w: np.average(x, 1, w),
            WIDE_ROWS,
            POSITIVE.reshape(-1, ROW),
            domain="Σw ≠ 0",
            outside="0",
        ),
        product("`prod`, `cumprod`", lambda x: x.cumprod(1), NEAR_ONE),
        row("`linalg.norm`, `F.pairwise_distance`", lambda x: np.linalg.norm(x, axis=1), WIDE_ROWS),
        row(
            "`F.normalize`",
            F.normalize,
            WIDE_ROWS,
            domain="not all zeros",
            outside="zeros",
            truth=unit,
        ),
        row(
            "`F.cosine_similarity`",
            F.cosine_similarity,
            ROWS,
            WIDE_ROWS[::-1],
            domain="not all zeros",
            outside="0",
            truth=lambda x, y: (unit(x) * unit(y)).sum(1),
        ),
        row(
            "`F.cdist`",
            lambda x: F.cdist(x, x),
            WIDE_ROWS,
            truth=lambda x: np.linalg.norm(x[:, None] - x, axis=2),
        ),
        row("`max`, `min`", lambda x: x.max(1), ROWS),
        row("`argmax`, `argmin`", lambda x: x.argmax(1), ROWS),
        row("`sort`, `median`", np.sort, ROWS),
        row("`argsort`", lambda x: np.argsort(x, stable=True), ROWS),
        row("`quantile`, `percentile`", lambda x: np.quantile(x, [0.1, 0.75], 1), ROWS),
        row("`sort`, `argsort`; one row of 4,096", np.sort, X),
        row("`x.topk(5)`", lambda x: x.topk(5)[0], ROWS, truth=lambda x: -np.sort(-x)[:, :5]),
        row("`F.softmax`", F.softmax, ROWS, truth=lambda x: special.softmax(x, 1)),
        row("`F.log_softmax`", F.log_softmax, ROWS, truth=lambda x: special.log_softmax(x, 1)),
        row(
            "`F.logsumexp`",
            lambda x: F.logsumexp(x, 1),
            ROWS,
            truth=lambda x: special.logsumexp(x, 1),
        ),
    ]
)


def measure(name):
    """The largest error, and the table's other cells."""
    function, truth, arrays, domain, outside = OPERATIONS[name]
    expected = np.asarray(truth(*arrays), float)
    worst, costs = 0.0, []
    for setup in ("replicated", "additive2"):
        worst = max(worst, error(evaluate(setup, function, *arrays).astype(float), expected))
        rounds, sent = cost(setup, function, *arrays)
        costs += [str(rounds), f"{sent / COUNT:,.0f}"]
    return worst, [name, domain, outside, *costs]


def table():
    lines = PAGE.read_text(encoding="utf-8").splitlines()
    start = lines.index(HEADER) + 2
    end = next((at for at in range(start, len(lines)) if not lines[at]), len(lines))
    return lines, start, end


def listed():
    lines, start, end = table()
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines[start:end]]
    return {cells[0]: cells for cells in rows}


def test_the_table_lists_these_operations():
    assert list(listed()) == list(OPERATIONS)


@pytest.mark.parametrize("name", OPERATIONS)
def test_a_row_of_the_table(name):
    worst, cells = measure(name)
    written = listed()[name]
    stated = written.pop(3)
    assert written == cells
    assert worst <= (0 if stated == "exact" else 2 * float(stated))  # rounding is random
    assert worst < 1e-3 or "five pieces" in name


def rounded_up(value):
    step = 10.0 ** math.floor(math.log10(value))
    return f"{math.ceil(value / step) * step:.0e}".replace("e-0", "e-")


if __name__ == "__main__":
    lines, start, end = table()
    rows = []
    for name in OPERATIONS:
        runs = [measure(name) for _ in range(3)]
        worst, cells = max(runs)
        cells.insert(3, rounded_up(worst) if worst else "exact")
        rows.append(f"| {' | '.join(cells)} |")
    PAGE.write_text("\n".join([*lines[:start], *rows, *lines[end:], ""]), encoding="utf-8")
