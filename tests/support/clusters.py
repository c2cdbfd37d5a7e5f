"""Real Ray clusters, cut off from the world. They need root.

Ray contacts outside addresses by default. So all that speaks to it starts through `Island.start`,
in a network namespace that has loopback alone. This module never imports Ray.
"""

import contextlib
import importlib.util
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from support.processes import alive, read_until, run, started

QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or it looks up its route to a public address
    "RAY_ADDRESS": "",
    "PYTHONUNBUFFERED": "1",
}
_MORTAL = ["setpriv", "--pdeathsig=KILL"]  # it ends with the tests, even if they are killed
# The `ray` command. With that second setting alone, it would refuse to join a cluster.
_RAY = """
from ray._private import ray_constants, services
ray_constants.ENABLE_RAY_CLUSTER = True
services.node_ip_address_from_perspective = lambda address: "127.0.0.1"
from ray.scripts.scripts import main
main()
"""


def obstacle():
    """Why no cluster can run here, if none can."""
    if importlib.util.find_spec("ray") is None:
        return "Ray is not installed: pip install '.[ray]'"
    tools = all(map(shutil.which, ["unshare", "nsenter", "setpriv", "ip", "openssl"]))
    if (
        not tools
        or run(["unshare", "--net", "--pid", "--fork", "--mount-proc", "true"], "/").status
    ):
        return "Ray may run only in namespaces of its own, which need Linux, root, ip and openssl"
    return None


class Island(contextlib.ExitStack):
    """The namespace. Leaving the block ends all that was started in it."""

    def __enter__(self):
        command = ["unshare", "--net", "sh", "-c", "ip link set lo up && echo ready && exec cat"]
        self._holder = self.enter_context(started(command, "/", stdin=subprocess.PIPE))
        read_until(self._holder, "ready")
        return self

    def start(self, command, cwd="/", env=None, **options):
        enter = ["nsenter", f"--net=/proc/{self._holder.pid}/ns/net"]
        devices = run([*enter, "ip", "-brief", "link", "show", "up"], "/").out.splitlines()
        assert [line.split()[0] for line in devices] == ["lo"]
        env = os.environ | (env or {}) | QUIET
        return self.enter_context(started([*_MORTAL, *enter, *command], cwd, env=env, **options))


class Node:
    """One `ray start`, whose processes have a namespace of ids and so all end together."""

    def __init__(self, island, flags, env):
        own = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child"]
        no_dns = ["sh", "-c", 'mount --bind /dev/null /etc/resolv.conf && exec "$@"', "sh"]
        ray = [sys.executable, "-P", "-c", _RAY, "start", "--block"]
        small = ["--object-store-memory=80000000", "--include-log-monitor=false"]
        command = [*own, *no_dns, *ray, "--disable-usage-stats", *small, *flags]
        self._process = island.start(command, env=env, stderr=subprocess.STDOUT)
        said = []  # nodes start one at a time, as Ray gives its agents only seconds for that
        for line in self._process.stdout:
            if "will now block" in line:
                return
            said.append(line)
        raise AssertionError(f"Ray did not start:\n{''.join(said)}")

    def actors(self):
        """The ids of the workers' processes."""
        return [pid for pid, title in _family(self._process.pid) if title.startswith(b"ray::Actor")]

    def kill(self):
        self._process.kill()


class Cluster:
    """Number `n` has the nodes 127.0.n.1 and so on. `env` is what its party needs to use it."""

    def __init__(self, island, n, cpus, env=None):
        self._island, self._n = island, n
        # Not pytest's folder, since the path of a socket in it would be too long.
        self.home = Path(island.enter_context(tempfile.TemporaryDirectory(prefix="ray")))
        (self.home / ".ray").mkdir()
        (self.home / ".ray/auth_token").write_text(secrets.token_hex(32))
        (self.home / "ray_bootstrap_config.yaml").write_text("{}")  # or it asks cloud metadata
        self.env = {"HOME": str(self.home), "RAY_AUTH_MODE": "token", **(env or {})}
        self.env["RAY_worker_niceness"] = "0"  # or a busy machine starves the actors
        self.address, self.nodes = f"127.0.{n}.1:{6000 + n}", []
        head = ["--head", f"--port={6000 + n}", "--include-dashboard=false", "--no-monitor"]
        self.head = self._add(cpus, [*head, f"--temp-dir={self.home}/t"])

    def add(self, cpus):
        return self._add(cpus, [f"--address={self.address}"])

    def actors(self):
        return [pid for node in self.nodes for pid in node.actors()]

    def _add(self, cpus, flags):
        at = len(self.nodes) + 1
        first = 20000 + 1000 * self._n + 100 * at
        own = [f"--node-ip-address=127.0.{self._n}.{at}", f"--num-cpus={cpus}"]
        ports = [f"--min-worker-port={first}", f"--max-worker-port={first + 99}"]
        self.nodes.append(Node(self._island, [*flags, *own, *ports], self.env))
        return self.nodes[-1]


def tls(folder, hosts):
    """The environment for Ray's TLS, with a certificate for `hosts` that vouches for itself."""
    key, certificate = folder / "ray.key", folder / "ray.pem"
    kind = ["-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=ray"]
    names = "subjectAltName=DNS:localhost" + "".join(f",IP:{x}" for x in ["127.0.0.1", *hosts])
    made = run(
        ["openssl", "req", *kind, "-addext", names, "-keyout", key, "-out", certificate], "/"
    )
    assert made.status == 0, made
    files = {"SERVER_KEY": key, "SERVER_CERT": certificate, "CA_CERT": certificate}
    return {"RAY_USE_TLS": "1"} | {f"RAY_TLS_{name}": str(path) for name, path in files.items()}


def _family(pid):
    """The ids and command lines of a living process and its descendants."""
    with contextlib.suppress(OSError):
        if alive(pid):
            yield pid, Path(f"/proc/{pid}/cmdline").read_bytes()
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            for child in children.read_text().split():
                yield from _family(int(child))
