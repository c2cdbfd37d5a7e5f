"""Local workers that cannot start."""

import errno
import socket

import pytest

from mpcnet.errors import ConfigError, OutOfMemoryError
from mpcnet.runtime.workers import pool
from mpcnet.runtime.workers.worker import Worker


def test_more_workers_than_fit_in_memory_are_refused(monkeypatch):
    monkeypatch.setattr(pool.memory, "available", lambda: 10**9)
    with pytest.raises(OutOfMemoryError, match=r"64 workers need 6,400 MB .* 1,000 MB are free"):
        pool.LocalPool(0, 64, 1)


def test_if_one_cannot_start_the_others_end(monkeypatch):
    started, start = [], pool.Servant

    def starting(*arguments):
        if started:
            raise OSError(errno.EMFILE, "Too many open files")
        started.append(start(*arguments))
        return started[0]

    monkeypatch.setattr(pool, "Servant", starting)
    with pytest.raises(ConfigError, match="cannot start 2 workers here: Too many open files"):
        pool.LocalPool(0, 2, 1)
    assert started[0].process.returncode == -9


def test_a_worker_takes_the_first_free_port_or_says_that_there_is_none():
    worker = Worker()
    worker.warm(1, [])
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(ConfigError, match=f"from {port} to {port}; widen `lane_ports`"):
            worker.listen(0, "127.0.0.1", [port])
        assert worker.listen(0, "127.0.0.1", [port, 0]).port != port
    worker._listener.close()
