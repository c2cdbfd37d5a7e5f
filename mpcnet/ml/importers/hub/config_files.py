"""The small files beside a model's weights, and the packages that put them to use."""

import json
from importlib import import_module
from pathlib import Path
from typing import Any

from mpcnet.errors import ConfigError, InputError

MAX_BYTES = 64 << 20


def needs(module: str) -> Any:
    try:
        return import_module(module)
    except ImportError:
        raise ConfigError(
            "texts and images need further packages; install them with pip install 'mpcnet[hub]'"
        ) from None


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is over the limit of {MAX_BYTES >> 20} MiB; is it right?")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check the folder") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from None


def read_json(path: Path) -> dict[str, Any]:
    """The object in a file, or an empty one if there is no such file."""
    try:
        content = json.loads(read_text(path)) if path.is_file() else {}
    except (ValueError, RecursionError):
        content = None
    if not isinstance(content, dict):
        raise InputError(f"{path} does not hold a JSON object; fetch or save it again")
    return content
