"""The child process that speaks to Ray for a party, in one attempt.

Ray's driver takes over signals, prints, and ends its process if the cluster goes, so the party's
main process cannot be it. The actors belong to this process, and Ray ends them when it ends.

Invariants:
- Ray never restarts an actor or repeats a call: either would use a mask twice.
- A worker gets its key only once its node is known to run this version, and the cluster no peer.
"""

import contextlib
import os
import platform
import re
import secrets
import sysconfig
import threading
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import Any

from mpcnet.children import Gone, receive, send
from mpcnet.errors import ConfigError
from mpcnet.runtime.workers.ray_actor import Actor
from mpcnet.version import VERSION

_SETTINGS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_AUTO_CONNECT": "0"}
_PATIENCE = {
    "RAY_NUM_REDIS_GET_RETRIES": "1",
    "RAY_gcs_server_request_timeout_seconds": "10",
    "RAY_py_gcs_connect_timeout_s": "10",
}
_PATHS = ("RAY_AUTH_TOKEN_PATH", "RAY_TLS_CA_CERT", "RAY_TLS_SERVER_CERT", "RAY_TLS_SERVER_KEY")


@dataclass(frozen=True)
class ClusterRequest:
    """`own` is the fingerprint of the party's certificate, and `peers` has names by theirs."""

    address: str
    count: int
    threads: int
    timeout: float
    own: str
    peers: dict[str, str]
    keys: list[bytes] = field(repr=False)

    @property
    def wish(self) -> str:
        return f"{self.count} workers of {self.threads} CPU{'s' * (self.threads > 1)} each"


def drive(link: Connection, count: str) -> None:
    """Answer the order with the cluster's free CPUs, and then each worker's link with its host."""
    links = [Connection(recv_handle(link)) for _ in range(int(count))]
    order: ClusterRequest = receive(link)
    _settle()
    try:
        _connect(order.address)
        free, actors = _create(order)
    except ConfigError as error:
        send(link, (None, error))
        return
    for worker in zip(links, actors, order.keys, strict=True):
        threading.Thread(target=_relay, args=(order, *worker), daemon=True).start()
    send(link, (free, None))
    link.poll(None)


def _settle() -> None:
    """Prepare this process, before Ray is imported."""
    nowhere = os.open(os.devnull, os.O_WRONLY)
    for stream in (1, 2):
        os.dup2(nowhere, stream)
    paths = {name: os.path.abspath(os.environ[name]) for name in _PATHS if os.environ.get(name)}
    os.environ.update(_PATIENCE | dict(os.environ) | _SETTINGS | paths)
    os.chdir(sysconfig.get_path("stdlib"))  # Ray's workers import from the driver's folder


def _connect(address: str) -> None:
    try:
        import ray

        ray.init(address, namespace="mpcnet", log_to_driver=False, configure_logging=False)
    except Exception as error:
        raise ConfigError(f"cannot use the Ray cluster at {address}: {explain(error)}") from None


def explain(error: Exception) -> str:
    """Why Ray did not connect, and what to do. Ray gives most causes no class of their own."""
    text = f"{error} {error.__cause__ or ''}"
    if type(error).__name__ == "AuthenticationError":
        return (
            "authentication failed; give this process the cluster's token, in ~/.ray/auth_token or "
            "through RAY_AUTH_TOKEN_PATH, and the cluster's RAY_AUTH_MODE"
        )
    if len(versions := re.findall(r"Ray: (\S+)\s+Python: (\S+)", text)) == 2:
        theirs, ours = (f"Ray {ray} on Python {python}" for ray, python in versions)
        return f"it runs {theirs}, and this party {ours}; install the same on both"
    if "No node info found" in text:
        return (
            f"this machine ({platform.node()}) is not one of its nodes; run the party on one, or "
            "join this one with `ray start --address`"
        )
    if isinstance(error, ConnectionError):
        return "it does not answer as Ray; check the port, and that RAY_USE_TLS is as on its nodes"
    return f"{type(error).__name__}: {_last_line(error)}"


def _create(order: ClusterRequest) -> tuple[float, list[Any]]:
    """Name the actors after their party first, so that two parties on one cluster are found."""
    import ray

    free, run = ray.available_resources().get("CPU", 0.0), secrets.token_hex(8)
    kind: Any = ray.remote(
        num_cpus=order.threads, scheduling_strategy="SPREAD", max_restarts=0, max_task_retries=0
    )(Actor)
    actors = [kind.options(name=f"{order.own} {run} {k}").remote() for k in range(order.count)]
    for name in ray.util.list_named_actors():
        if peer := order.peers.get(str(name).partition(" ")[0]):
            raise ConfigError(
                f"{peer} uses the Ray cluster at {order.address} too, and whoever can use a "
                "cluster can read all that is in it; give each party a cluster of its own"
            )
    return free, actors


def _relay(order: ClusterRequest, link: Connection, actor: Any, key: bytes) -> None:
    """Pass one worker's calls on, in turn. Nothing is passed on after a failure."""
    import ray

    with link, contextlib.suppress(OSError, EOFError):
        try:
            send(link, (_greet(order, actor, key), None))
            while True:
                send(link, (ray.get(actor.call.remote(receive(link))), None))
        except ConfigError as error:
            send(link, (None, error))
        except ray.exceptions.RayError as error:
            send(link, (None, _fate(error)))


def _greet(order: ClusterRequest, actor: Any, key: bytes) -> str:
    import ray

    try:
        version, host = ray.get(actor.greet.remote(), timeout=order.timeout)
        if version != VERSION:
            raise ConfigError(
                f"the Ray node {host} has mpcnet {version}, and this party {VERSION}; install the "
                "same version on every node"
            )
        ray.get(actor.open.remote(key))
    except ray.exceptions.GetTimeoutError:
        raise ConfigError(
            f"the Ray cluster at {order.address} did not start {order.wish} within "
            f"{order.timeout:g} s; add nodes, lower `workers` or `threads`, or raise `timeout`"
        ) from None
    except ray.exceptions.RayTaskError as error:
        raise _unfit(f"the Ray node {error.ip}", error) from None
    except ray.exceptions.RayActorError as error:
        if not error.actor_init_failed:
            raise
        raise _unfit("a Ray node", error) from None
    return str(host)


def _unfit(node: str, error: Exception) -> ConfigError:
    return ConfigError(
        f"{node} cannot load mpcnet ({_last_line(error)}); install mpcnet {VERSION} on every node, "
        "for the Python that runs Ray there"
    )


def _fate(error: Exception) -> Exception:
    """Describe a call's failure in Ray. Ray has seen no secret, so its message holds none."""
    import ray

    match error:
        case ray.exceptions.OutOfMemoryError():
            return Gone("was ended by Ray, as its node ran out of memory")
        case ray.exceptions.RayActorError():
            return Gone("has ended on the Ray cluster, or its node has")
    return Gone(f"failed in Ray with {type(error).__name__}; see Ray's logs")


def _last_line(error: Exception) -> str:
    return str(error).strip().rpartition("\n")[2].rstrip(".")
