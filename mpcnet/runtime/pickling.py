"""Pickles between `run_local` and its own children.

A function or class travels by name where the child can import it, and otherwise by value.
"""

import io
import marshal
import sys
import threading
from collections.abc import Collection
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from mpcnet.tasks.program import is_users_file, refuse_secret

_registry = threading.Lock()  # cloudpickle's list of modules to send by value is global


def dumps(value: object, by_value: Collection[str] = ()) -> bytes:
    """Pickle `value`. The user's modules named in `by_value` need not be imported to load it."""
    buffer = io.BytesIO()
    pickler = _Pickler(buffer, by_value)
    with _registry:
        try:
            pickler.dump(value)
        finally:
            for module in pickler.registered:
                cloudpickle.unregister_pickle_by_value(module)
    return buffer.getvalue()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, by_value: Collection[str]) -> None:
        super().__init__(file)
        self.registered: list[ModuleType] = []
        self._by_value = by_value
        self._seen = set(cloudpickle.list_registry_pickle_by_value())

    def reducer_override(self, value: Any) -> Any:
        refuse_secret(value)
        if isinstance(value, CodeType):  # cloudpickle drops the file's name, which errors need
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, FunctionType | type):
            self._consider(value.__module__)
        elif isinstance(value, ModuleType):
            self._consider(value.__name__)
        return super().reducer_override(value)

    def _consider(self, name: str) -> None:
        if name in self._seen or name == "__main__":
            return
        self._seen.add(name)
        module = sys.modules.get(name)
        file = getattr(module, "__file__", None) or ""
        if module is None or not file.endswith(".py") or not is_users_file(file):
            return
        if name in self._by_value or not _importable(name, Path(file)):
            cloudpickle.register_pickle_by_value(module)
            self.registered.append(module)


def _importable(name: str, file: Path) -> bool:
    """Whether a fresh interpreter with this one's path would find the module at `file`."""
    top = name.partition(".")[0]
    for finder in sys.meta_path:
        if hasattr(finder, "find_spec") and (spec := finder.find_spec(top, None)):
            places = spec.submodule_search_locations or [spec.origin or ""]
            return any(file.resolve().is_relative_to(Path(place).resolve()) for place in places)
    return False
