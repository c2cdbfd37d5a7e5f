"""`mpcnet check`."""

import contextlib
import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from mpcnet.cli.display import say
from mpcnet.cli.flags import Config, Id, JobFile
from mpcnet.cli.log import printable


def check(
    party: Id,
    config: Config = None,
    job: JobFile = Path("job.yaml"),
    wait: Annotated[
        int | None,
        typer.Option(
            metavar="SECONDS",
            min=0,
            max=1_000_000,
            help="How long to wait for absent peers.  [default: the party file's timeout]",
        ),
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(
            metavar="SOURCE",
            help="The model's name, or a folder with its tokenizer, to measure this party's texts.",
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not lines.")] = False,
) -> None:
    """Check this party's files, data and certificates, and its links to the peers."""
    from mpcnet.runtime.check.checking import check_party
    from mpcnet.runtime.check.report import Report

    out = sys.stdout

    def show(level: str, subject: str, text: str) -> None:
        if not as_json:
            say(printable(f"{level:8} {subject}: {text}"), out)

    report = Report(party, show)
    with contextlib.redirect_stdout(sys.stderr):  # what a program's file prints as it loads
        check_party(party, config or Path(f"party{party}.yaml"), job, wait, report, model)
    say(json.dumps(report.document(), indent=2) if as_json else report.tally())
    if error := report.worst():
        raise error
