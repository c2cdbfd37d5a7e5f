"""One program under real delay between two network namespaces, and under the shaper's.

Usage: python benchmarks/namespaces.py [LINK]. It needs root, iproute2, and Debian's vde-switch and
vde-wirefilter. All its devices lie in namespaces of its own, which it removes.
"""

import json
import os
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from mpcnet.net import Endpoint, Link, Member, identity, run

PINGS = 50
MESSAGE, MESSAGES, STREAMS = 1 << 20, 16, 3
HOSTS, PORT = ("10.0.0.1", "10.0.0.2"), 7000


def body(channel):
    """Median seconds for party 0 to send so many messages and hear the reply."""

    def trip(size, count):
        start, message = time.perf_counter(), np.ones(size, np.uint8)
        for _ in range(count):
            channel.pull(0, [size]) if channel.id else channel.push(1, [message])
        channel.send_public(0, None) if channel.id else channel.receive_public(1)
        return time.perf_counter() - start

    ping = statistics.median(trip(1024, 1) for _ in range(PINGS))
    first = trip(MESSAGE, MESSAGES)  # TCP's window is still growing
    return ping, first, statistics.median(trip(MESSAGE, MESSAGES) for _ in range(STREAMS))


def ip(words):
    subprocess.run(["ip", *words.split()], check=True)


def spawn(stack, namespace, *command, **options):
    process = subprocess.Popen(
        ["ip", "netns", "exec", namespace, *command], stdin=subprocess.PIPE, **options
    )
    stack.enter_context(process)
    stack.callback(process.kill)
    return process


def connect(stack, folder, link):
    """Two namespaces, joined through a third that holds the delay. Returns the two names."""
    *ends, wire = names = [f"mpcnet-{os.getpid()}-{name}" for name in ("0", "1", "wire")]
    for name in names:
        ip(f"netns add {name}")
        stack.callback(ip, f"netns delete {name}")
        ip(f"-n {name} link set lo up")
    for i, end in enumerate(ends):
        ip(f"-n {wire} link add bridge{i} up type bridge")
        ip(f"-n {wire} tuntap add tap{i} mode tap")
        ip(f"-n {wire} link add port{i} type veth peer name eth0 netns {end}")
        for device in (f"tap{i}", f"port{i}"):
            ip(f"-n {wire} link set {device} master bridge{i} txqueuelen 10000 up")
        ip(f"-n {end} address add {HOSTS[i]}/24 dev eth0")
        ip(f"-n {end} link set eth0 up")
    hub, quiet = folder / "hub", {"stdout": subprocess.DEVNULL}
    switch = spawn(stack, wire, "vde_switch", "--hub", "--tap", "tap0", "--sock", hub, **quiet)
    while not (hub / "ctl").exists() and switch.poll() is None:
        time.sleep(0.05)
    delay = f"{link.round_trip * 500:g}+{link.jitter * 1000:g}"
    shape = ["-d", delay, "-b", f"{link.bandwidth / 8:.0f}"]
    spawn(stack, wire, "wirefilter", "-v", f"{hub}:tap://tap1", *shape, **quiet)
    return ends


def measure(stack, files, namespaces, addresses, link):
    members = tuple(
        Member(i, "", *addresses[i], identity.read_certificate(files[i][1])) for i in range(2)
    )
    command = sys.executable, __file__, "--party"
    parties = [spawn(stack, name, *command, stdout=subprocess.PIPE) for name in namespaces]
    for i, party in enumerate(parties):
        pickle.dump((Endpoint(i, members, *files[i], timeout=15), link), party.stdin)
        party.stdin.flush()
    answers = [party.communicate()[0] for party in parties]
    return json.loads(answers[0])


def main(text="40ms,50mbit"):
    link = Link.parse(text)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        files = [(folder / f"{i}.key", folder / f"{i}.pem") for i in range(2)]
        for i, pair in enumerate(files):
            identity.generate(i, *pair)
        ends = connect(stack, folder, link)
        loopback = [("127.0.0.1", PORT + i) for i in range(2)]
        rows = {
            "namespaces": measure(stack, files, ends, [(host, PORT) for host in HOSTS], None),
            "shaper": measure(stack, files, ends[:1] * 2, loopback, link),
        }
    for name, (ping, first, later) in rows.items():
        print(
            f"{name}, {link}: ping-pong {ping * 1e3:.2f} ms, "
            f"first {MESSAGES * MESSAGE >> 20} MiB {first:.3f} s, later ones {later:.3f} s"
        )


if __name__ == "__main__":
    if sys.argv[1:] == ["--party"]:
        endpoint, link = pickle.load(sys.stdin.buffer)
        print(json.dumps(run(endpoint, {}, body, link=link)))
    else:
        main(*sys.argv[1:])
