"""A working study on the example table, commented so that a real one can start from it."""

import contextlib
import os
import random
import socket
from importlib import resources
from pathlib import Path

from mpcnet.config.protocols import FOR_JOBS, PROTOCOLS, check_protocol, listed
from mpcnet.config.split_section import WITHOUT_LEAKS
from mpcnet.errors import ConfigError, OutputError
from mpcnet.net import identity
from mpcnet.runtime.processes import LOOPBACK

# Below the ports that systems give to outgoing connections, so that they stay free.
_PORTS = range(20000, 32000)

_JOB = """\
# The job is public, and the same at every party. The parties compare it before anything
# secret moves.

# Whom you trust. The first two assume that every party follows them.
#   replicated  exactly three parties, of which no two may collude
#   additive    two or more, of which all but one may collude; a dealer may collude with none
#   fantastic4  exactly four, of which one may cheat and no two may collude
protocol: {protocol}
{source}
task: train                   # or predict, or program with `program: file.py:function`
# workers: 2                  # splits each batch over so many processes at every party

data:
  owners: [0, 1]              # the parties that bring a table, as their input `train`
  split: columns              # columns: the same people, other features; rows: the reverse
  id: patient                 # optional: the column that rows are matched by
  label: malignant            # the column to predict; its distinct values become public
  holdout: 0.2                # the part kept for the metrics; or each owner gives an input `test`

# logistic, linear, or {{kind: network, layers: [{{linear: 16}}, relu, {{linear: 1}}]}}
# The first two are solved to their optimum, and need no settings.
model: {{kind: logistic}}

# train:
#   balanced: true            # all classes weigh the same
#   seed: 0                   # fixes the holdout, and nothing secret
#   epochs: 10                # this, batch_size or learning_rate trains on minibatches

reveal:                       # who learns what; nothing that is not named here is opened
  model: [0]
  metrics: [0, 1]
"""

_SPLIT_JOB = """\
# The job is public, and the same at every party. The parties compare it before anything
# secret moves.

# Each party runs its own layers in the clear, and they meet in one layer under Paillier.
# By design the hosts learn the labels, and the guest learns their activations: see `reveal`.
# Under replicated, additive or fantastic4, the same `model` section trains with no such leak.
protocol: paillier

task: train                   # or predict, with each party's model.shares as its input `model`

data:
  owners: {owners!s:19} # all parties; each brings a table, as its input `train`
  split: columns              # the same people, other features
  id: patient                 # optional: the column that rows are matched by
  label: malignant            # whoever has it is the guest; its distinct values become public
  holdout: 0.2                # the part kept for the metrics; or each owner gives an input `test`

model:
  kind: split                 # enough by itself; these lines would set other networks
  # bottom: [{{linear: 32}}, relu, {{linear: 4}}]   # each party's own; or by party, as `bottoms`
  # interactive: {{size: 8, activation: relu, dropout: 0.1}}
  # top: [{{linear: 1}}]        # the guest's last layers

train:
  epochs: 3
  batch_size: 64
  optimizer: adam             # adam or sgd, for the bottom and top networks
  learning_rate: 0.01
  # selective: 0.5            # only this part of each batch, the hardest, goes backward
  seed: 0                     # fixes the batch order and the holdout, and nothing secret

reveal:                       # who learns what; the job is refused without the first two
  labels: {hosts!s:19} # the hosts learn each training row's label, from its gradient
  activations: [0]            # the guest learns a linear image of each row's activations
  metrics: [0, 1]
"""
_LAB_COLUMNS = range(11, 31)  # of the example table

_SOURCES = {
    None: "",
    "dealer": """\
preprocessing: dealer         # or ot, which is slower and needs no dealer
dealer: {dealer}                     # a listed party with no data, started like the rest
""",
    "ot": """\
preprocessing: ot             # no third party; `mpcnet offline` does this slow part ahead
""",
}

_PARTY = """\
# Private to party {id} ({name}). Relative paths start at this file's folder.
id: {id}

# This example's keys were all made in one place. For a real study, each party runs
# `mpcnet keygen --id N` on its own host, and hands the others its certificate alone.
key: certs/party{id}.key

# Where to listen, if that differs from the address that the others dial:
# listen: 0.0.0.0:{port}

# Everyone in the study, the same in every party's file.
parties:
{roster}

{inputs}

output: out/party{id}            # an earlier run's files move to earlier/N in there
timeout: 60                   # seconds to wait for an absent or silent peer
"""

_INPUTS = """\
inputs:                       # the job's names for this party's own files
  train: data/{name}.csv"""


def write_study(
    folder: Path, parties: int | None, protocol: str, preprocessing: str | None
) -> list[str]:
    """Write the study, or nothing if one of its files exists. Return the parties' names."""
    if protocol not in FOR_JOBS:
        raise ConfigError(f"--protocol is {listed(FOR_JOBS)}, not {protocol!r}")
    spec = PROTOCOLS[protocol]
    preprocessing = preprocessing or spec.usual_preprocessing
    if parties is None:
        parties = spec.usual_parties
    if not spec.shares:
        if preprocessing:
            raise ConfigError(f"{protocol} uses no preprocessing; leave it out, or use additive")
        if not 2 <= parties <= 1 + len(_LAB_COLUMNS):
            most = 1 + len(_LAB_COLUMNS)
            raise ConfigError(f"{protocol}'s example has 2 to {most} parties, not {parties}")
        owners = names = ["clinic", "lab", *(f"lab{party}" for party in range(2, parties))]
        job = _SPLIT_JOB.format(owners=list(range(parties)), hosts=list(range(1, parties)))
    else:
        check_protocol(protocol, preprocessing, parties)
        helpers = ["helper"] if parties == 3 else [f"helper{party}" for party in range(2, parties)]
        owners = ["clinic", "lab"]
        names = [*owners, *helpers] + ["dealer"] * (preprocessing == "dealer")
        job = _JOB.format(protocol=protocol, source=_SOURCES[preprocessing].format(dealer=parties))
    texts = {"job.yaml": job} | _party_files(names, owners) | _example_data(owners[1:])
    identities = [identity_paths(folder, party) for party in range(len(names))]
    for path in [*(folder / name for name in texts), *(p for pair in identities for p in pair)]:
        if os.path.lexists(path):
            raise ConfigError(f"{path} exists, and init never overwrites; choose another folder")
    try:
        for name, text in texts.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with (folder / name).open("x", encoding="utf-8") as file:
                file.write(text)
    except OSError as error:
        raise OutputError(
            f"cannot write {error.filename or folder}: {error.strerror}; choose another folder"
        ) from None
    for party, paths in enumerate(identities):
        identity.generate(party, *paths)
    return names


def explain_leaks(names: list[str]) -> str:
    """What the keys of the example's `reveal` allow under paillier."""
    guest, *hosts = (f"party {party} ({name})" for party, name in enumerate(names))
    return (
        "Under paillier the parties learn of each other's data, and job.yaml allows it:\n"
        f"  reveal.labels: each host learns the training rows' labels: {', '.join(hosts)}.\n"
        "  reveal.activations: the guest learns the hosts' activations for each row, and so which "
        f"rows are alike: {guest}.\n{WITHOUT_LEAKS}."
    )


def identity_paths(folder: Path, party: int) -> tuple[Path, Path]:
    """The usual places of a party's key and certificate."""
    return folder / f"certs/party{party}.key", folder / f"certs/party{party}.pem"


def _party_files(names: list[str], owners: list[str]) -> dict[str, str]:
    ports = _free_ports(len(names))
    roster = "\n".join(
        f'  - {{id: {party}, name: {name}, address: "{LOOPBACK}:{ports[party]}", '
        f"certificate: certs/party{party}.pem}}"
        for party, name in enumerate(names)
    )
    files = {}
    for party, name in enumerate(names):
        inputs = _INPUTS.format(name=name) if name in owners else "# This party brings no data."
        files[f"party{party}.yaml"] = _PARTY.format(
            id=party, name=name, port=ports[party], roster=roster, inputs=inputs
        )
    return files


def _example_data(labs: list[str]) -> dict[str, str]:
    """All have the id. The clinic has ten features and the label; the labs share twenty more."""
    example = resources.files("mpcnet.runtime") / "example"
    rows = [line.split(",") for line in (example / "breast_cancer.csv").read_text().splitlines()]
    columns = {"clinic": [*range(_LAB_COLUMNS.start), -1]}
    columns |= {lab: [0, *_LAB_COLUMNS[at :: len(labs)]] for at, lab in enumerate(labs)}
    tables = {
        f"data/{name}.csv": "".join(",".join(row[at] for at in places) + "\n" for row in rows)
        for name, places in columns.items()
    }
    return tables | {"data/README.md": (example / "README.md").read_text(encoding="utf-8")}


def _free_ports(count: int) -> list[int]:
    ports: list[int] = []
    for port in random.SystemRandom().sample(_PORTS, 1000):
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.bind((LOOPBACK, port))
            ports.append(port)
        if len(ports) == count:
            return ports
    raise ConfigError(f"found no {count} free ports on {LOOPBACK}; check the loopback interface")
