"""The operations behind `activations` that only networks use, each with its gradient rule.

No backward pass here compares: it has the forward pass's bits, or a slope that was found beside
the value, in the same rounds.
"""

from functools import partial

from mpcnet.online import Tensor
from mpcnet.online.dispatch import gradient, operation
from mpcnet.online.fixed import Fixed
from mpcnet.online.functions import polynomials
from mpcnet.online.functions.exact import combination
from mpcnet.online.functions.polynomials import INNER, piecewise, polynomial
from mpcnet.online.functions.series import coefficients, saturating
from mpcnet.online.gradients.tools import Recorded, Run, beside, scaled
from mpcnet.online.ops.operands import real


def _leak(x: Fixed, below: Fixed, slope: float) -> Tensor:
    """x, with its selection `below` times the slope."""
    leaked = below.times(float(slope))
    return Tensor(
        combination([(x, 1), (below, -1), (leaked, 1)], x.scale, max(x.bound, leaked.bound))
    )


@operation("leaky_relu")
def leaky_relu(input: Tensor, slope: float) -> Tensor:
    x = real(input)
    return _leak(x, x.select(x.negative()), slope)


@gradient(leaky_relu)
def _leaky_relu(run: Run, x: Tensor, slope: float) -> Recorded:
    leaking = x.engine.protocol.invert((-x.fixed).negative())

    def leak(z: Tensor) -> Tensor:
        return _leak(z.fixed, z.fixed.select(leaking), slope)

    return leak(x), [(x, leak)]


def _five_pieces(x: Fixed) -> tuple[Tensor, Fixed]:
    """A sigmoid of straight lines, with knots at ±2.5 and ±5, and its slope."""
    scale = x.scale
    slope, intercept = x.by_interval(
        [-5, -2.5, 2.5, 5],
        ([0, 0.02776, 0.17, 0.02776, 0], INNER),
        ([1e-4, 0.145, 0.5, 0.855, 1 - 1e-4], scale),
    )
    return Tensor((slope.product(x, scale, bound=1 << scale) + intercept).assume(1 << scale)), slope


@operation("five_piece_sigmoid")
def five_piece(input: Tensor) -> Tensor:
    return _five_pieces(real(input))[0]


@gradient(five_piece)
def _five_piece(run: Run, x: Tensor) -> Recorded:
    result, slope = _five_pieces(x.fixed)
    return result, [(x, lambda g: scaled(g, Tensor(slope.rescale(x.engine.precision))))]


@operation("softplus")
def softplus(input: Tensor) -> Tensor:
    return Tensor(piecewise(real(input), "softplus"))


@gradient(softplus)
def _softplus(run: Run, x: Tensor) -> Recorded:
    return beside(run, x, lambda: piecewise(x.fixed, "sigmoid"))


@operation("logsigmoid")
def logsigmoid(input: Tensor) -> Tensor:
    return Tensor(-piecewise(-real(input), "softplus"))


@gradient(logsigmoid)
def _logsigmoid(run: Run, x: Tensor) -> Recorded:
    return beside(run, x, lambda: piecewise(-x.fixed, "sigmoid"))


@operation("silu")
def silu(input: Tensor) -> Tensor:
    return Tensor(piecewise(real(input), "silu"))


@gradient(silu)
def _silu(run: Run, x: Tensor) -> Recorded:
    return beside(run, x, lambda: piecewise(x.fixed, "silu_half_slope").times(2))


@operation("mish")
def mish(input: Tensor) -> Tensor:
    return Tensor(piecewise(real(input), "mish"))


@gradient(mish)
def _mish(run: Run, x: Tensor) -> Recorded:
    return beside(run, x, lambda: piecewise(x.fixed, "mish_half_slope").times(2))


@operation("gelu")
def gelu(input: Tensor, form: str) -> Tensor:
    return Tensor(polynomials.gelu(real(input), form))


@gradient(gelu)
def _gelu(run: Run, input: Tensor, form: str) -> Recorded:
    """Within ±4 the slope is ½ plus an odd function, and beyond that 0 or 1."""
    x, engine, scale = input.fixed, input.engine, input.engine.precision
    value, found = engine.together(*(partial(saturating, x, z) for z in (form, f"{form}_slope")))
    if value and found:
        return Tensor(value), [(input, lambda g: scaled(g, Tensor(found)))]
    below, t, finish = polynomials.gelu_ranges(x)
    dip, odd, (level,) = engine.together(
        *(partial(polynomial, t, coefficients()[name], scale) for name in (form, f"{form}_slope")),
        lambda: Fixed.look_up(engine, below[:1].above(below[:1] ^ below[2:]), ([-1, -0.5], scale)),
    )

    def pull(g: Tensor) -> Recorded:
        slope = level.plus(1) + odd.negate_where(below[1:2] ^ below[2:])
        return scaled(g, Tensor(slope.assume(2 << scale)))

    return Tensor(finish(dip)), [(input, pull)]
