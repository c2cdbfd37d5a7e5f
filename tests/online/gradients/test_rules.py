"""Values and gradients of every operation against PyTorch's, ties and kinks included."""

import inspect

import numpy as np
import pytest
import torch
import torch.nn.functional as T
from support.gradcheck import check, normal
from support.marks import slow

import mpcnet
from mpcnet import linalg
from mpcnet.ml.functions import activation_gradients
from mpcnet.ml.functions import activations as F
from mpcnet.online import dispatch, graph, ops

A, B, ROW = normal(3, 4), normal(3, 4, seed=1), normal(4, seed=2)
CUBE = normal(2, 3, 4)
POSITIVE = np.exp(A)
WIDE = np.concatenate([np.linspace(-9, 9, 73) + 0.01, [0, -1000, 1000]])
TIES = np.array([[0.0, 1, -1, 0.5], [1, 1, -2, 2], [0, 0, 0, 0]])
SIZES = np.geomspace(1e-3, 1e6, 10)
INDEX = np.array([[2, 0], [-1, 2]])
SQUARE = normal(3, 3) + 4 * np.eye(3)
W = normal(4, 3, seed=5)
t = torch.tensor


def same(function):
    return function, function


def both(name, *args, **options):
    """A method, or else a function that `torch.nn.functional` has too."""
    if not hasattr(F, name):
        return same(lambda x, *more: getattr(x, name)(*more, *args, **options))
    return [lambda *x, m=m: getattr(m, name)(*x, *args, **options) for m in (F, T)]


def in_place(name, *args):
    def function(module, x):
        y = x * 2
        getattr(module, name)(y[1:], *args, inplace=True)
        return y

    return lambda x: function(F, x), lambda x: function(T, x)


def added_at(x, y):
    np.add.at(x := x.copy(), [2, 0, 2], y)
    return x


def five_pieces(x):
    middle = torch.where(x.abs() < 2.5, 0.17 * x, 0.02776 * x + 0.355 * x.sign())
    return 0.5 + torch.where(x.abs() < 5, middle, 0.4999 * x.sign())


def written(x, y):
    z = x * 2
    row, whole = z[1], z.T
    z[1:, ::2] = y[0, :2]
    row *= y[1]
    z[0] = 5.0
    return whole * z.T + row[:, None]


def accumulated(x, y):
    total = (x * 0).detach()
    total = total.clone()
    for index in range(3):
        total[index] += x[index] * y[2 - index]
    return total


def written_by_torch(x, y):
    """PyTorch refuses a product in place whose operand it needs."""
    z = x * 2
    z[1:, ::2] = y[0, :2]
    z = torch.stack([torch.full((4,), 5.0), z[1] * y[1], z[2]])
    return z.T * z.T + z[1][:, None]


def masked(x, y):
    z = x * 2
    z[x > 0] = y[0]
    z[x[:, 0] < 0] = y
    return z


def moved(function):
    """A linear NumPy function, and PyTorch's product with the matrix that NumPy gives for it."""

    def theirs(x):
        zero = function(np.zeros(x.shape))
        columns = [function(unit.reshape(x.shape)) - zero for unit in np.eye(x.numel())]
        return t(np.stack(columns, -1)) @ x.ravel() + t(zero)

    return function, theirs, A


def symmetric(x):
    return x + x.mT


# Their inputs are given by shape.
LINEAR = {
    "arithmetic": (*same(lambda x, y: -(x * y - x) * 3 + y * y - 0.5 * x), (3, 4), (3, 4)),
    "broadcast": (*same(lambda x, y: x * y + y - x), (2, 1, 4), (3, 1)),
    "scalars": (*same(lambda x, y: x * y + y), (), ()),
    "scalar and array": (*same(lambda x, y: (x * y).sum() * x), (), (3,)),
    "empty": (*same(lambda x, y: (x * y).sum(0)), (0, 3), (3,)),
    "public array": (lambda x: x * W, lambda x: x * torch.tensor(W), (3,)),
    "zero factor": (*same(lambda x: x * 0 + x * 0.0), (3,)),
    "factors": (*same(lambda x: (x * 100).square() * 1e-4 + x * 1e-9), (5,)),
    "sums": (*same(lambda x: x.sum(1) * x.mean(-1) + x.sum()), (3, 4)),
    "cumsum": (*same(lambda x: x.cumsum(1)), (3, 4)),
    "matmul": (*same(lambda x, y: x @ y), (3, 4), (4, 2)),
    "matmul, batch left": (*same(lambda x, y: x @ y), (2, 5, 3, 4), (4, 2)),
    "matmul, batch right": (*same(lambda x, y: x @ y), (3, 4), (2, 4, 5)),
    "matmul, broadcast": (*same(lambda x, y: x @ y), (2, 1, 3, 4), (3, 4, 2)),
    "matrix and vector": (*same(lambda x, y: x @ y), (2, 3, 4), (4,)),
    "vector and matrix": (*same(lambda x, y: x @ y), (4,), (2, 4, 3)),
    "two vectors": (*same(lambda x, y: x @ y), (4,), (4,)),
    "public matrix": (
        lambda x: W.T @ x @ W,
        lambda x: torch.tensor(W.T) @ x @ torch.tensor(W),
        (4, 4),
    ),
    "vecdot": (lambda x, y: np.vecdot(x, y, axis=0), lambda x, y: y @ x, (4, 3), (4,)),
    "einsum": (
        lambda *x: np.einsum("ij,kj,ii->k", *x),
        lambda *x: torch.einsum("ij,kj,ii->k", *x),
        (3, 4),
        (2, 4),
        (3, 3),
    ),
    "cross": (np.cross, torch.linalg.cross, (2, 3), (2, 3)),
    "prod": (*same(lambda x: x.prod(1)), (2, 5)),
    "views": (*same(lambda x: x.T[1:, ::2].reshape(-1) * x[0, 0]), (3, 4)),
    "repeated index": (*same(lambda x: x[[0, 0, 2], 1:]), (3, 4)),
    "expand": (*same(lambda x: x.unsqueeze(0).expand(2, 3, 4)), (3, 4)),
    "concatenate": (
        lambda x, y: np.concatenate([x, W, y, x]),
        lambda x, y: torch.cat([x, torch.tensor(W), y, x]),
        (2, 3),
        (1, 3),
    ),
    "pad": (
        lambda x: np.pad(x, [(0, 0), (2, 1)], "reflect"),
        lambda x: torch.nn.functional.pad(x, (2, 1), "reflect"),
        (2, 4),
    ),
    "writes through views": (written, written_by_torch, (3, 4), (3, 4)),
    "accumulation in place": (*same(accumulated), (3, 4), (3, 4)),
    "detach": (*same(lambda x: x.detach() * x), (3,)),
    "relu": (*same(lambda x: (x * (x > -0.5)).relu()), (3, 40)),
    "where": (
        lambda x, y: np.where(x > y, x * x, y),
        lambda x, y: torch.where(x > y, x * x, y),
        (3, 4),
        (4,),
    ),
    "max": (lambda x: x.max((0, 2)), lambda x: x.amax((0, 2)), (3, 4, 7)),
    "min": (lambda x: x.min(1, keepdims=True), lambda x: x.amin(1, True), (3, 5)),
    "ties of max": (
        lambda x: (x - x.detach()).max(1),
        lambda x: (x - x.detach()).max(1)[0],
        (2, 7),
    ),
}


MOVES = {
    "joins": lambda x: np.hstack(
        [np.vstack([x, 2 * x]), np.column_stack([np.append(x[0], x[1, :2])])]
    ),
    "flips": lambda x: np.flip(x, 0) + 2 * np.fliplr(x) + 3 * np.flipud(np.roll(x, 1)),
    "axes": lambda x: np.squeeze(np.swapaxes(np.moveaxis(x[None], 0, 2), 0, 1)).copy().flatten(),
    "diagonals": lambda x: np.diag(x.diagonal(1)) + np.diag(x) + x.trace(),
    "triangles": lambda x: (
        np.tril(np.matrix_transpose(x)).T + 3 * np.triu(+x.astype(np.float32), -1)
    ),
    "repeats": lambda x: np.tile(np.delete(x, 1, 0), 2) + x[1:].repeat(2, 1),
    "splits": lambda x: np.split(x, 2, 1)[1] - np.array_split(x, 3, 1)[0],
    "differences": lambda x: np.diff(np.atleast_2d(np.atleast_1d(x[0])), 2, prepend=x[1, 1]),
    "fills": lambda x: np.full_like(x, x[0, 1]) + np.ones_like(x) + np.zeros_like(x),
}

CASES = {
    **{
        name: (ours, theirs, *(normal(*shape, seed=seed) for seed, shape in enumerate(shapes)))
        for name, (ours, theirs, *shapes) in LINEAR.items()
    },
    **{name: moved(function) for name, function in MOVES.items()},
    "pieces": (*same(lambda x: x.chunk(2, 1)[1] * x.split(2, 1)[0]), A),
    "dot": (np.dot, torch.matmul, A, B.T),
    "inner": (np.inner, torch.inner, A, B),
    "outer": (np.outer, torch.outer, ROW, A[0]),
    "tensordot": (np.tensordot, torch.tensordot, CUBE, A),
    "a secret mask": (*same(masked), A, ROW),
    "masked_fill": (*same(lambda x, y: x.masked_fill(x > 0, y)), A, 0.7),
    "divide": (*same(lambda x, y: x / y), CUBE, B),
    "divide by a column": (*same(lambda x, y: x / y), ROW, B[:, :1]),
    "divide scalars": (*same(lambda x, y: x / y), 3.0, -0.7),
    "divide by integers": (*same(lambda x, y: x / y), ROW, np.array([3, -7, 1, 1000])),
    "divide by public": (lambda x: x / 3 + x / B, lambda x: x / 3 + x / t(B), ROW),
    "divide public": (*same(lambda y: 2.5 / y), B),
    "divide large by large": (*same(lambda x, y: x / y), np.full(4, 1e6), SIZES[4:8] * 7),
    "divide, large gradient": (*same(lambda x, y: x / y * 1e3), [2e5, 2e6], [300.0, 5e3]),
    "divide small by small": (*same(lambda x, y: x / y), [1e-4, -3e-3], [2e-4, 1e-3]),
    "reciprocal": (*both("reciprocal"), np.append(SIZES[1:], -0.3)),
    "sqrt": (*same(lambda x: x.sqrt() * 100), np.append(SIZES, 2e-6)),
    "rsqrt": (*both("rsqrt"), SIZES),
    "log": (*same(lambda x: x.log() * 1e3), SIZES[1:]),
    "log of the tiny": (*both("log"), [2e-6, 1e-4]),
    "log2": (np.log2, torch.log2, SIZES),
    "log10": (np.log10, torch.log10, SIZES),
    "log1p": (*both("log1p"), SIZES - 0.9),
    "exp": (*both("exp"), [-100.0, -3, 0, 0.4, 12]),
    "exp2": (np.exp2, torch.exp2, A),
    "expm1": (np.expm1, torch.expm1, A),
    "logaddexp": (np.logaddexp, torch.logaddexp, A * 5, ROW),
    "logaddexp of -inf": (lambda x: np.logaddexp(-np.inf, x), lambda x: x * 1, ROW),
    "whole powers": (*same(lambda x: x**0 + x**1 + x**2 + x**5), TIES),
    "negative and half powers": (*same(lambda x: x**-2 + x**0.5 + x**-0.5), POSITIVE),
    "several powers": (lambda x: x ** [-1, 0, 2, 3], lambda x: x ** t([-1, 0, 2, 3]), B),
    "fractional power": (*same(lambda x: x**1.5), [0, 1e-4, 0.3, 900]),
    "secret power": (*same(lambda x, y: x**y), POSITIVE, ROW),
    "secret power of 0": (*same(lambda x, y: x**y), [0.0, 0, 0], [0.0, 1, 2.5]),
    "secret whole power": (*same(lambda x, y: x**y), [-1.5, 2, -0.5], np.array([3, 0, -2])),
    "public base": (*same(lambda y: 3**y), A),
    "tanh": (*both("tanh"), WIDE),
    "add.at": (added_at, lambda x, y: x.index_add(0, t([2, 0, 2]), y), A, B),
    "sin": (np.sin, torch.sin, WIDE),
    "cos": (*same(lambda x: x.cos()), WIDE),
    "arctan": (*same(lambda x: x.atan()), WIDE),
    "arctan2": (np.arctan2, torch.atan2, np.r_[A, TIES], ROW * [1, 1e-2, -1, 1e3]),
    "sigmoid": (*both("sigmoid"), WIDE),
    "erf": (*both("erf"), WIDE),
    "three pieces": (
        lambda x: F.sigmoid(x, approximate="three_piece"),
        lambda x: (x + 0.5).clamp(0, 1),
        np.append(WIDE, [-0.5, 0.5]),
    ),
    "five pieces": (lambda x: F.sigmoid(x, approximate="five_piece"), five_pieces, WIDE),
    "logsigmoid": (*both("logsigmoid"), WIDE),
    "softplus": (*both("softplus"), WIDE),
    "softplus, other settings": (*both("softplus", 2.0, 3.0), WIDE),
    "silu": (*both("silu"), WIDE),
    "mish": (*both("mish"), WIDE),
    "elu": (*both("elu", 0.7), WIDE),
    "selu": (*both("selu"), WIDE),
    "elu in place": (*in_place("elu"), A),
    "prelu": (*both("prelu"), TIES, ROW),
    "glu": (*both("glu", 0), 4 * CUBE),
    "gelu": (*both("gelu"), WIDE),
    "gelu by tanh": (*both("gelu", approximate="tanh"), WIDE),
    "relu": (*both("relu"), TIES),
    "leaky_relu": (*both("leaky_relu", 0.2), TIES),
    "relu in place": (*in_place("relu"), A),
    "leaky_relu in place": (*in_place("leaky_relu", 0.1), A),
    "silu in place": (*in_place("silu"), A),
    "softmax": (*both("softmax", 1), CUBE * 4),
    "log_softmax": (*both("log_softmax", -1), CUBE * 20),
    "masked softmax": (
        *same(lambda x, y: x.masked_fill(y > 1, -np.inf).softmax(-1)),
        A,
        np.arange(4),
    ),
    "logsumexp": (*same(lambda x: x.logsumexp((0, 2)) + x.logsumexp(1, True).sum()), CUBE * 4),
    "ties of the extremes": (*same(lambda x: x[:, :2].max() + 2 * x[1:, :2].min()), TIES),
    "abs": (*same(abs), TIES),
    "fabs": (np.fabs, abs, TIES),
    "maximum": (np.maximum, torch.maximum, TIES, TIES[0]),
    "minimum": (np.minimum, torch.minimum, TIES[0], TIES),
    "maximum with public": (
        lambda x: np.maximum(1, x) + np.minimum(x, [0, np.inf, 1e15, 2]),
        lambda x: torch.maximum(t(1), x) + torch.minimum(x, t([0, np.inf, 1e15, 2])),
        TIES,
    ),
    "maximum with integers": (np.maximum, torch.maximum, TIES, np.arange(4)),
    "clip": (*both("clip", -1, 0.5), TIES),
    "clip on one side": (*same(lambda x: x.clip(min=0) + 2 * x.clip(max=1)), TIES),
    "clip to infinity": (*both("clip", 0, np.inf), TIES),
    "clip by secrets": (*both("clip"), TIES, [0, 1.5, -1.5, 0.5], [[1.0], [2], [-0.5]]),
    "clip of public": (
        lambda y: np.clip(A, -0.5, y),
        lambda y: t(A).clip(t(-0.5), y),
        ROW,
    ),
    "var": (*same(lambda x: x.var((0, 2), correction=0) + x.var(correction=1)), CUBE + 1e5),
    "std": (*same(lambda x: x.std(1, correction=1, keepdim=True)), TIES + 0.3),
    "std of the large": (*same(lambda x: x.std(correction=0)), A * 3e5),
    "cov": (np.cov, torch.cov, A + 1e4),
    "cov of two": (
        lambda x, y: np.cov(x, y, rowvar=False, bias=True),
        lambda x, y: torch.cov(torch.cat([x.T, y[None]]), correction=0),
        A.T,
        ROW,
    ),
    "norm": (*both("norm", dim=1), TIES),
    "norm of any size": (*both("norm", dim=1), A * [[1e-4], [1], [3e5]]),
    **{f"norm {p}": (*both("norm", p, 1), TIES) for p in (1, 3, 1.5, np.inf, -np.inf)},
    "norm 0": (lambda x: x.norm(0) + x, lambda x: x.detach().norm(0) + x, TIES),
    "vector_norm": (np.linalg.vector_norm, torch.linalg.vector_norm, CUBE),
    **{
        f"linalg.norm {p} {axis}": (
            lambda x, p=p, axis=axis: np.linalg.norm(x, p, axis),
            lambda x, p=p, axis=axis: torch.linalg.norm(x, p, axis),
            TIES,
        )
        for p, axis in [(None, None), (2, 0), (1, (1, 0)), (np.inf, None), (-1, None)]
    },
    "hypot": (np.hypot, torch.hypot, A * 1e5, ROW * 1e5),
    "normalize": (*both("normalize"), A * [[1e-2], [1], [3e5]]),
    "normalize with eps": (*both("normalize", eps=2.0), TIES),
    "normalize 1": (*both("normalize", 1, 0), A),
    "normalize 3 with eps": (*both("normalize", 3, 1, 2.0), TIES),
    "cosine_similarity": (*both("cosine_similarity"), A, ROW[None]),
    "pairwise_distance": (*both("pairwise_distance"), A, B),
    "cdist": (F.cdist, torch.cdist, CUBE, np.vstack([CUBE[0, :1], B + 1e4, CUBE[1, :1] + 1e-3])),
    "cdist 1": (lambda *x: F.cdist(*x, 1), lambda *x: torch.cdist(*x, 1), A, B),
    "secret rows": (*same(lambda x, i: x[i]), A, INDEX),
    "secret columns": (*same(lambda x, i: x[:, i]), CUBE, INDEX),
    "secret scalar index": (*same(lambda x, i: x[i]), ROW, 2),
    "a long table": (*same(lambda x, i: x[i]), normal(301, 2), np.arange(40) ** 2 % 23 * 13),
    "secret and public index": (*same(lambda x, i: x[[0, 0], i]), A, INDEX),
    "take": (np.take, torch.take, A, INDEX),
    "take_along_axis": (
        lambda x, i: np.take_along_axis(x, i, 1),
        lambda x, i: x.gather(1, i % 4),
        A[:2],
        INDEX,
    ),
    **{
        name: (
            lambda x, name=name: getattr(np, name)(x) * x,
            lambda x, name=name: getattr(torch, name.replace("rint", "round"))(x) * x,
            TIES * 1.3,
        )
        for name in ("sign", "floor", "ceil", "trunc", "rint")
    },
    "round": (*both("round", decimals=1), A),
    "remainder": (*same(lambda x, y: x % y + x % 0.75), A * 3, ROW),
    "floor_divide": (lambda x, y: x // y, lambda x, y: x.div(y, rounding_mode="floor"), A, ROW),
    "divmod": (
        lambda x, y: np.multiply(*np.divmod(x, y)),
        lambda x, y: x.div(y, rounding_mode="floor") * (x % y),
        A,
        ROW,
    ),
    "sort": (np.sort, lambda x: x.sort(stable=True)[0], np.hstack([TIES, A[:, :3]])),
    "sort all": (lambda x: np.sort(x, None), lambda x: x.ravel().sort()[0], A[:2, :3]),
    "topk": (*same(lambda x: x.topk(3, 0).values), normal(11, 2)),
    "topk, most and least": (*same(lambda x: x.topk(3, largest=False)[0]), A),
    "topk of none": (*same(lambda x: x.topk(0)[0]), A),
    "median": (
        lambda x: np.median(x, 0) + np.median(x, 1).sum(),
        lambda x: x.quantile(0.5, 0) + x.quantile(0.5, 1).sum(),
        A,
    ),
    "quantiles": (
        lambda x: np.quantile(x, [0.1, 0.5], 0) * np.percentile(x, 80, method="lower"),
        lambda x: x.quantile(t([0.1, 0.5]).double(), 0) * x.quantile(0.8, interpolation="lower"),
        A,
    ),
    "average": (
        lambda x, w: np.average(x, 1, w) * np.average(x, 1, [1, 2, 3, 4]),
        lambda x, w: x @ w / w.sum() * (x @ t([0.1, 0.2, 0.3, 0.4]).double()),
        A,
        POSITIVE[0],
    ),
    "corrcoef": (np.corrcoef, lambda x, y: torch.vstack([x, y]).corrcoef(), A, ROW),
    "cumprod": (*same(lambda x: x.cumprod(1)), np.hstack([TIES[:, :3], A])),
    "shuffle": (lambda x: (mpcnet.shuffle(x) ** 2).sum(0), lambda x: (x**2).sum(0), A),
    "weighted counts": (
        lambda w: (
            np.bincount([2, 0, 2, 1], w) * np.histogram([2, 0, 2, 1], 3, (0, 3), weights=w)[0]
        ),
        lambda w: torch.stack([w[1], w[3], w[0] + w[2]]) ** 2,
        ROW,
    ),
    "solve": (np.linalg.solve, torch.linalg.solve, np.stack([SQUARE, SQUARE.T]), ROW[:3]),
    "solve, public matrix": (
        lambda b: np.linalg.solve(SQUARE, b),
        lambda b: torch.linalg.solve(t(SQUARE), b),
        CUBE,
    ),
    "inv": (np.linalg.inv, torch.linalg.inv, SQUARE),
    "cholesky": (np.linalg.cholesky, torch.linalg.cholesky, symmetric(SQUARE)),
    "upper cholesky": (
        lambda a: np.linalg.cholesky(a, upper=True),
        lambda a: torch.linalg.cholesky(a, upper=True),
        symmetric(SQUARE),
    ),
    "lstsq, tall": (
        lambda a, b: np.multiply(*np.linalg.lstsq(a, b)[:2]),
        lambda a, b: (x := a.pinverse() @ b) * (a @ x - b).square().sum(),
        B.T,
        ROW,
    ),
    "lstsq, wide": (lambda *x: np.linalg.lstsq(*x)[0], lambda a, b: a.pinverse() @ b, B, A),
    "lstsq, square": (lambda *x: np.linalg.lstsq(*x)[0], torch.linalg.solve, SQUARE, A),
    "solve_triangular": (
        linalg.solve_triangular,
        lambda a, b: torch.linalg.solve_triangular(a, b, upper=True),
        SQUARE,
        A,
    ),
    "solve_triangular, transposed": (
        lambda a, b: linalg.solve_triangular(a, b, "T", lower=True, unit_diagonal=True),
        lambda a, b: (a.tril(-1).T + torch.eye(3)).inverse() @ b,
        SQUARE,
        ROW[:3],
    ),
    "cho_solve": (
        lambda c, b: linalg.cho_solve((c, True), b),
        lambda c, b: torch.cholesky_solve(b, c.tril()),
        SQUARE,
        A,
    ),
    "upper cho_solve": (
        lambda c, b: linalg.cho_solve((c, False), b),
        lambda c, b: torch.cholesky_solve(b, c.triu(), upper=True),
        SQUARE,
        A,
    ),
    "cg": (
        lambda a, b: linalg.cg(a, b, maxiter=4, M="jacobi")[0],
        torch.linalg.solve,
        symmetric(SQUARE),
        ROW[:3],
    ),
}

# Their results are not floats, but for the sums of groups.
NOT_DIFFERENTIABLE = {
    *("less", "less_equal", "greater", "greater_equal", "equal", "not_equal", "all", "any"),
    *("logical_and", "logical_or", "logical_xor", "logical_not", "count_nonzero", "one_hot"),
    *("bitwise_and", "bitwise_or", "bitwise_xor", "invert", "argmax", "argmin", "argsort"),
    *("shape", "ndim", "size", "backward", "searchsorted", "digitize", "group_by"),
}


def check_case(setup, case):
    check(setup, *CASES[case], tolerance=2e-3 if "gelu" in case else 1e-3)


# These are long runs of steps that the other cases run with a dealer too.
SOLVERS = ("solve", "inv", "cho", "upper cho", "lstsq", "cg")
LONG = [case for case in CASES if case.startswith(SOLVERS) and case != "solve"]


@pytest.mark.parametrize(
    ("case", "setup"),
    [
        *((case, "replicated") for case in CASES),
        *((case, "additive2") for case in CASES if case not in LONG),
        *slow(*((case, "additive2") for case in LONG)),
    ],
)
def test_values_and_gradients_are_pytorchs(setup, case):
    check_case(setup, case)


def test_every_operation_is_checked_on_the_emulator_or_is_not_differentiable(monkeypatch, subtests):
    modules = [linalg, F, activation_gradients, *filter(inspect.ismodule, vars(ops).values())]
    functions = [*dispatch._handlers.values(), *(x for m in modules for x in vars(m).values())]
    wrapper = ops.arithmetic.add.__code__
    operations = {
        inspect.getclosurevars(function).nonlocals["name"]
        for function in functions
        if getattr(function, "__code__", None) is wrapper
    }
    checked, record = set(), graph.record
    monkeypatch.setattr(
        graph, "record", lambda name, *args: checked.add(name) or record(name, *args)
    )
    for case in CASES:
        with subtests.test(case):
            check_case("emulated", case)
    assert {"add", "cg", "gelu", "look_up"} | NOT_DIFFERENTIABLE <= operations
    assert operations - checked - NOT_DIFFERENTIABLE == set()
