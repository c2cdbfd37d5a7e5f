"""`task: program`: load a user's function, call it, and store what it returns."""

import contextlib
import inspect
import io
import os
import site
import sys
import sysconfig
import traceback
import zipfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from mpcnet.errors import ConfigError, Error, PeerError, ProgramError
from mpcnet.models.context import Outcome, RunContext
from mpcnet.tasks import tracebacks

if TYPE_CHECKING:
    from mpcnet.commitments.owner import Make
    from mpcnet.config.job_file import Job
    from mpcnet.config.party_file import PartyFile
    from mpcnet.data.own_data import OwnExamples

Program = Callable[[Any], Any]

_MODULE = "mpcnet_program"
_PACKAGE = os.path.join(Path(__file__).parents[1], "")


@dataclass(frozen=True, repr=False)
class Inputs:
    function: Program
    named: Mapping[str, Any]
    own: "OwnExamples | None" = None
    unknown: bool = False  # in a plan: the table is elsewhere, so it may have any column


def load(job: "Job", party_file: "PartyFile") -> Inputs:
    """Run the top level of the program's file, and read this party's inputs."""
    assert job.program is not None
    function = load_function(job.program.file, job.program.source, job.program.function)
    if job.data is None:
        return Inputs(function, _read(job, party_file))
    from mpcnet.data import columns

    return Inputs(function, _read(job, party_file), columns.read(job, party_file))


def named_inputs(job: "Job", file: "PartyFile") -> list[str]:
    """The inputs for `party.input`, which are all but an owner's table."""
    return [name for name in file.inputs if job.data is None or name not in job.task_spec.tables]


def _read(job: "Job", file: "PartyFile") -> dict[str, Any]:
    from mpcnet.data.arrays import read_input

    return {x: read_input(file.source(x), file.reading(x)) for x in named_inputs(job, file)}


def run(party: Any, job: "Job", inputs: Inputs, context: RunContext) -> Outcome:
    report = {}
    if job.data is not None:
        from mpcnet.tasks.program_tables import ProgramTables

        party.tables = ProgramTables(party, job, inputs.own, inputs.unknown, context.observer)
        report["rows"] = party.tables.rows
    with blaming_program():
        returned = inputs.function(party)
    return Outcome(result_files(returned), report)


def makers(job: "Job", party_file: "PartyFile", inputs: Inputs | None = None) -> dict[str, "Make"]:
    """None of the program's code is run."""
    import numpy as np

    from mpcnet.tasks.committed_inputs import of_named

    named = _read(job, party_file) if inputs is None else inputs.named
    return {
        name: of_named(job, name, source, party_file.bound(name))
        for name, source in named.items()
        if inputs is None or isinstance(source, np.ndarray)
    }


def load_function(file: Path, source: bytes, function: str) -> Program:
    """The named function of `source`, the very bytes whose hash the parties compare."""
    module = sys.modules[_MODULE] = ModuleType(_MODULE)
    module.__file__ = str(file)
    try:
        code = compile(source, file, "exec", dont_inherit=True)
    except (SyntaxError, ValueError) as error:
        line = f", line {error.lineno}" if isinstance(error, SyntaxError) and error.lineno else ""
        raise ProgramError(f"{file}{line}: this is not Python: {error.args[0]}") from None
    with blaming_program():
        exec(code, vars(module))
    found: Program | None = getattr(module, function, None)
    if found is None or not callable(found):
        raise ConfigError(f"{file} has no function {function!r}; correct `program` in the job file")
    check(found)
    return found


def check(program: object) -> None:
    """Refuse anything but a plain function that can be called with the party alone."""
    if not callable(program):
        raise ConfigError(f"the program must be a function, not {type(program).__name__}")
    name = getattr(program, "__name__", "the program")
    lazy = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)
    if any(is_lazy(program) for is_lazy in lazy):
        raise ProgramError(f"{name} must be a plain function, with no `async` and no `yield`")
    try:
        inspect.signature(program, follow_wrapped=False).bind(None)
    except (TypeError, ValueError):
        raise ProgramError(f"{name} must take one argument, the party") from None


@contextlib.contextmanager
def blaming_program() -> Iterator[None]:
    """Give what the user's code raises the user's file and line, and one of mpcnet's classes."""
    try:
        yield
    except PeerError:
        raise
    except Error as error:
        error.args = (f"{_place(error)}{error}",)
        error.trace = tracebacks.capture(error)
        raise
    except (Exception, SystemExit) as error:
        what = f"{type(error).__name__}: {error}".removesuffix(": ")
        failure = ProgramError(f"{_place(error)}{what}")
        failure.trace = tracebacks.capture(error)
        raise failure from error


def is_users_file(file: str) -> bool:
    """Whether code from `file` belongs to neither mpcnet, Python nor an installed package."""
    libraries = [
        _PACKAGE,
        sysconfig.get_path("stdlib"),
        site.getusersitepackages(),
        *site.getsitepackages(),
    ]
    return not file.startswith(("<frozen ", *(os.path.join(folder, "") for folder in libraries)))


def _place(error: BaseException) -> str:
    """The innermost line of the user's own code, or of an installed program, on `error`'s way."""
    place = ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        file = frame.f_code.co_filename
        if is_users_file(file) or not (place or file.startswith(_PACKAGE)):
            place = f"{file}, line {line}: "
    return place


def refuse_secret(value: object) -> None:
    """Raise if `value`, which is about to leave the run, is a secret tensor."""
    online = sys.modules.get("mpcnet.online")  # without it there are no tensors
    if online and isinstance(value, online.Tensor):
        raise ProgramError(
            "a secret tensor cannot leave its run: return `x.reveal()` or `x.reveal(to=...)`"
        )


def result_files(returned: object) -> dict[str, bytes]:
    """`result.npz`, unless nothing was returned. Arrays without a name get NumPy's: `arr_N`."""
    import numpy as np

    if isinstance(returned, Mapping):
        named = dict(returned)
    else:
        values = returned if isinstance(returned, tuple | list) else [returned]
        named = {f"arr_{index}": value for index, value in enumerate(values)}
    named = {name: value for name, value in named.items() if value is not None}
    if not named:
        return {}
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:  # np.savez would take "file" for its own argument
        for name, value in named.items():
            if not isinstance(name, str) or not name.isprintable() or set(name) & set("/\\"):
                raise ProgramError("the keys of a returned dict must be text without slashes")
            refuse_secret(value)
            try:
                with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                    np.lib.format.write_array(entry, np.asarray(value), allow_pickle=False)
            except (TypeError, ValueError, RuntimeError):
                raise ProgramError(
                    f"the program returned a {type(value).__name__} as {name!r}, which is no plain "
                    "array; return revealed arrays or numbers, alone or in a tuple, list or dict"
                ) from None
    return {"result.npz": buffer.getvalue()}
