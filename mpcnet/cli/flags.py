"""Flags that several commands take."""

import enum
from pathlib import Path
from typing import Annotated

import typer

from mpcnet.config.protocols import DEFAULT, PROTOCOLS, listed


class LogFormat(enum.StrEnum):
    TEXT = "text"
    JSON = "json"


Id = Annotated[int, typer.Option("--id", metavar="N", min=0, help="This party's id.")]
Config = Annotated[
    Path | None, typer.Option(metavar="FILE", help="The party file.  [default: partyN.yaml]")
]
JobFile = Annotated[Path, typer.Option(metavar="FILE", help="The job file.")]
NoStock = Annotated[
    bool, typer.Option("--no-stock", help="Make material on the fly, and leave any stock unused.")
]
Restart = Annotated[bool, typer.Option("--restart", help="Start over, and not from a checkpoint.")]
Logging = Annotated[
    LogFormat | None,
    typer.Option("--log", help="Log lines of this kind.  [default: text; a bar on a terminal]"),
]

_EXACT = "; ".join(f"{name}: {spec.parties}" for name, spec in PROTOCOLS.items() if spec.parties)
PARTIES_HELP = f"How many parties compute.  [default: 2; {_EXACT}]"


def described(protocols: list[str]) -> str:
    """The protocols' names for a help text."""
    return listed([name + " (the default)" * (name == DEFAULT) for name in protocols])
