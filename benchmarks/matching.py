"""Private matching of ids between processes over TLS on loopback, with half of the ids in common.

Usage: python benchmarks/matching.py [--owners N] [--network LINK] [IDS ...]
"""

import argparse
import time
from functools import partial

import mpcnet
from mpcnet.data.matching import match


def program(count, party):
    ids = [f"common-{n}" if n % 2 else f"only-{party.id}-{n}" for n in range(count)]
    channel = party.engine.channel
    channel.publish(None)
    wall, cpu, sent = time.perf_counter(), time.process_time(), channel.bytes_sent
    found = match(channel, dict.fromkeys(channel.group, count), ids)
    assert found.places == list(range(1, count, 2))
    return time.perf_counter() - wall, time.process_time() - cpu, channel.bytes_sent - sent


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ids", nargs="*", type=int, default=[50_000, 100_000, 200_000])
    parser.add_argument("--owners", type=int, default=2)
    parser.add_argument("--network", default="loopback")
    options = parser.parse_args()
    print("ids each  seconds  CPU seconds of all  CPU µs an id  MB of all")
    for count in options.ids:
        # Matching takes nothing from the protocol, and this one needs no preprocessing.
        run = mpcnet.run_local(
            partial(program, count), [{}] * options.owners, "emulated", network=options.network
        )
        walls, cpus, sizes = zip(*run.results, strict=True)
        print(
            f"{count:8,} {max(walls):8.1f} {sum(cpus):19.1f} {sum(cpus) / count * 1e6:13.0f} "
            f"{sum(sizes) / 1e6:10.1f}"
        )


if __name__ == "__main__":
    main()
