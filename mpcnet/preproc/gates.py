"""Boolean circuits whose gates have many inputs, and yet take one round for each layer.

A layer opens its inputs under fresh masks. An input is then a public bit XOR a mask, so any
polynomial of the inputs is linear in the *monomials* of the masks, of which a dealer has made
shares. This is the multi-input AND of ABY2.0 (Patra, Schneider, Suresh and Yalame, 2021).

A comparison adds a public number to a mask. Its first layer needs no round, since the dealer shares
the monomials of each digit of the mask. The later layers combine the digits' carries.

Stored items depend on the circuits that are built here, so a change needs a new kind of item.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from mpcnet.kernels import gates
from mpcnet.kernels.jit import Words

MAX_DIGIT = 8  # bits
MAX_INPUTS = 9  # of a conjunction
MAX_DEPTH = 3  # layers of a comparison that take a round

_WIDEST = 8  # digits, or groups of them, whose carries one gate combines
_COST = 64  # of a bit that is sent, where computing one monomial of a digit costs 2

Term = tuple[int, int]  # the public and the shared inputs of a product, as sets of bits
Carry = tuple[int, int | None]  # the outputs that say if a carry is generated, and is propagated


class Layer(NamedTuple):
    """One layer, in the tables that `kernels.gates` takes.

    It opens the rows `opened` of the layer before it. The first layer of a comparison opens none.
    """

    inputs: int
    opened: Any
    products: Words
    terms: Words
    outputs: int

    def dealt(self, masks: Words) -> Words:
        """The monomials of two or more masks."""
        return gates.monomials(masks, self.products, len(self.products))

    def evaluate(
        self, public: Words, masks: Words, dealt: Words, earlier: Words, first: bool
    ) -> Words:
        """Shares of the outputs, from shares of the monomials and of the earlier outputs."""
        out = np.empty((self.outputs, public.shape[1]), np.uint64)
        gates.evaluate(public, masks, dealt, earlier, self.products, self.terms, first, out)
        return out


def _subsets(inputs: int) -> Iterator[int]:
    subset = inputs
    while subset:
        yield subset
        subset = subset - 1 & inputs
    yield 0


def _product(inputs: int, both: int = 0) -> list[Term]:
    """The terms of a product of masked inputs. The inputs `both` are in either part of each."""
    return [(inputs ^ subset | both, subset | both) for subset in _subsets(inputs)]


def _layer(
    inputs: int,
    opened: Sequence[int],
    polynomials: Sequence[Sequence[Term]],
    passed: Sequence[tuple[int, int]] = (),
) -> Layer:
    """The layer with these outputs. Each pair of `passed` adds an earlier output to one of them."""
    numbers = {0: 0} | {1 << index: 1 + index for index in range(inputs)}
    products = []

    def number(subset: int) -> int:
        if subset not in numbers:
            products.append((number(subset & -subset), number(subset & subset - 1)))
            numbers[subset] = len(numbers)
        return numbers[subset]

    terms = [
        (output, number(public), number(shared))
        for output, polynomial in enumerate(polynomials)
        for public, shared in polynomial
    ]
    terms += [(output, 0, len(numbers) + row) for output, row in passed]
    return Layer(
        inputs,
        np.array(opened, np.intp),
        np.array(products, np.uint64).reshape(-1, 2),
        np.array(terms, np.uint64),
        len(polynomials),
    )


@cache
def conjunction(inputs: int) -> Layer:
    """The AND of all inputs."""
    return _layer(inputs, range(inputs), [_product((1 << inputs) - 1)])


def _gate_bits(children: int, propagates: bool) -> int:
    """The bits that a gate opens, both ways, and that are dealt for it."""
    if children == 1:
        return 0
    chain = 1 << children - 1  # the subsets of the propagates that all outputs have in common
    return 2 * children + 3 * chain - 5 + propagates * (chain + 1)


@cache
def _tree(planes: int, depth: int, propagates: bool, sharers: int) -> tuple[int, Any]:
    """The cheapest tree for the carry out of so many planes, and its cost for each threshold.

    A tree is a digit's number of bits, or a tuple of trees, lowest first. The dealt monomials of a
    digit serve `sharers` thresholds.
    """
    if not depth:
        return ((1 << planes) - 1) * (_COST // sharers + 2), planes
    room = MAX_DIGIT * _WIDEST ** (depth - 1)
    options = []
    for count in range(1, min(_WIDEST, planes) + 1):
        # The lowest child may be larger than the others, as it needs no propagate of its own.
        for lowest in range(planes // count, planes // count + (5 if count > 1 else 1)):
            rest = planes - lowest
            sizes = [lowest, *((rest + at) // (count - 1) for at in range(count - 1))]
            if 0 < min(sizes) <= max(sizes) <= room:
                first = _tree(lowest, depth - 1, propagates, sharers)
                others = (_tree(size, depth - 1, True, sharers) for size in sizes[1:])
                costs, children = zip(first, *others, strict=True)
                options.append((sum(costs) + _COST * _gate_bits(count, propagates), children))
    return min(options, key=lambda option: option[0])


def depths(planes: int) -> range:
    """The numbers of rounds that a `comparison` of so many planes can have."""
    return range(planes - 1 > MAX_DIGIT, MAX_DEPTH + 1)


def _sharers(thresholds: int) -> int:
    return 1 << min(max(thresholds, 1), 32).bit_length() - 1


def comparison_bits(planes: int, depth: int, thresholds: int) -> int:
    """About the bits that a `comparison` sends for each value, with its work counted as bits."""
    return _tree(planes - 1, depth, False, _sharers(thresholds))[0] * thresholds // _COST


def comparison(planes: int, depth: int, thresholds: int) -> tuple[Layer, ...]:
    """The layers that give the top plane of a sum, of which `depth` take a round."""
    return _comparison(planes, _tree(planes - 1, depth, False, _sharers(thresholds))[1])


@cache
def _comparison(planes: int, tree: Any) -> tuple[Layer, ...]:
    levels = [[tree]]
    while isinstance(levels[0][0], tuple):
        levels.insert(0, [child for node in levels[0] for child in node])
    layer, carries = _digits(levels[0], planes)
    layers = [layer]
    for nodes in levels[1:]:
        layer, carries = _gates([len(node) for node in nodes], carries)
        layers.append(layer)
    return tuple(layers)


def _digits(sizes: Sequence[int], planes: int) -> tuple[Layer, list[Carry]]:
    """Each digit's carry. Nothing is carried into the lowest, so it has no propagate.

    The top plane is added to the highest generate, which every later layer only adds to.
    """
    polynomials: list[list[Term]] = []
    carries: list[Carry] = []
    start = 0
    for size in sizes:
        end = 1 << start + size
        bits = [1 << at for at in range(start, start + size)]
        generate = [term for bit in bits for term in _product(end - 2 * bit, bit)]
        if start + size == planes - 1:
            generate += _product(end)
        carries.append((len(polynomials), len(polynomials) + 1 if start else None))
        polynomials += [generate, _product(end - bits[0])] if start else [generate]
        start += size
    return _layer(planes, (), polynomials), carries


def _gates(counts: Sequence[int], children: list[Carry]) -> tuple[Layer, list[Carry]]:
    """The carries of groups of so many children each."""
    opened: list[int] = []
    polynomials: list[list[Term]] = []
    passed, carries = [], []

    def wire(row: int | None) -> int:
        assert row is not None
        opened.append(row)
        return 1 << len(opened) - 1

    for count in counts:
        (*lower, (top, propagate)), children = children[:count], children[count:]
        output, generate, chain = len(polynomials), [], 0
        for below, next_propagate in reversed(lower):
            chain |= wire(propagate)
            generate += _product(chain | wire(below))
            propagate = next_propagate
        polynomials.append(generate)
        passed.append((output, top))
        carries.append((output, None if propagate is None else output + 1))
        if propagate is not None:
            polynomials.append(_product(chain | wire(propagate)) if lower else [])
            passed += [] if lower else [(output + 1, propagate)]
    return _layer(len(opened), opened, polynomials, passed), carries
