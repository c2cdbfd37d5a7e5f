"""Linear algebra against NumPy and SciPy, and the tables in docs/reference/linear-algebra.md."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse.linalg
from support.marks import slow
from support.runs import cost, encoded, error, evaluate, every_protocol, run_program, setups
from support.runs import secure_protocols as secure

import mpcnet
from mpcnet import RangeError, ShapeError, UnsupportedError
from mpcnet.linalg import cg, cho_solve, solve_triangular
from mpcnet.online.fixed import Fixed
from mpcnet.online.guard.guard import OPENED

PAGE = Path(__file__).parents[3] / "docs/reference/linear-algebra.md"
ERROR = 1e-5  # what the page states for the direct methods

solve, inv, cholesky = np.linalg.solve, np.linalg.inv, np.linalg.cholesky


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def matrix(rng, rows, columns=None, condition=10, size=1):
    """Its singular values are evenly spread on a log scale. Positive definite without `columns`."""
    rank = min(rows, columns or rows)
    u = np.linalg.qr(rng.normal(size=(rows, rank)))[0]
    v = np.linalg.qr(rng.normal(size=(columns, rank)))[0] if columns else u
    a = (u * np.geomspace(1, 1 / condition, rank)) @ v.T
    return encoded((a if columns else (a + a.T) / 2) * size / np.abs(a).max())


def sides(rng, a):
    """Right-hand sides: for a solution near 1, for one with a huge entry too, and at random."""
    size = np.abs(a).max()
    x = rng.normal(size=(a.shape[1], 2)) / max(1, size / 1e5)
    x[0, 1] = 1e6 / max(size, 1)
    return encoded(np.c_[a @ x, rng.uniform(-size, size, len(a))])


def fit(a, b):
    return np.linalg.lstsq(a, b)[0]


def exact_fit(a, b):
    """NumPy's, corrected once in extended precision: float64 alone is not the better of the two."""
    x = fit(a, b)
    return x + fit(a, (b - a.astype(np.longdouble) @ x).astype(float))


def by_factor(a, b):
    return cho_solve((cholesky(a), True), b)


def check(setup, function, *arrays, expected=None, within=ERROR, **options):
    expected = function(*arrays) if expected is None else expected
    assert error(evaluate(setup, function, *arrays, **options), expected) <= within


# Accuracy


RANGE = [(1e-3, 100), (1, 1e5), (1e3, 1e5), (1e6, 1e5)]


@pytest.mark.parametrize(
    ("setup", "size", "condition"),
    [
        *((setup, *case) for setup in ("emulated", "replicated") for case in RANGE),
        ("additive2", *RANGE[-1]),
        *slow(*(("additive2", *case) for case in RANGE[:-1])),
    ],
)
def test_the_whole_range(setup, size, condition, rng):
    a, tall = matrix(rng, 6, 6, condition, size), matrix(rng, 40, 4, condition, size)
    b, c = sides(rng, a), sides(rng, tall)
    check(setup, solve, a, b, expected=exact_fit(a, b))
    check(setup, fit, tall, c, expected=exact_fit(tall, c))
    check(setup, inv, a)
    check(setup, cholesky, matrix(rng, 6, None, condition, size))


@pytest.mark.slow
@secure
@pytest.mark.parametrize("n", [2, 16, 100])
@pytest.mark.parametrize("size", [1e-3, 1, 1e3, 1e6])
@pytest.mark.parametrize("condition", [1, 1e2, 1e4, 1e5])
def test_the_sweep_behind_the_page(setup, n, size, condition, rng):
    condition = min(condition, size * 1e5)  # or the smallest singular value is below the last place
    for shape in [(n, n), (4 * n, n), (n, 2 * n)]:
        a = matrix(rng, *shape, condition, size)
        b = sides(rng, a)
        check(setup, fit, a, b, expected=exact_fit(a, b))
    check(setup, inv, matrix(rng, n, n, condition, size))
    check(setup, cholesky, matrix(rng, n, None, condition, size))


@every_protocol
def test_matrices_that_need_pivoting(setup, rng):
    growth = np.eye(5) - np.tril(np.ones((5, 5)), -1)
    growth[:, -1] = 1
    hollow, turn = np.ones((5, 5)) - np.eye(5), np.roll(np.eye(5), 1, 0)
    stack = np.stack([turn, -np.eye(5)[::-1], hollow, growth, 1e6 * turn])
    check(setup, solve, stack, encoded(rng.normal(size=5)))


@secure
def test_columns_of_very_different_sizes(setup, rng):
    sizes = np.array([1e-3, 1, 1e3, 1e6])
    check(setup, solve, encoded(np.diag(sizes)), encoded(sizes))
    a = encoded(rng.uniform(-1, 1, (30, 4)) * sizes)
    b = encoded(a @ [500, -2, 1, 0.5] + rng.normal(size=30))
    check(setup, fit, a, b, expected=exact_fit(a / sizes, b) / sizes)
    definite = encoded(matrix(rng, 4) * np.sqrt(np.outer(sizes, sizes)))
    check(setup, cholesky, definite)


def test_sums_beyond_the_range_of_inputs(rng):
    a, b = matrix(rng, 4, size=1e6), encoded(rng.uniform(-1e6, 1e6, 4))
    check("replicated", lambda a, b: solve(a * 10**5, b * 10**5), a, b)
    check("replicated", lambda a: cholesky(a * 10**5), a)


@every_protocol
def test_lstsq_returns_numpys_four(setup, rng):
    def program(party):
        x, sums, rank, values = np.linalg.lstsq(party.input("a", owner=0), b, rcond=None)
        return x.reveal(), sums.reveal(), rank, values

    for shape, columns in [((50, 3), ()), ((50, 3), (2,)), ((3, 3), ()), ((3, 8), (2,))]:
        a, b = matrix(rng, *shape, 1e3), rng.normal(size=(shape[0], *columns))
        x, sums, rank, values = run_program(setup, program, [{"a": a}]).results[0]
        expected = np.linalg.lstsq(a, b)
        assert max(error(x, expected[0]), error(sums, expected[1])) <= ERROR
        assert (rank, values) == (expected[2], None)


def test_sums_of_squared_residuals_of_any_size(rng):
    a = matrix(rng, 60, 2, size=1e5)
    b = encoded(a.sum(1, keepdims=True) + rng.normal(size=(60, 4)) * [0, 0.1, 1e4, 4e5])
    sums = evaluate("replicated", lambda a, b: np.linalg.lstsq(a, b)[1], a, b[:, :3])
    assert error(sums, np.linalg.lstsq(a, b)[1][:3]) <= ERROR
    assert error(evaluate("replicated", fit, a, b), fit(a, b)) <= ERROR
    with pytest.raises(mpcnet.RangeError):
        evaluate("replicated", lambda a, b: np.linalg.lstsq(a, b)[1], a, b)


def test_one_small_singular_value_among_many_rows(rng):
    a = np.linalg.qr(rng.normal(size=(60, 30)))[0].T * np.r_[np.ones(29), 1e-5][:, None]
    check("replicated", fit, encoded(1e3 * a), encoded(rng.normal(size=30)))


@pytest.mark.parametrize("lower", [False, True])
@pytest.mark.parametrize("trans", [0, "T"])
@pytest.mark.parametrize("unit", [False, True])
def test_solve_triangular_reads_one_triangle(lower, trans, unit, rng):
    a, b = encoded(rng.normal(size=(4, 4)) + 3 * np.eye(4)), encoded(rng.normal(size=(4, 2)))
    options = {"trans": trans, "lower": lower, "unit_diagonal": unit}
    expected = scipy.linalg.solve_triangular(a, b, **options)
    check("replicated", partial(solve_triangular, **options), a, b, expected=expected)
    check("emulated", partial(solve_triangular, a, **options), b, expected=expected)


@every_protocol
@pytest.mark.parametrize(("lower", "size"), [(True, 1e-2), (False, 1e6)])
def test_cho_solve(setup, lower, size, rng):
    a = matrix(rng, 5, None, 1e3, size)
    factor, b = encoded(scipy.linalg.cho_factor(a, lower)[0]), sides(rng, a)
    expected = scipy.linalg.cho_solve((factor, lower), b)
    check(setup, lambda c, b: cho_solve((c, lower), b), factor, b, expected=expected)


@pytest.mark.parametrize("upper", [False, True])
def test_cholesky_reads_one_triangle(upper, rng):
    junk = np.triu(np.full((4, 4), 1e6), 1)
    a = np.stack([matrix(rng, 4), matrix(rng, 4, size=1e4)]) + (junk.T if upper else junk)
    factor = evaluate("replicated", partial(cholesky, upper=upper), a)
    assert error(factor, cholesky(a, upper=upper)) <= ERROR
    assert not (np.tril(factor, -1) if upper else np.triu(factor, 1)).any()


# Operands


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((1, 1), (1,)),
        ((2, 3, 3), (3,)),
        ((3, 3), (2, 3, 2)),
        ((2, 1, 3, 3), (4, 3, 1)),
        ((0, 0), (0,)),
        ((3, 3), (3, 0)),
        ((0, 3, 3), (3,)),
    ],
)
def test_shapes(left, right, rng):
    root = rng.normal(size=left)
    a, b = encoded(root @ root.mT + np.eye(left[-1])), encoded(rng.normal(size=right))
    check("replicated", solve, a, b)
    check("emulated", inv, a)
    check("emulated", by_factor, a, b, expected=solve(a, b))
    check("emulated", lambda a, b: cg(a, b, M="jacobi", maxiter=5)[0], a, b, expected=solve(a, b))


@secure
def test_public_operands_keep_their_precision(setup, rng):
    a, b = matrix(rng, 3, 3), encoded(rng.normal(size=3))
    check(setup, partial(solve, a * 1e-7), encoded(b * 1e-3))
    check(setup, lambda a: solve(a, (b / 3e3).tolist()), encoded(a * 1e-3))


def test_integers_and_booleans():
    a = np.array([[4, 2], [2, 10]])
    check("replicated", solve, a, np.array([True, False]))
    check("replicated", inv, np.eye(3, dtype=bool)[::-1])
    check("replicated", cholesky, a * 10**12)


@pytest.mark.parametrize(
    ("function", "kind", "words"),
    [
        (lambda a, v: solve(a[:2], v), ShapeError, r"solve needs a square matrix.*\(2, 3\)"),
        (lambda a, v: solve(a, v[:2]), ShapeError, r"must be \(3,\) or"),
        (lambda a, v: solve(a, v[0]), ShapeError, "right-hand side of shape"),
        (lambda a, v: solve(np.ones((2, 3, 3)), np.stack([a] * 3)), ShapeError, "leading axes"),
        (lambda a, v: inv(v), ShapeError, "inv needs a square"),
        (lambda a, v: cholesky(a[:2]), ShapeError, "cholesky needs a square"),
        (lambda a, v: np.linalg.lstsq(v, v), ShapeError, "lstsq needs a matrix"),
        (lambda a, v: np.linalg.lstsq(a, v, 0.1), UnsupportedError, "rcond"),
        (lambda a, v: solve(a, [1, np.nan, 1]), RangeError, "NaN"),
        (lambda a, v: solve_triangular(a, v, "X"), ShapeError, "trans"),
        (lambda a, v: cho_solve(a, v), ShapeError, "takes a pair"),
        (lambda a, v: cg(a, v, v[:2]), ShapeError, "x0"),
        (lambda a, v: cg(a, v, maxiter=0), ShapeError, "maxiter"),
        (lambda a, v: cg(a, v, rtol=-1), ShapeError, "rtol"),
        (lambda a, v: cg(a, v, M=np.ones((3, 3))), ShapeError, "only a diagonal"),
        (lambda a, v: cg(a, v, M="ilu"), ShapeError, "jacobi"),
    ],
)
def test_wrong_arguments(function, kind, words):
    with pytest.raises(kind, match=words):
        evaluate("emulated", function, np.eye(3), np.ones(3))


@pytest.mark.parametrize(
    ("setup", "options"),
    [
        ("emulated", {"precision": 13}),
        ("additive2", {"precision": 12}),
        ("replicated", {"precision": 24}),
        ("replicated", {"rounding": "nearest"}),
        ("replicated", {"guard": True}),
    ],
)
def test_options(setup, options, rng):
    precision = options.get("precision", 20)
    a = encoded(matrix(rng, 2, None, 1e3, 4e3), precision)
    b = encoded(rng.normal(size=2) * 1e3, precision)

    def methods(a, b):
        tall = np.concatenate([a, a]), np.concatenate([b, b])
        return solve(a, b), fit(*tall), cg(a, b, M="jacobi", maxiter=3)[0], cholesky(a)

    *solutions, factor = evaluate(setup, methods, a, b, **options)
    assert error(np.array(solutions), np.tile(solve(a, b), (3, 1))) <= 2.0 ** (4 - precision)
    assert error(factor, cholesky(a)) <= 2.0 ** (4 - precision)


# Refusals

REFUSED = {
    "singular": (inv, [[1, 2], [2, 4]], "singular"),
    "zero": (inv, np.zeros((2, 2)), "singular"),
    "ill-conditioned": (inv, [[1e6, 1e6], [1e6, 1e6 + 1e-2]], "condition number"),
    "one of a stack": (inv, [np.eye(2), np.ones((2, 2))], "singular"),
    "dependent columns": (lambda a: fit(a, [1, 2, 4]), [[1, 2], [2, 4], [3, 6]], "dependent"),
    "zero pivot": (lambda a: solve_triangular(a, [1, 1]), [[1, 1], [0, 0]], "singular"),
    "too large": (lambda a: solve(a, [1e6]), [[1e-3]], "solution is beyond"),
    "far too large": (lambda a: solve(a, [2.0**44]), [[1]], "solution is beyond"),
    "too large half way": (lambda a: cho_solve((a, True), [2.0**44]), [[1]], "solution is beyond"),
    "indefinite": (cholesky, [[1, 2], [2, 1]], "not positive definite"),
    "indefinite at the end": (cholesky, 1.6 * np.eye(3) - 0.6, "not positive definite"),
    "would wrap": (cholesky, [[1, 1024], [1024, 1]], "not positive definite"),
    "semidefinite": (cholesky, np.ones((2, 2)), "not positive definite"),
    "negative": (cholesky, [[-4]], "not positive definite"),
    "a refused factor": (lambda a: by_factor(a, [1, 1]), [[1, 2], [2, 1]], "not positive"),
    "cg, indefinite": (lambda a: cg(a, [0, 1], maxiter=1)[0], [[1, 0], [0, -1]], "not positive"),
    "cg, bad diagonal": (lambda a: cg(a, [1], M="jacobi", maxiter=1)[0], [[0]], "not positive"),
    "cg, unsolved": (lambda a: cg(a, [1])[0], [[0]], "did not solve"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_no_quiet_garbage(case):
    function, a, words = REFUSED[case]
    a = np.asarray(a, float)
    with pytest.raises(RangeError, match=f"at test_linalg.py:.*{words}|at runs.py:.*{words}"):
        evaluate("emulated", function, a)
    with pytest.raises(RangeError, match=f"the guard found.*{words}"):
        evaluate("replicated", function, a)


@pytest.mark.parametrize("case", ["singular", "too large", "would wrap", "cg, indefinite"])
def test_refusals_with_a_dealer_and_without_the_guard(case):
    function, a, words = REFUSED[case]
    for setup, guard in (("additive2", True), ("replicated", False)):
        with pytest.raises(RangeError, match=f"the guard found.*{words}"):
            evaluate(setup, function, np.asarray(a, float), guard=guard)


SINGULAR = np.array([[1.0, 2], [2, 4]])


@pytest.mark.parametrize("setup", ["replicated", "additive2", "fantastic4"])
def test_no_later_operation_hides_a_refusal(setup):
    def program(party):
        a = party.input("a", owner=0)
        x = inv(a)
        for later in (x @ a[0], x > 0, np.clip(x, -1, 1), x.argmax(), inv(a + np.eye(2))):
            with pytest.raises(RangeError, match=r"the guard found.*singular"):
                later.reveal()
        tried.append(party.id)

    tried = []
    with pytest.raises(RangeError, match="singular"):  # nor does the end of the program
        run_program(setup, program, [{"a": SINGULAR}])
    assert tried


def test_a_refused_result_is_withheld_and_only_the_verdict_is_opened(monkeypatch):
    opened, disclose = [], Fixed.disclose

    def watched(x, to, what):
        opened.append(what)
        return disclose(x, to, what)

    def program(party):
        inv(party.input("a", owner=0)).reveal(to=1, name="x")

    monkeypatch.setattr(Fixed, "disclose", watched)
    with pytest.raises(RangeError, match="singular"):
        run_program("replicated", program, [{"a": SINGULAR}])
    assert opened == [OPENED] * 3


@secure
def test_only_the_first_reveal_pays_for_a_solver(setup):
    def program(party):
        a = party.input("a", owner=0)
        x, spent = inv(a), []
        for index, to in enumerate([0, 0, None, None]):
            with party.phase(str(index)):
                assert (value := x.reveal(to=to)) is None or error(value, np.eye(2) / 4) <= ERROR
            spent.append(party.phases[str(index)]["rounds"])
        return spent

    first, *later = run_program(setup, program, [{"a": 4 * np.eye(2)}]).results[0]
    assert first > 1
    assert later == [1, 1, 1]


# Conjugate gradients


def run_cg(setup, a, b, **options):
    def program(party):
        x, info = mpcnet.linalg.cg(party.input("a", owner=0), party.input("b", owner=1), **options)
        opened = [entry for entry in party.revealed if entry["what"] != OPENED]
        return x.reveal(), info, opened

    return run_program(setup, program, [{"a": a}, {"b": b}]).results[0]


@every_protocol
def test_cg_takes_scipys_steps(setup, rng):
    a, b, start = matrix(rng, 8, size=1e3), encoded(rng.normal(size=8) * 1e4), rng.normal(size=8)
    x, info, opened = run_cg(setup, a, b, x0=start, maxiter=3)
    expected, steps = scipy.sparse.linalg.cg(a, b, start, maxiter=3)
    assert error(x, expected) <= 1e-4
    assert (info, opened) == (steps, [])


@pytest.mark.parametrize("size", [1e-3, 1, 1e6])
def test_cg_solves_by_default(size, rng):
    a = matrix(rng, 6, None, min(1e4, 1e5 * size), size)
    b = sides(rng, a)
    x, info, opened = run_cg("emulated", a, b)
    assert error(x, solve(a, b)) <= 1e-3
    assert (info, opened) == (0, [])


@setups(["replicated", "additive2"], slow=["additive2"])
def test_cg_past_convergence(setup, rng):
    a = np.stack([np.eye(3), np.diag([1, 1e-4, 1]), matrix(rng, 3, None, 1e3)])
    a, b = encoded(a), encoded(np.c_[rng.normal(size=3), np.zeros(3), [1, 0, 0]])
    assert error(run_cg(setup, a, b, maxiter=15)[0], solve(a, b)) <= ERROR


@pytest.mark.parametrize(
    ("setup", "test"),
    [
        ("emulated", {"rtol": 1e-2}),
        ("emulated", {"atol": 0.5}),
        ("replicated", {"rtol": 1e-2}),
        ("additive2", {"atol": 0.5}),
    ],
)
def test_cg_reveals_one_bit_a_step(setup, test, rng):
    a, b = matrix(rng, 20, None, 4, 50), encoded(rng.normal(size=20) * 10)
    steps = []
    expected, _ = scipy.sparse.linalg.cg(a, b, callback=steps.append, **{"rtol": 0, **test})
    x, info, (opened,) = run_cg(setup, a, b, **test)
    assert error(x, expected) <= ERROR
    assert info == 0
    assert (opened["what"], opened["shape"]) == ("whether cg has converged", [])
    assert opened["times"] == len(steps) + 1


def test_cg_says_when_the_test_was_not_met(rng):
    assert run_cg("emulated", matrix(rng, 8), np.ones(8), rtol=1e-8, maxiter=2)[1] == 2


@pytest.mark.parametrize(
    ("setup", "form"), [("replicated", None), ("emulated", np.asarray), ("emulated", np.diag)]
)
def test_cg_with_a_preconditioner(setup, form, rng):
    sizes = np.sqrt([1e-3, 1, 1e3, 1e6])
    a = encoded(matrix(rng, 4) * np.outer(sizes, sizes))
    b = encoded(a @ rng.normal(size=4))
    M = "jacobi" if form is None else form(1 / a.diagonal())
    assert error(run_cg(setup, a, b, M=M, maxiter=8)[0], solve(a, b)) <= 1e-3


# Costs

COSTS = {
    "`solve`": solve,
    "`inv`": lambda a, b: inv(a),
    "`lstsq`, 10n rows": lambda a, b: fit(np.concatenate([a] * 10), np.concatenate([b] * 10)),
    "`solve_triangular`": solve_triangular,
    "`cholesky`": lambda a, b: cholesky(a),
    "`cho_solve`": lambda a, b: cho_solve((a, True), b),
    "`cg`, 1 step": partial(cg, maxiter=1),
    "`cg`, 3 steps": partial(cg, maxiter=3),
}


@pytest.mark.parametrize("name", COSTS)
def test_the_costs_on_the_page(name):
    costs = [cost("replicated", COSTS[name], np.eye(n), np.ones(n)) for n in (4, 32)]
    cells = [f"{rounds:,} | {size / 1e6:.2g}" for rounds, size in costs]
    assert f"| {name} | {' | '.join(cells)} |" in PAGE.read_text(encoding="utf-8")
