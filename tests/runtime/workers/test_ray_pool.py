"""The pool without Ray: a stand-in takes its name. `test_ray.py` has real clusters."""

import os
import signal
import socket
import sys

import numpy as np
import pytest
from support.processes import Study, alive

from mpcnet.config.party_file import Address, load_party
from mpcnet.errors import ConfigError, IntegrityError
from mpcnet.runtime.workers.pool import Gone
from mpcnet.runtime.workers.ray_actor import Actor, Seal
from mpcnet.runtime.workers.ray_pool import RayPool

STAND_IN = """
import os, pathlib
from types import SimpleNamespace as Bag

HERE = pathlib.Path(__file__).parent
exceptions = Bag(RayError=ZeroDivisionError)
util = Bag(get_node_ip_address=lambda: "127.0.0.1", list_named_actors=list)
available_resources = lambda: {"CPU": 1.0}
get = lambda value, timeout=None: value

def init(address, **options):
    print("noise", flush=True)
    (HERE / "driver").write_text(f"{os.getpid()} {os.environ['RAY_USAGE_STATS_ENABLED']}")

def handle(actor):
    def call(sealed):
        answer = actor.call(sealed)
        with open(HERE / "carried", "ab") as file:
            file.write(sealed + answer)
        return answer
    return Bag(greet=Bag(remote=actor.greet), open=Bag(remote=actor.open), call=Bag(remote=call))

def remote(num_cpus, scheduling_strategy, max_restarts, max_task_retries):
    assert (max_restarts, max_task_retries) == (0, 0)
    return lambda kind: Bag(options=lambda name: Bag(remote=lambda: handle(kind())))
"""


@pytest.fixture
def endpoint(tmp_path, monkeypatch):
    (tmp_path / "ray.py").write_text(STAND_IN)
    monkeypatch.syspath_prepend(tmp_path)
    return load_party(Study(tmp_path / "study").folder / "party0.yaml", 0).endpoint()


@pytest.fixture
def head():
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        yield port


def test_calls_go_sealed_through_a_driver_whose_end_is_the_workers_end(
    endpoint, head, tmp_path, monkeypatch, capfd
):
    head.listen()
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "1")
    notices = []
    pool = RayPool(Address(*head.getsockname()), 2, 1, endpoint, notices.append)
    try:
        driver, statistics = map(int, (tmp_path / "driver").read_text().split())
        assert [pool.host(0), pool.host(1)] == ["127.0.0.1"] * 2
        pool.submit(0, "warm", 1, [])
        post = pool.submit(0, "listen", 0, "127.0.0.1", [0]).result()
        with pytest.raises(ConfigError, match="no free port"):
            pool.submit(0, "listen", 0, "127.0.0.1", [post.port]).result()
        os.kill(driver, signal.SIGKILL)
        for _ in range(2):
            with pytest.raises(Gone, match="Ray's driver, which was ended by signal 9"):
                pool.submit(1, "finish").result()
    finally:
        pool.close()
    carried = (tmp_path / "carried").read_bytes()
    assert len(carried) > len(post.certificate)
    assert not any(x in carried for x in (post.certificate[-16:], b"listen", b"free port"))
    assert "1 free CPUs, too few for 2 workers of 1 CPU each" in "".join(notices)
    assert (statistics, alive(driver), capfd.readouterr()) == (0, False, ("", ""))
    assert "ray" not in sys.modules


def test_an_absent_cluster_is_refused_before_ray_is_asked(endpoint, head, tmp_path):
    address = Address(*head.getsockname())
    with pytest.raises(ConfigError, match=f"no Ray cluster answers at {address}"):
        RayPool(address, 2, 1, endpoint, print)
    assert not (tmp_path / "driver").exists()


def test_without_ray_the_extra_is_named(endpoint, head, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ConfigError, match=r"pip install 'mpcnet\[ray\]'"):
        RayPool(Address(*head.getsockname()), 2, 1, endpoint, print)


@pytest.mark.parametrize("address", ["local", "auto", "ray://127.0.0.1:10001", "127.0.0.1", 6379])
def test_only_a_head_nodes_address_is_taken(tmp_path, address):
    Study(tmp_path).edit("party0.yaml", cluster={"ray": address})
    with pytest.raises(ConfigError, match=r"cluster\.ray.*host:port.*`ray://` are not supported"):
        load_party(tmp_path / "party0.yaml", 0)


def ends():
    key = os.urandom(16)
    return Seal(key, at_worker=False), Seal(key, at_worker=True)


def test_a_seal_is_fresh_and_opens_at_the_other_end():
    (main, worker), value = ends(), np.arange(1000, dtype=np.uint64)
    sealed = [main.wrap(value), main.wrap(value)]
    assert sealed[0][-100:-50] != sealed[1][-100:-50]
    for opened in (*map(worker.unwrap, sealed), main.unwrap(worker.wrap(value))):
        assert np.array_equal(opened, value)
        assert opened.flags.writeable


@pytest.mark.parametrize("fault", ["cut", "empty", "repeated", "early", "reflected", "stranger"])
def test_a_seal_opens_only_unchanged_and_in_its_place(fault):
    main, worker = ends()
    first, second, third = (main.wrap("x" * 100) for _ in range(3))
    assert worker.unwrap(first) == "x" * 100
    wrong = {
        "cut": second[:50] + second[51:],
        "empty": b"",
        "repeated": first,
        "early": third,
        "reflected": [worker.wrap(1), worker.wrap(2)][1],
        "stranger": list(map(ends()[0].wrap, "ab"))[1],
    }
    with pytest.raises(IntegrityError, match="changed, repeated or swapped"):
        worker.unwrap(wrong[fault])


def test_an_actor_answers_a_changed_call_with_the_error():
    actor, main = Actor(), Seal(key := os.urandom(16), at_worker=False)
    actor.open(key)
    result, error = main.unwrap(actor.call(main.wrap(("finish", ()))[:-1]))
    assert (result, type(error)) == (None, IntegrityError)
