"""The proof on shares, against owners that lie at each of its steps."""

from dataclasses import replace

import numpy as np
import pytest
from support.runs import SETUPS, every_protocol, run_program, secure_protocols

from mpcnet.commitments import pedersen, proof, results
from mpcnet.commitments.proof import Prover
from mpcnet.commitments.records import Array, Plain
from mpcnet.crypto import vectors
from mpcnet.errors import IntegrityError
from mpcnet.kernels.subsets import add_subsets
from mpcnet.online.fixed import CAPACITY, Fixed

RANDOM = np.random.default_rng(0)
TABLE = RANDOM.integers(-(1 << 40), 1 << 40, (9, 7))
PIXELS = RANDOM.integers(0, 256, 21).astype(np.uint8)
ARRAYS = {"table": TABLE, "none": np.zeros((0, 3), np.int64), "pixels": PIXELS}


def plain_of(arrays):
    return Plain({name: Array(x, 0, CAPACITY) for name, x in arrays.items()})


@pytest.fixture(scope="module")
def opening():
    return pedersen.commit("train", 1, lambda _: plain_of(ARRAYS))[0]


def changed(place, amount):
    table = TABLE.copy()
    table.view(np.uint64)[place] ^= np.uint64(amount)
    return ARRAYS | {"table": table}


def verdicts(setup, opening, shared, proved, prover=Prover):
    """Party 1 shares some arrays, and answers the proof from others. They hold any words."""

    def program(party):
        mine = party.id == 1
        shares = [
            Fixed.of_words(party.engine, 1, x.shape, pedersen.as_words(x) if mine else None, 0, 1)
            for x in shared.values()
        ]
        own = (list(proved.values()), opening.seeds[1]) if mine else None
        return prover(party.engine).holds(opening.record, opening.points, shares, own, "the check")

    return set(run_program(setup, program, guard=False).results[: SETUPS[setup][1]])


@pytest.mark.parametrize(("width", "size"), [(1, 70), (16, 100), (300, 1000), (512, 512)])
def test_subset_sums_are_those_of_python_integers(width, size):
    values = RANDOM.integers(0, 1 << 64, size, np.uint64)
    blocks = [values[at : at + width].tolist() for at in range(0, size, width)]
    members = RANDOM.integers(0, 1 << 64, len(blocks), np.uint64)
    expected = [[0] * width for _ in range(64)]
    for block, chosen in zip(blocks, members.tolist(), strict=True):
        for row in (row for row in range(64) if chosen >> row & 1):
            for column, value in enumerate(block):
                expected[row][column] += value
    sums = np.zeros((64, width), np.uint64)
    add_subsets(values, members, 0, pedersen.ALL, sums)
    assert sums.tolist() == [[x % 2**64 for x in row] for row in expected]
    limbs = pedersen.Sums.of_blocks([values], bytes(32), members, width).limbs()
    assert [[int.from_bytes(x.tobytes(), "little") for x in row] for row in limbs] == expected


def test_the_generators_are_hashed_as_rfc_9380_says():
    domain = b"QUUX-V01-CS02-with-BLS12381G1_XMD:SHA-256_SSWU_RO_"
    x = vectors.Point.hash_to_curve(b"abc", domain).to_xy_bytes_be()[:48]
    assert bytes(x).hex().startswith("03567bc5ef9c690c2ab2ecdf6a96ef1c139cc0b2f284dca0")
    assert vectors.commit([vectors.ORDER - 1], 0) + vectors.commit([1], 0) == vectors.total([])


def test_commitments_add_up_and_tell_places_apart():
    a, b = vectors.commit([1, 300, 2**70], 5), vectors.commit([4, 5], 6)
    assert a + b == vectors.commit([5, 305, 2**70], 11)
    assert vectors.commit([5, 4], 6) != b != vectors.commit([4, 5], 7)
    with pytest.raises(ValueError, match="one factor"):
        vectors.combine([a, b], [1])


def test_equal_blocks_and_equal_inputs_have_unlike_points():
    same = plain_of({"x": np.zeros(64, np.int64)})
    first, second = (pedersen.commit("x", 0, lambda _: same)[0] for _ in range(2))
    points = first.points + second.points
    assert len({points[at : at + 48] for at in range(0, len(points), 48)}) == 8
    assert first.record.content != second.record.content


def test_only_the_committed_arrays_open_it(opening):
    def opens(arrays, seeds=opening.seeds, points=opening.points):
        return pedersen.opens(opening.record, arrays, seeds, points)

    assert opens(ARRAYS)
    assert not opens(changed((8, 6), 1))
    assert not opens(changed((0, 0), 1 << 63))
    assert not opens(ARRAYS | {"table": TABLE.reshape(7, 9)})
    assert not opens(ARRAYS, {1: bytes(32)})
    assert not opens(ARRAYS, points=opening.points[48:] + opening.points[:48])


@pytest.mark.parametrize("setup", [x for x in SETUPS if x not in ("additive5", "ot3")])
def test_an_honest_owner_passes(setup, opening):
    assert verdicts(setup, opening, ARRAYS, ARRAYS) == {True}


LIES = {
    "one unit": changed((3, 2), 1),
    "2**63": changed((3, 2), 1 << 63),
    "2**63 twice in a column": changed(([0, 2], [0, 2]), 1 << 63),
    "swapped rows": ARRAYS | {"table": TABLE[[1, 0, *range(2, 9)]]},
    "the last value": ARRAYS | {"pixels": PIXELS ^ (np.arange(21) == 20)},
}


@secure_protocols
@pytest.mark.parametrize("lie", LIES)
def test_other_shares_fail_whichever_arrays_the_owner_answers_from(setup, lie, opening):
    assert verdicts(setup, opening, LIES[lie], ARRAYS) == {False}
    assert verdicts(setup, opening, LIES[lie], LIES[lie]) == {False}


def test_an_error_of_2_to_the_63_is_never_missed(opening):
    """One random sum modulo 2⁶⁴ would miss half of these."""
    for row in range(9):
        assert verdicts("emulated", opening, changed((row, 0), 1 << 63), ARRAYS) == {False}


def test_what_is_no_point_fails(opening):
    assert verdicts("emulated", replace(opening, points=b"\xff" * 288), ARRAYS, ARRAYS) == {False}


def test_a_point_of_the_curve_outside_the_group_is_no_point():
    """(0, 2) is on y² = x³ + 4, and has order 3."""
    with pytest.raises(ValueError, match="invalid"):
        vectors.unpack(b"\x80" + bytes(47))


@pytest.mark.parametrize(
    ("committed", "word"),
    [(5 + (1 << 200), 5), (vectors.ORDER + 5 - (1 << 64) * 3**100, 5), (vectors.ORDER // 2 + 1, 0)],
    ids=["huge", "far below zero", "a half"],
)
def test_no_huge_number_or_fraction_in_the_field_passes_for_a_word(monkeypatch, committed, word):
    """The owner answers with its true sums in the field, as far as an answer holds them."""
    words = np.array([word], np.uint64)
    opening = pedersen.commit("x", 1, lambda _: plain_of({"x": words}))[0]
    point = vectors.commit([committed], *pedersen.blinders(opening.seeds[1], 1))
    honest = pedersen.Sums.of_blocks

    def lying(arrays, seed, members, width):
        rows = [(int(members[0]) >> row & 1) * committed % (1 << 191) for row in range(64)]
        return replace(honest(arrays, seed, members, width), rows=rows)

    opening = replace(opening, points=vectors.pack([point]))
    assert verdicts("emulated", opening, {"x": words}, {"x": words}) == {False}
    monkeypatch.setattr(pedersen.Sums, "of_blocks", lying)
    assert verdicts("emulated", opening, {"x": words}, {"x": words}) == {False}


def test_an_answer_is_masked_by_far_more_than_a_sum(opening):
    heard = []

    class Listening(Prover):
        def broadcast(self, *arguments):
            heard.append(arrived := super().broadcast(*arguments))
            return arrived

    verdicts("emulated", opening, ARRAYS, ARRAYS, Listening)
    answer = max((each[1] for each in heard), key=len)
    sums = np.frombuffer(answer, np.uint8, 64 * opening.record.width * 24).reshape(64, -1, 24)
    bits = np.unpackbits(sums, -1, bitorder="little")
    assert np.abs(bits.mean((0, 1))[:160] - 0.5).max() < 0.1


def test_a_party_that_changes_its_coin_is_named():
    def program(party):
        channel, publish = party.engine.channel, party.engine.channel.publish
        sent = []

        def lying(value):
            sent.append(value)
            return publish(bytes(32) if len(sent) == 2 else value)

        if party.id == 1:
            channel.publish = lying
        return proof.toss(party.engine)

    with pytest.raises(IntegrityError, match="party 1 changed its part of a coin toss"):
        run_program("replicated", program)


def shared(party, table):
    return {"w": Fixed.input(party.engine, 0, table.shape, table, 0, 1 << 41)}


@every_protocol
def test_a_result_is_committed_from_shares_and_checked_in_a_later_run(setup):
    def first(party):
        made = results.commit(Prover(party.engine), "model", shared(party, TABLE), {})
        words = {"w": pedersen.as_words(TABLE)} if party.id == 1 else None
        return made, results.hand_over(Prover(party.engine), made, [1], words), party.revealed

    kept, handed, revealed = zip(
        *run_program(setup, first).results[: SETUPS[setup][1]], strict=True
    )
    assert len({each.record.digest for each in kept}) == 1
    assert [x["shape"] for x in revealed[0]] == [[]]
    assert [list(each.seeds) for each in handed[:2]] == [[0], list(range(len(kept)))]
    assert pedersen.opens(kept[0].record, {"w": TABLE}, handed[1].seeds, kept[0].points)
    assert not pedersen.opens(kept[0].record, {"w": TABLE + 1}, handed[1].seeds, kept[0].points)

    def later(party):
        engine, mine = party.engine, kept[party.id]
        other = TABLE + (np.arange(63) == 5).reshape(9, 7)
        again = results.recall(Prover(engine), mine)
        checks = [results.holds(Prover(engine), mine, x) for x in (again, shared(party, other))]
        return checks, again["w"].reveal(engine.channel.group, "w")

    checks, values = run_program(setup, later).results[0]
    assert checks == [True, False]
    np.testing.assert_array_equal(values, TABLE)


def test_no_party_can_commit_to_another_result():
    points = pedersen.points

    def program(party):
        if party.id == 2:
            party.engine.channel.offload = lambda function, *given: (
                points([given[0][0] + np.uint64(1)], *given[1:])
                if function is points
                else function(*given)
            )
        results.commit(Prover(party.engine), "model", shared(party, TABLE), {})

    with pytest.raises(IntegrityError, match="false part of the commitment to the model"):
        run_program("replicated", program)
