"""A quick way to run the manual's studies."""

from concurrent.futures import ThreadPoolExecutor

from mpcnet.observer import Observer
from mpcnet.runtime.processes import reserved_ports
from mpcnet.runtime.runner import run_party


def local_on_threads(study):
    """`mpcnet local` for three parties, with threads for processes."""

    def one(party):
        run_party(party, study / f"party{party}.yaml", study / "job.yaml", Observer(), ports=ports)

    with reserved_ports(3) as ports, ThreadPoolExecutor(3) as pool:
        list(pool.map(one, range(3)))
