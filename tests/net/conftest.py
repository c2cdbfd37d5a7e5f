import threading
from concurrent.futures import Future
from contextlib import ExitStack

import pytest
from support.clock import StoppedClock
from support.processes import LIMIT

from mpcnet.net import Endpoint, Member, identity
from mpcnet.runtime.processes import reserved_ports

NAMES = ["clinic", "lab", "helper", "", ""]


@pytest.fixture
def endpoints(tmp_path_factory):
    """Makes the endpoints of a new study, on loopback ports that no other test can be given."""
    held = ExitStack()

    def make(count=3, timeout=15.0):
        folder = tmp_path_factory.mktemp("study")
        files = [(folder / f"party{i}.key", folder / f"party{i}.pem") for i in range(count)]
        ports, members = held.enter_context(reserved_ports(count)), []
        for i, (key, certificate) in enumerate(files):
            identity.generate(i, key, certificate)
            address = "127.0.0.1", ports[i]
            members.append(Member(i, NAMES[i], *address, identity.read_certificate(certificate)))
        return [Endpoint(i, tuple(members), *files[i], timeout=timeout) for i in range(count)]

    with held:
        yield make


@pytest.fixture
def clock(monkeypatch):
    """The parties' timeouts run only from `clock.start()` on."""
    yield (stopped := StoppedClock(monkeypatch))
    stopped.start()


@pytest.fixture
def start(capfd, caplog):
    """Starts a call in a thread, and gives a function that waits for its result or exception.

    Afterwards, nothing may have been printed or logged, and no thread of the layer may be left.
    """

    def begin(function, *args, **options):
        outcome = Future()

        def main():
            try:
                outcome.set_result(function(*args, **options))
            except BaseException as error:
                outcome.set_result(error)

        threading.Thread(target=main, daemon=True).start()
        return lambda: outcome.result(LIMIT)

    yield begin
    assert capfd.readouterr() == ("", "")
    assert not caplog.get_records("call")
    for thread in threading.enumerate():
        if thread.name == "mpcnet-watch":
            thread.join(LIMIT)
            assert not thread.is_alive()
