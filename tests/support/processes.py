"""The real command in real processes, and studies for it to run."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import textwrap
import time
import weakref
from dataclasses import dataclass
from pathlib import Path

import yaml

from mpcnet.runtime.template import write_study

COMMAND = [sys.executable, "-P", "-m", "mpcnet"]
LIMIT = 180  # seconds; far above any run here, even one that compiles the kernels


@dataclass
class Ended:
    status: int
    out: str
    err: str

    def failed_with(self, status, *phrases):
        """Assert an expected failure: this status, and one short message with these phrases."""
        assert self.status == status, self
        assert self.err.startswith("mpcnet: "), self
        assert len(self.err.splitlines()) == 1, self
        for phrase in phrases:
            assert phrase in self.err, self


def finish(process):
    out, err = process.communicate(timeout=LIMIT)
    return Ended(process.returncode, out, err)


@contextlib.contextmanager
def started(command, cwd, **options):
    """A process that is gone when the block ends."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    with subprocess.Popen(list(map(str, command)), cwd=cwd, text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def run(command, cwd, **options):
    with started(command, cwd, **options) as process:
        return finish(process)


def mpcnet(*arguments, cwd):
    return run([*COMMAND, *arguments], cwd)


def wait_until(condition):
    deadline = time.monotonic() + LIMIT
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return value


def read_until(process, phrase):
    """Read a process's standard output up to the first line that holds `phrase`."""
    for line in process.stdout:
        if phrase in line:
            return line
    raise AssertionError(f"it ended without saying {phrase!r}: {finish(process)}")


def alive(pid):
    """Whether the process runs. One that only waits to be reaped does not."""
    stat = Path(f"/proc/{pid}/stat")
    with contextlib.suppress(OSError):
        return stat.read_text().rpartition(")")[2].split()[0] != "Z"
    if sys.platform == "linux":
        return False
    return run(["ps", "-o", "stat=", "-p", pid], ".").out.strip()[:1] not in ("", "Z")


def recorded_pids(folder, count):
    """The ids that `count` processes have written to the files `N.pid` in `folder`."""
    paths = [folder / f"{party}.pid" for party in range(count)]
    wait_until(lambda: all(path.exists() and path.read_text() for path in paths))
    return [int(path.read_text()) for path in paths]


class Study(contextlib.ExitStack):
    """A folder as `mpcnet init` writes it. Leaving the block ends the processes it started."""

    def __init__(self, folder, protocol="replicated", parties=None, preprocessing=None):
        super().__init__()
        self.folder = folder
        self.count = len(write_study(folder, parties, protocol, preprocessing))
        if sys.platform == "linux":
            self._hold_ports()

    def _hold_ports(self):
        """A party can listen on a port that is only bound, but no new study will choose it."""
        for party in range(self.count):
            weakref.finalize(self, (holder := socket.socket()).close)
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            holder.bind(self.address(party))

    def edit(self, name, **changes):
        """Set top-level keys of a YAML file; None removes one."""
        path = self.folder / name
        content = yaml.safe_load(path.read_text()) | changes
        path.write_text(yaml.safe_dump({k: v for k, v in content.items() if v is not None}))

    def edit_parties(self, **changes):
        for party in range(self.count):
            self.edit(f"party{party}.yaml", **changes)

    def use_program(self, source):
        """Make the job `task: program`, with the function `main` of `source`, and no inputs."""
        (self.folder / "program.py").write_text(textwrap.dedent(source).lstrip())
        unused = dict.fromkeys(["data", "model", "train", "reveal"])
        self.edit("job.yaml", task="program", program="program.py:main", **unused)
        self.edit_parties(inputs=None)

    def start(self, *arguments, **options):
        return self.enter_context(started([*COMMAND, *arguments], self.folder, **options))

    def party(self, party, *arguments):
        return self.start("party", "--id", party, *arguments)

    def parties(self):
        return [self.party(party) for party in range(self.count)]

    def at_once(self, *parties):
        """Parties that begin to call each other together, however long each takes to start.

        Each is stopped once it listens. Time for which a party is stopped is not part of `timeout`.
        """
        processes = []
        for party in parties:
            read_until(process := self.party(party), "waiting for")
            process.send_signal(signal.SIGSTOP)
            processes.append(process)
        for process in processes:
            process.send_signal(signal.SIGCONT)
        return processes

    def local(self, *arguments):
        return finish(self.start("local", *arguments))

    def address(self, party):
        roster = yaml.safe_load((self.folder / "party0.yaml").read_text())["parties"]
        host, port = roster[party]["address"].split(":")
        return host, int(port)

    def output(self, party):
        return self.folder / f"out/party{party}"

    def report(self, party):
        return json.loads((self.output(party) / "report.json").read_text())

    def written(self):
        """The files under `out`. Unlike `glob`, a walk passes over a folder that has just gone."""
        walk = os.walk(self.folder / "out")
        return sorted(Path(folder, name) for folder, _, names in walk for name in names)
