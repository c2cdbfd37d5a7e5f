"""A receipt and the receipts that it links to. Any mismatch among them is an IntegrityError."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from mpcnet.commitments import receipts
from mpcnet.commitments.receipts import Commitment, Receipt, Statement
from mpcnet.commitments.records import Record
from mpcnet.commitments.store import read_opening
from mpcnet.config.tasks import TASKS
from mpcnet.data import arrays
from mpcnet.errors import InputError, IntegrityError
from mpcnet.net.control import printable

_TASKS = {"training": "train", "prediction": "predict"}


class Found(NamedTuple):
    """A receipt whose signatures hold, and the `link` that led to it, if any."""

    path: Path
    statement: Statement
    link: str | None = None

    @property
    def name(self) -> str:
        return f"the {self.link}'s receipt" if self.link else str(self.path)


@dataclass(frozen=True)
class Chain:
    """A receipt and its links, each of which is None if it was not found."""

    first: Found
    links: dict[str, Found | None]
    folders: list[Path]  # where files that are named by a digest may lie
    openings: list[Path]

    def __iter__(self) -> Iterator[Found]:
        return iter([self.first, *filter(None, self.links.values())])

    def of_task(self, task: str, purpose: object) -> Found:
        """The receipt of this task, which `purpose` is to be compared with."""
        for found in self:
            if found.statement.task == task:
                return found
        for link, digest in self.first.statement.links.items():
            if _TASKS[link] == task:
                name = f"{digest}.receipt.json"
                raise InputError(
                    f"{purpose} needs the {link}'s receipt, {name}; name it with --with"
                )
        raise IntegrityError(
            f"{purpose} belongs to `task: {task}`, and {self.first.path} stems from no such run"
        )


def read(path: Path) -> Receipt | Commitment:
    return receipts.decode_either(arrays.read_bytes(path, receipts.MAX_BYTES + 1), path)


def follow(first: Found, given: Sequence[Path], store: Path | None) -> tuple[Chain, list[str]]:
    """Find and check the links. `given` are folders, receipts, commitments and openings.

    Also says, in words, which commitments were found in the receipts.
    """
    folders = [path for path in given if path.is_dir()]
    openings = [path for path in given if path.suffix == ".opening" and path not in folders]
    files = {path: read(path) for path in given if path not in (*folders, *openings)}
    here = first.path.parent
    output = here.absolute().parents[1] if here.absolute().parent.name == "earlier" else here
    stores = [folder / "commitments" for folder in (*folders, output)]
    folders += [here, *stores, *([store] if store else [])]
    named = {
        x.digest: Found(path, x.statement) for path, x in files.items() if isinstance(x, Receipt)
    }
    links: dict[str, Found | None] = {}
    for link, digest in first.statement.links.items():
        found = named.pop(digest, None) or _look_up(digest, folders)
        links[link] = found and found._replace(link=link)
    for other in named.values():
        raise IntegrityError(f"{other.path} is not a receipt that {first.path} links to")
    chain = Chain(first, links, folders, openings)
    _check_links(chain)
    records = [record for each in chain for record in _records(each.statement)]
    for path in (path for path in openings if read_opening(path).record not in records):
        raise IntegrityError(f"{path} opens no commitment of {first.path}{_hint(chain)}")
    used = [_use(chain, path, x) for path, x in files.items() if isinstance(x, Commitment)]
    return chain, used


def _records(statement: Statement) -> list[Record]:
    return [*(signed.record for signed in statement.inputs), *statement.outputs]


def _look_up(digest: str, folders: Sequence[Path]) -> Found | None:
    for path in filter(os.path.lexists, (x / f"{digest}.receipt.json" for x in folders)):
        receipt = read(path)
        if not isinstance(receipt, Receipt) or receipt.digest != digest:
            raise IntegrityError(f"{path} is not the receipt that its name says; restore it")
        return Found(path, receipt.statement)
    return None


def _check_links(chain: Chain) -> None:
    later = chain.first.statement
    for link, found in chain.links.items():
        if found is not None and (problem := _misfit(later, link, found.statement)):
            raise IntegrityError(
                f"{chain.first.path} links to {found.path} as its {link}, but {problem}; do not "
                "trust it"
            )
    if (task := TASKS.get(later.task)) and task.audits and all(chain.links.values()):
        earlier = {x.record.digest for found in list(chain)[1:] for x in found.statement.inputs}
        if any(x.record.digest not in earlier for x in later.inputs):
            raise IntegrityError(
                f"{chain.first.path} has an input that neither its training nor its prediction "
                "had; do not trust it"
            )


def _misfit(later: Statement, link: str, earlier: Statement) -> str | None:
    made = {record.digest: record.what for record in earlier.outputs}
    if earlier.task != _TASKS[link]:
        return "that is of another task"
    if (earlier.signers, earlier.protocol) != (later.signers, later.protocol):
        return "that has other parties or another protocol"
    if link == "training":
        return None if made.get(str(later.facts.get("model"))) == "model" else "used another model"
    if earlier.links.get("training") != later.links.get("training"):
        return "that stems from another training"
    recalled = later.facts.get("recalled", [])
    same = isinstance(recalled, list) and all(str(digest) in made for digest in recalled)
    return None if same else "used other predictions"


def _use(chain: Chain, path: Path, commitment: Commitment) -> str:
    for found in chain:
        if any(x.record.digest == commitment.record.digest for x in found.statement.inputs):
            name = input_name(commitment.record)
            return f"{path} is the commitment to {name} in {found.name}"
    raise IntegrityError(f"{path} is not among the inputs of {chain.first.path}{_hint(chain)}")


def _hint(chain: Chain) -> str:
    absent = [link for link, found in chain.links.items() if found is None]
    return f"; if it is of the {absent[0]}, name that receipt with --with too" if absent else ""


def input_name(record: Record) -> str:
    return f"input {printable(record.what)!r} of party {record.holders[0]}"


def recipients(record: Record) -> list[int]:
    """Those to whom a result was revealed."""
    to = record.about.get("to")
    return [party for party in record.holders if isinstance(to, list) and party in to]
