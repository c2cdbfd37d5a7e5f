"""`mpcnet verify`. Nothing is printed until every check has passed."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from mpcnet.cli.display import say
from mpcnet.cli.flags import JOB, Config, Json, option, party_file
from mpcnet.cli.log import printable
from mpcnet.errors import ConfigError

_RUNS = {"train": "a training", "predict": "a prediction", "audit": "an audit"}
_SHOWN = 4  # arrays of a commitment


def verify(
    receipt: Annotated[
        Path, typer.Argument(metavar="RECEIPT", help="A receipt.json, or an owner's commitment.")
    ],
    roster: Annotated[
        list[Path] | None,
        option(
            "PATH",
            "Who must have signed: a party file, a certificate, or a folder of certificates. "
            "May be repeated.",
        ),
    ] = None,
    job: Annotated[
        Path | None, option("FILE", "The job that must have run.  [with --id: job.yaml]")
    ] = None,
    given: Annotated[
        list[Path] | None,
        option(
            "PATH",
            "A linked receipt, an opening, a folder of those, or a commitment that must have "
            "been used. May be repeated.",
            "--with",
        ),
    ] = None,
    model: Annotated[Path | None, option("FILE", "Check the file of a revealed model.")] = None,
    predictions: Annotated[Path | None, option("FILE", "Check a predictions.csv.")] = None,
    party: Annotated[
        int | None, option("N", "Check this party's own inputs.", "--id", min=0)
    ] = None,
    config: Config = None,
    inputs: Annotated[
        list[str] | None,
        option(
            "NAME=FILE",
            "With --id, check this file in place of the party file's. May be repeated.",
            "--input",
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Check a receipt, and files against it. No party need be running."""
    from mpcnet.tasks.verify.verifying import Request, examine

    if party is None and (config or inputs):
        raise ConfigError(f"{'--config' if config else '--input'} needs --id; give the party's id")
    others = {
        name: Path(file) for name, _, file in (x.partition("=") for x in inputs or ()) if file
    }
    if len(others) < len(inputs or ()):
        raise ConfigError("write each --input once, as NAME=FILE, such as train=old/clinic.csv")
    if party is not None:
        config, job = party_file(party, config), job or JOB
    request = Request(roster or [], job, given or [], model, predictions, party, config, others)
    findings = examine(receipt, request)
    say(json.dumps(findings, indent=2) if as_json else "\n".join(_lines(findings)))


def _lines(found: dict[str, Any]) -> Iterator[str]:
    if found["task"] is None:
        yield f"{printable(found['file'])} is intact. It is an owner's commitment to an input."
    else:
        run = _RUNS.get(found["task"], f"a {printable(found['task'])}")
        protocol = printable(found["protocol"])
        yield f"{printable(found['file'])} is intact. It is the receipt of {run} under {protocol}."
        yield f"Its digest is {found['digest']}."
    if found["protocol"] == "emulated":
        yield "This run was EMULATED: it protected nothing, and every party saw all the data."
    yield from _section("Signed by", _signers(found["roster"]))
    yield from _section("Inputs", _commitments(found["inputs"], found))
    yield from _section("Results", _commitments(found["outputs"], found))
    yield from _section("Links", _links(found))
    yield from _section("Checked", map(printable, found["checked"]))
    yield from _section("Not checked", map(printable, found["unchecked"]))


def _section(title: str, lines: Iterator[str]) -> Iterator[str]:
    if indented := [f"  {line}" for line in lines]:
        yield from ["", f"{title}:", *indented]


def _signers(roster: list[dict[str, Any]]) -> Iterator[str]:
    for party in roster:
        if party["signed"]:
            yield from [_party(party), f"  {party['fingerprint']}"]
        else:
            yield f"not by {_party(party)}, which as the dealer only made correlated randomness"


def _party(party: dict[str, Any]) -> str:
    return f"party {party['id']}" + (f" ({printable(party['name'])})" if party["name"] else "")


def _commitments(records: list[dict[str, Any]], found: dict[str, Any]) -> Iterator[str]:
    names = {party["id"]: _party(party) for party in found["roster"]}
    for record in records:
        whose = ", kept secret"
        if record["owner"] is not None:
            whose = f" of {names[record['owner']]}"
        elif record["to"]:
            whose = f", opened to {', '.join(names[party] for party in record['to'])}"
        shapes = [
            f"{printable(name)[:60]} {'×'.join(map(str, shape)) or 1}"
            for name, shape in list(record["shapes"].items())[:_SHOWN]
        ]
        more = f", and {rest:,} more" if (rest := len(record["shapes"]) - len(shapes)) else ""
        yield f"{printable(record['name'])}{whose}"
        yield f"  {record['digest']}"
        yield f"  {record['values']:,} values: {', '.join(shapes)}{more}"


def _links(found: dict[str, Any]) -> Iterator[str]:
    for name, link in found["links"].items():
        yield f"{name} {link['digest']}"
        if receipt := link["receipt"]:
            renewed = [party for party in receipt["roster"] if party not in found["roster"]]
            further = [record for record in receipt["inputs"] if record not in found["inputs"]]
            for line in _commitments(further, receipt):
                yield f"  {line}" if line.startswith(" ") else f"  its input {line}"
            for party in (party for party in renewed if party["signed"]):
                yield from [f"  then signed by {_party(party)}", f"    {party['fingerprint']}"]
