"""The commands and their flags. Each imports what it needs when it runs, to start quickly."""

import contextlib
import itertools
import shlex
from pathlib import Path
from typing import Annotated

import typer

from mpcnet.cli.bench import bench
from mpcnet.cli.check import check
from mpcnet.cli.commit import commit
from mpcnet.cli.display import Display, say
from mpcnet.cli.flags import PARTIES_HELP, Config, Id, JobFile, Logging, NoStock, Restart, described
from mpcnet.cli.offline import offline, summarize_stocks
from mpcnet.cli.plan import plan
from mpcnet.cli.summary import summarize
from mpcnet.cli.verify import verify
from mpcnet.config.protocols import DEFAULT, FOR_JOBS, PROTOCOLS
from mpcnet.errors import ConfigError, OutputError
from mpcnet.version import VERSION

_NO_DEALER = "The dealer is not needed: the other parties have a stock of material to run from."
_PROTOCOLS = f"{described(FOR_JOBS)}."

# Typer's own tracebacks can show local variables, and those can hold secrets.
app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(asked: bool) -> None:
    if asked:
        say(f"mpcnet {VERSION}")
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Train and run models on joint data without showing it to each other."""


@app.command()
def demo(
    protocol: Annotated[
        str, typer.Option(metavar="P", help=_PROTOCOLS, show_default=False)
    ] = DEFAULT,
) -> None:
    """Train on a real table, with a process for each party, in a fresh folder."""
    from mpcnet.runtime.template import write_study

    folder = _fresh_folder("mpcnet-demo")
    try:
        names = write_study(folder, None, protocol, None)
    except ConfigError:
        with contextlib.suppress(OSError):
            folder.rmdir()
        raise
    others = f"{len(names) - 2} helpers that have" if names[3:] else f"a {names[-1]} that has"
    helped = f", with {others} no data" if names[2:] else ""
    secrecy = (
        "the lab learns the labels, and the clinic the lab's activations"
        if not PROTOCOLS[protocol].shares
        else "no party sees another's values"
    )
    say(
        "A clinic and a lab hold different columns on the same patients. They train one model\n"
        f"under {protocol}{helped}, and {secrecy}.\n"
        "Data: Breast Cancer Wisconsin (Diagnostic), by Wolberg, Street and Mangasarian, CC BY 4.0."
    )
    local(folder)
    say(f"To try another job, edit {folder / 'job.yaml'} and run: mpcnet local {folder}")


@app.command()
def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where to write the study.")],
    parties: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            help=PARTIES_HELP,
        ),
    ] = None,
    protocol: Annotated[
        str | None,
        typer.Option(metavar="P", help=_PROTOCOLS),
    ] = None,
    preprocessing: Annotated[
        str | None,
        typer.Option(
            metavar="S", help="For additive: dealer (the default; it adds a party) or ot."
        ),
    ] = None,
) -> None:
    """Write a working study, commented as the template for a real one."""
    from mpcnet.runtime.template import explain_leaks, write_study

    if protocol is None:
        protocol = "additive" if preprocessing else DEFAULT
    names = write_study(folder, parties, protocol, preprocessing)
    roster = ", ".join(f"party {party} ({name})" for party, name in enumerate(names))
    say(f"Wrote a study under {protocol} to {folder}: {roster}.")
    if "dealer" in names:
        say("It uses `preprocessing: dealer`: safe only if the dealer colludes with nobody.")
    if not PROTOCOLS[protocol].shares:
        say(explain_leaks(names))
    say(f"Run it with: mpcnet local {shlex.quote(str(folder))}")


@app.command()
def keygen(
    party: Id,
    config: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write to the paths in this party file, not to certs/."),
    ] = None,
    job: Annotated[Path | None, typer.Option(hidden=True)] = None,  # keys depend on no job
) -> None:
    """Make this party's key and certificate. Never overwrites."""
    from mpcnet.config.party_file import load_party
    from mpcnet.net import identity
    from mpcnet.runtime.template import identity_paths

    key, certificate = identity_paths(Path(), party)
    if config is not None:
        own = load_party(config, party)
        key, certificate = own.key, own.parties[party].certificate
    identity.generate(party, key, certificate)
    say(f"Wrote {key}. Keep it on this host.")
    say(f"Wrote {certificate}. Hand it to the others, and confirm its fingerprint another way:")
    say(identity.fingerprint(identity.read_certificate(certificate)))


@app.command("party")
def one_party(
    party: Id,
    config: Config = None,
    job: JobFile = Path("job.yaml"),
    no_stock: NoStock = False,
    restart: Restart = False,
    log: Logging = None,
) -> None:
    """Run one party. The parties may start in any order."""
    from mpcnet.runtime.runner import run_party

    with Display(party, log) as display:
        config = config or Path(f"party{party}.yaml")
        finished = run_party(party, config, job, display, use_stock=not no_stock, restart=restart)
        display.done([_NO_DEALER] if finished is None else summarize({f"party {party}": finished}))


@app.command()
def local(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The study's folder.")] = Path(),
    network: Annotated[
        str, typer.Option(metavar="LINK", help="loopback, lan, wan, or a link such as 80ms,50mbit.")
    ] = "loopback",
    emulate: Annotated[
        bool, typer.Option("--emulate", help="Run the same arithmetic without cryptography.")
    ] = False,
    offline: Annotated[
        bool, typer.Option("--offline", help="Only make and store the material, for a later run.")
    ] = False,
    no_stock: NoStock = False,
    restart: Restart = False,
    log: Logging = None,
) -> None:
    """Run every party of a study as its own process on this machine."""
    from mpcnet.runtime.study import offline_study, run_study

    with Display(None, log) as display:
        if offline and (emulate or no_stock):
            other = "--emulate" if emulate else "--no-stock"
            raise ConfigError(f"--offline makes a stock, and {other} uses none; give one of them")
        if offline:
            display.done(summarize_stocks(offline_study(folder, display, network=network)))
            return
        finished = run_study(
            folder,
            display,
            network=network,
            emulate=emulate,
            use_stock=not no_stock,
            restart=restart,
        )
        display.done(summarize(finished))


app.command()(check)
app.command()(offline)
app.command()(plan)
app.command()(bench)
app.command()(commit)
app.command()(verify)


def _fresh_folder(stem: str) -> Path:
    numbers = itertools.count(2)
    folder = Path(stem)
    while True:
        try:
            folder.mkdir()
            return folder
        except FileExistsError:
            folder = Path(f"{stem}-{next(numbers)}")
        except OSError as error:
            raise OutputError(
                f"cannot make {folder} here: {error.strerror}; run the demo in a writable folder"
            ) from None
