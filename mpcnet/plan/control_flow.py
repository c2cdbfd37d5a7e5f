"""Finds and describes where a program's control flow may depend on a value that it opens."""

import ast
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from importlib.machinery import PathFinder
from importlib.util import resolve_name
from pathlib import Path

from mpcnet.config.job_file import Job
from mpcnet.plan import taint
from mpcnet.plan.taint import Module, Place
from mpcnet.tasks.program import is_users_file

_NAMED = 5  # lines in a sentence


def places(job: Job) -> list[Place]:
    """The lines at which an opened value may decide what follows. A built-in task has none."""
    if (program := job.program) is None:
        return []
    read = cache(_read)

    def find(name: str, package: str) -> Module | None:
        with suppress(ImportError):
            return read(resolve_name(name, package))
        return None

    try:
        main = Module(program.file.name, "", ast.parse(program.source))
        return taint.steering(main, program.function, find)
    except RecursionError:  # too deeply nested to follow, so nothing is ruled out
        return [Place(program.file.name, 1)]


def _read(name: str) -> Module | None:
    """Parse a module that is the user's own or that reveals anything, without importing it."""
    if name.partition(".")[0] in sys.stdlib_module_names:
        return None
    spec = getattr(sys.modules.get(name), "__spec__", None)
    if spec is None and "." not in name:
        spec = PathFinder.find_spec(name)
    if spec is None or not (file := spec.origin or "").endswith(".py"):
        return None
    with suppress(OSError, SyntaxError, ValueError):
        source = Path(file).read_bytes()
        if is_users_file(file) or b".reveal(" in source:
            return Module(Path(file).name, spec.parent or "", ast.parse(source))
    return None


def cause(found: Sequence[Place]) -> str:
    """The start of a sentence about these lines."""
    lines = [f"{file}:{line}" for file, line in found[:_NAMED]]
    if len(found) > _NAMED:
        lines.append(f"and {len(found) - _NAMED:,} more")
    return f"a value that the program opens can decide what it does next ({', '.join(lines)})"
