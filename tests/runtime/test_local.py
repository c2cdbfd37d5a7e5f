"""`run_local`, from the places that users call it from."""

import asyncio
import linecache
import os
import signal
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest
from support.marks import slow
from support.processes import alive, finish, recorded_pids, run, started, wait_until
from support.runs import encoded

from mpcnet import errors
from mpcnet.runtime.local import run_local

X = np.random.default_rng(0).normal(size=(4, 3))
W = np.array([0.5, -2.0, 3.0])
INPUTS = [{"x": X}, {"w": W}, {}]


@dataclass
class Answer:
    y: np.ndarray | None
    pid: int


def product(party):
    return party.input("x", owner=0) @ party.input("w", owner=1)


def score(party):
    with party.phase("score"):
        y = product(party)
    return Answer(y.reveal(to=0), os.getpid())


@pytest.mark.parametrize(
    ("protocol", "preprocessing", "parties"),
    [("additive", "dealer", 2), ("emulated", "dealer", 2), *slow(("additive", "ot", 3))],
)
def test_each_party_is_a_process(protocol, preprocessing, parties):
    check_scored(run_local(score, INPUTS[:parties], protocol, preprocessing), protocol, parties)


def check_scored(done, protocol, parties):
    assert [type(answer) for answer in done.results] == [Answer] * parties
    np.testing.assert_allclose(done.results[0].y, X @ W, atol=1e-4)
    assert all(answer.y is None for answer in done.results[1:])
    pids = {answer.pid for answer in done.results} - {os.getpid()}
    assert len(pids) == parties
    assert not any(map(alive, pids))
    assert [report["party"] for report in done.reports] == [0, 1, 2]
    assert {report["protocol"] for report in done.reports} == {protocol}
    assert 0 < done.reports[0]["phases"]["score"]["bytes_sent"] < done.reports[0]["bytes_sent"]


@pytest.mark.slow
def test_four_parties_run_with_the_guard():
    done = run_local(score, [*INPUTS, {}], "fantastic4", guard=True)
    np.testing.assert_allclose(done.results[0].y, X @ W, atol=1e-4)
    assert [report["protocol"] for report in done.reports] == ["fantastic4"] * 4


def test_a_network_delays_the_run_and_is_reported():
    done = run_local(score, INPUTS, "replicated", network="200 ms, 50 Mbit/s")
    check_scored(done, "replicated", 3)
    assert [report["network"] for report in done.reports] == ["200ms,50mbit"] * 3
    assert done.reports[0]["seconds"] >= 0.1


def test_runs_at_once_under_an_event_loop_have_their_own_settings_and_may_catch_errors():
    def scaled(factor, precision):
        def program(party):
            x = party.input("x", owner=0)
            try:
                x @ x
            except errors.Error as error:
                return type(error), (x * factor).reveal()

        return run_local(program, INPUTS[:2], "emulated", precision=precision).results[1]

    async def notebook_cell():
        with ThreadPoolExecutor() as pool:
            other = pool.submit(scaled, 2, 12)
            return scaled(3, 20), other.result()

    kinds, values = zip(*asyncio.run(notebook_cell()), strict=True)
    assert kinds == (errors.ShapeError,) * 2
    np.testing.assert_array_equal(values, [3 * encoded(X, 20), 2 * encoded(X, 12)])


SCRIPT = """
import mpcnet
from scaling import double
print("top level")
def program(party):
    return double(party.input("x", owner=0)).reveal(to=1)
print(mpcnet.run_local(program, [{"x": [1.5]}, {}], "emulated").results)
"""


@pytest.mark.parametrize(
    "arguments", [["script.py"], ["-c", "import script"], *slow(["-c", SCRIPT])]
)
def test_a_script_needs_no_main_guard(tmp_path, arguments):
    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "scaling.py").write_text("def double(x): return x + x")
    ended = run([sys.executable, *arguments], tmp_path)
    assert (ended.out, ended.err) == ("top level\n[None, array([3.])]\n", "")


def test_the_root_cause_is_raised_even_while_a_peer_is_stuck():
    def program(party):
        if party.id == 1:
            threading.Event().wait()
        if party.id == 2:
            raise KeyError("lost")
        return product(party).reveal()

    line = program.__code__.co_firstlineno + 4
    expected = rf"^party 2: .*test_local.py, line {line}: KeyError: 'lost'$"
    with pytest.raises(errors.ProgramError, match=expected):
        run_local(program, INPUTS, "replicated")


def test_an_exception_shows_the_way_through_the_program_and_no_value():
    def look_up(table, key):
        return table[key]

    def program(party):
        own = party.input("x", owner=0).reveal(to=0)
        if own is not None:
            try:
                look_up({}, float(own[0]))
            except KeyError as error:
                raise ValueError("no such key") from error

    with pytest.raises(errors.ProgramError) as raised:
        run_local(program, [{"x": np.array([7654.25])}, {}], "emulated")
    line = look_up.__code__.co_firstlineno
    assert str(raised.value.__cause__).splitlines() == [
        "in party 0",
        "Traceback (most recent call last):",
        f'  File "{__file__}", line {line + 7}, in program',
        "    look_up({}, float(own[0]))",
        f'  File "{__file__}", line {line + 1}, in look_up',
        "    return table[key]",
        *("KeyError", "", "That led to:", ""),
        "Traceback (most recent call last):",
        f'  File "{__file__}", line {line + 9}, in program',
        '    raise ValueError("no such key") from error',
        "ValueError",
    ]
    printed = "".join(traceback.format_exception(raised.value.with_traceback(None)))
    assert "return table[key]" in printed
    assert "7654" not in printed


def test_a_misuse_in_a_notebook_shows_the_cell_and_none_of_mpcnets_lines(monkeypatch):
    lines = ["def program(party):\n", "    x = party.input('x', 0)\n", "    return x @ x\n"]
    monkeypatch.setitem(linecache.cache, "<cell 1>", (0, None, lines, "<cell 1>"))
    exec(compile("".join(lines), "<cell 1>", "exec"), names := {"__name__": "__main__"})
    with pytest.raises(errors.ShapeError) as raised:
        run_local(names["program"], INPUTS[:2], "emulated")
    assert str(raised.value.__cause__).splitlines()[2:] == [
        '  File "<cell 1>", line 3, in program',
        "    return x @ x",
        "ShapeError",
    ]


def test_a_bad_input_is_its_owners_error():
    with pytest.raises(errors.InputError, match=r"^party 1: .*\bw\b"):
        run_local(score, [{"x": X}, {"w": W * np.nan}], "emulated")


def test_a_party_that_dies_is_named():
    def program(party):
        if party.id == 1:
            os._exit(7)
        return product(party).reveal()

    with pytest.raises(errors.PeerError, match=r"^party 1 ended with status 7") as raised:
        run_local(program, INPUTS[:2], "emulated")
    assert raised.value.party == 1


def test_a_secret_tensor_cannot_be_returned():
    with pytest.raises(errors.ProgramError, match="secret tensor cannot leave"):
        run_local(lambda party: {"deep": [product(party)]}, INPUTS[:2], "emulated")


@pytest.mark.parametrize(
    ("changes", "phrase"),
    [
        ({"program": "score"}, "must be a function"),
        ({"program": lambda party, lock=threading.Lock(): 0}, "cannot be sent"),  # noqa: B008
        ({"inputs": {"x": X}}, "one dict of named arrays per party"),
        ({"inputs": [X, W, None]}, "one dict of named arrays per party"),
        ({"inputs": [{}, {"w": threading.Lock()}, {}]}, "party 1: its inputs cannot be sent"),
        ({"inputs": INPUTS[:2]}, "exactly 3"),
        ({"protocol": "additive"}, "preprocessing='ot', or 'dealer'"),
        ({"protocol": "plain"}, "replicated, additive, fantastic4 or emulated"),
        ({"network": "80ms"}, "lacks the bandwidth"),
        ({"guard": "no"}, "True or False"),
        ({"timeout": 0}, "timeout"),
        ({"threads": 0}, "threads"),
    ],
)
def test_wrong_arguments_are_explained(changes, phrase):
    with pytest.raises(errors.Error, match=phrase):
        run_local(**{"program": score, "inputs": INPUTS, "protocol": "replicated"} | changes)


STUCK = """
import os, pathlib, mpcnet
def program(party):
    pathlib.Path(f"{party.id}.pid").write_text(str(os.getpid()))
    while True:
        pass
mpcnet.run_local(program, [{}, {}], "emulated")
"""


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_no_child_outlives_its_parent(tmp_path, how):
    with started([sys.executable, "-c", STUCK], tmp_path) as parent:
        pids = recorded_pids(tmp_path, 2)
        parent.send_signal(how)
        assert finish(parent).status == -how
    assert wait_until(lambda: not any(map(alive, pids)))
