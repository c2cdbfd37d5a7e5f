"""Real workers with real meshes, on threads of this process, which fail where a test says."""

import copy
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor

from mpcnet.net import session
from mpcnet.net.control_thread import ControlThread
from mpcnet.net.notices import Notice
from mpcnet.runtime.workers import pool, supervisor
from mpcnet.runtime.workers.worker import Worker

KILL, FREEZE = "kill", "freeze"


class _ControlThread(ControlThread):
    def __init__(self, endpoint, handshaker, *arguments):
        super().__init__(endpoint, handshaker, *arguments)
        handshaker.cut = lambda: self.post(self.stop, Notice(endpoint.id, "closed"), endpoint.id)


class _Worker(Worker):
    handshaker = None

    def _run(self, orders, endpoint, handshaker):
        self.handshaker = handshaker
        return super()._run(orders, endpoint, handshaker)

    def die(self):
        getattr(self.handshaker, "cut", int)()
        self._tasks.put((Future(), "no such method", ()))  # ends the thread that waits for tasks
        if self.handshaker is None and hasattr(self, "_listener"):
            self._listener.close()


class Threads(pool.Pool):
    def __init__(self, count, fault):
        self.count, self.closed, self._fault = count, False, fault
        self._workers = [_Worker() for _ in range(count)]
        self._talkers = [ThreadPoolExecutor(1) for _ in range(count)]
        self._calls, self._dead, self._over = Counter(), set(), Future()

    def submit(self, worker, method, *arguments):
        return self._talkers[worker].submit(self._call, worker, method, copy.deepcopy(arguments))

    def close(self):
        self.closed = True
        self._over.set_result(None)
        for worker in range(self.count):
            self._kill(worker)
        for talker in self._talkers:
            talker.shutdown()

    def _call(self, worker, method, arguments):
        if method == "begin":
            self._calls[worker, name := arguments[0]] += 1
            if fault := self._fault(worker, name, self._calls[worker, name]):
                if fault == FREEZE:
                    self._over.result()
                self._kill(worker)
                if isinstance(fault, Exception):
                    raise fault
        if worker in self._dead:
            raise pool.Gone("was killed")
        return copy.deepcopy(getattr(self._workers[worker], method)(*arguments))

    def _kill(self, worker):
        self._dead.add(worker)
        self._workers[worker].die()


def on_threads(monkeypatch, faults=None):
    """Put the workers of parties that run in this process on threads, and return a list of pools.

    `faults` has KILL, FREEZE or an error under (attempt, party, worker, method, n), for the n-th
    call of that method of `Worker`.
    """
    attempts, pools = Counter(), []

    def make(party, count, threads):
        attempts[party] += 1
        at = attempts[party], party
        pools.append(Threads(count, lambda *call: (faults or {}).get((*at, *call))))
        return pools[-1]

    monkeypatch.setattr(pool, "LocalPool", make)
    monkeypatch.setattr(session, "ControlThread", _ControlThread)
    monkeypatch.setattr(supervisor, "MOMENT", 0.05)
    return pools
