"""What `mpcnet check` can say of a party's workers without starting them."""

import contextlib
import os
from itertools import islice

from mpcnet.config.party_file import PartyFile
from mpcnet.errors import ConfigError
from mpcnet.net import Endpoint, sockets
from mpcnet.runtime.check.report import Report


def check_workers(workers: int, own: PartyFile, endpoint: Endpoint, report: Report) -> None:
    """With one worker, there is only a warning of settings that have no effect."""
    if workers == 1:
        if own.cluster is not None:
            report.warn("workers", "`cluster` is not used, as the job has one worker")
        return
    if own.cluster is not None:
        from mpcnet.runtime.workers.ray_pool import probe

        with report.trying("workers"):
            probe(own.cluster.ray)
            report.ok("workers", f"{workers} will run on Ray, and {own.cluster.ray} answers")
    elif workers * own.threads > (cores := os.cpu_count() or 1):
        text = f"`workers` × `threads` is {workers * own.threads}, and this machine has {cores}"
        report.warn("workers", f"{text} cores; lower one of them, or set `cluster`")
    else:
        report.ok("workers", f"{workers} will run on this machine")
    _check_ports(workers, own, endpoint, report)


def _check_ports(workers: int, own: PartyFile, endpoint: Endpoint, report: Report) -> None:
    host, subject = endpoint.listening[0], "worker ports"

    def is_free(port: int) -> bool:
        with contextlib.suppress(ConfigError):
            sockets.listen(own.id, host, port).close()
            return True
        return False

    if (ports := own.lane_ports) is None:
        if len({entry.address.host for entry in own.parties}) > 1:
            advice = "behind a firewall or NAT, set `lane_ports` and open those"
            report.warn(subject, f"peers must be able to reach any port; {advice}")
        return
    span = f"{ports[0]} to {ports[-1]}"
    if own.cluster is None and len(list(islice(filter(is_free, ports), workers))) < workers:
        advice = "unless this party's own run has them, widen `lane_ports`"
        report.warn(subject, f"fewer than {workers} of {span} are free on {host}; {advice}")
    else:
        report.ok(subject, f"peers must be able to reach {span}, which is not tried here")
