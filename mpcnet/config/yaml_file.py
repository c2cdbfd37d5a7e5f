"""Reads a YAML file into a pydantic model, and words its faults.

Every scalar but null reaches the model as the text that was typed, and the field's type says what
it means. So `1e-3` is a number, `010` is ten, and `no` or `007` can name a column. No tag builds
an object, and no message quotes a line of the file, which may be a private key named by mistake.
"""

import difflib
import re
import typing
from collections.abc import Collection, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

import yaml
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ModelWrapValidatorHandler,
    PrivateAttr,
    ValidationError,
    ValidationInfo,
    model_validator,
)
from pydantic_core import ErrorDetails

from mpcnet.errors import ConfigError

MAX_BYTES = 256 * 1024
MAX_DEPTH = 20
MAX_VALUES = 50_000  # counted with every alias written out

Key = tuple[str | int, ...]

_ODD_SPACE = "[\u00a0\u2000-\u200b\u202f\u205f\u2060\u3000]"  # as pasted from a page or a chat
_TAGS = {
    f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null", "seq", "map")
}
_EXPECTED = {
    "bool_parsing": "true or false",
    "bool_type": "true or false",
    "dict_type": "a set of `key: value` pairs",
    "finite_number": "a finite number",
    "float_parsing": "a number, such as 0.2",
    "float_type": "a number, such as 0.2",
    "greater_than": "more than {gt:g}",
    "greater_than_equal": "at least {ge}",
    "int_parsing": "a whole number",
    "int_parsing_size": "a smaller number",
    "int_type": "a whole number",
    "less_than": "less than {lt:g}",
    "less_than_equal": "at most {le}",
    "model_type": "a set of `key: value` pairs",
    "string_too_long": "at most {max_length} characters long",
    "string_too_short": "filled in",
    "string_type": "text",
    "too_long": "a list of at most {max_length}",
    "too_short": "a list of at least {min_length}",
    "tuple_type": "a list",
}


class Fault(ValueError):
    """Raised by a section's validator to blame `key`, which is relative to that section."""

    def __init__(self, key: Key, problem: str) -> None:
        super().__init__(problem)
        self.key = key


class Section(BaseModel):
    """A mapping with fixed keys. A key that is left without a value counts as absent."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        str_strip_whitespace=True,
        defer_build=True,
    )

    @model_validator(mode="wrap")
    @classmethod
    def _known_keys(cls, given: object, validate: ModelWrapValidatorHandler[Self]) -> Self:
        if not isinstance(given, dict):
            return validate(given)
        known = list(cls.model_fields)
        for key in (key for key in given if key not in known):
            raise Fault((key,), f"unknown key; {suggest(key, known)}")
        return validate({key: value for key, value in given.items() if value is not None})


class Document(Section):
    """The top of a file. It knows where each key stands, for faults that are found later."""

    _path: Path = PrivateAttr()
    _lines: Mapping[Key, int] = PrivateAttr()

    @property
    def path(self) -> Path:
        return self._path

    def error(self, key: Key, problem: str) -> ConfigError:
        """An error that names this file, the key and its line."""
        return _error(self._path, self._lines, key, problem)


def one_of(choices: Any) -> BeforeValidator:
    """Matches a word of a `Literal` or a table, in any letter case."""
    words = typing.get_args(choices) or choices

    def match(given: object) -> str:
        if not isinstance(given, str):
            raise ValueError(f"must be one of {', '.join(words)}")
        word = given.strip().lower()
        if word not in words:
            raise ValueError(f"unknown value; {suggest(word, [*words])}")
        return word

    return BeforeValidator(match)


def choices_in(table: Collection[str]) -> Any:
    """Gives a field's JSON schema the names in a table, as a `Literal` would."""
    return Field(json_schema_extra=lambda schema: schema.update(enum=[*table]))


def each_once(items: tuple[Any, ...], problem: str = "has an entry twice") -> tuple[Any, ...]:
    if len(set(items)) < len(items):
        raise ValueError(f"{problem}; list each once")
    return items


def resolve(given: object, info: ValidationInfo) -> Path:
    """A path as it is meant in the file being read: `~` is home, and the rest is relative to it."""
    if not isinstance(given, str) or not given.strip() or "\0" in given:
        raise ValueError("must be a path")
    assert info.context is not None
    folder: Path = info.context["folder"]
    try:
        return folder / Path(given).expanduser()
    except RuntimeError:
        raise ValueError("starts with ~ but names no home folder; write the path in full") from None


ONE_OR_MORE = BeforeValidator(lambda given: [given] if isinstance(given, str) else given)
LocalPath = Annotated[Path, BeforeValidator(resolve)]
PartyId = Annotated[int, Field(ge=0, le=9999)]

D = TypeVar("D", bound=Document)


def load(path: Path, model: type[D]) -> D:
    """Reads and validates a file. Any fault is a ConfigError that names the first one."""
    tree = _Tree(path)
    values = tree.read()
    try:
        document = model.model_validate(values, context={"folder": path.absolute().parent})
    except ValidationError as invalid:
        raise _error(path, tree.lines, *_explain(invalid.errors()[0])) from None
    document._path, document._lines = path, tree.lines
    return document


def read_bytes(path: Path, limit: int) -> bytes:
    """The content of a small file; a ValueError says why there is none."""
    try:
        with path.open("rb") as file:
            content = file.read(limit + 1)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}; check the path") from None
    if len(content) > limit:
        raise ValueError(
            f"{path} is over the limit of {limit // 1024:,} KiB; is it the right file?"
        )
    return content


class _Tree:
    """Turns a file into dicts, lists and strings, within the limits, noting each key's line."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.lines: dict[Key, int] = {}
        self.count = 0
        self._error = partial(_error, path, self.lines)

    def read(self) -> dict[str, object]:
        try:
            content = read_bytes(self.path, MAX_BYTES)
        except ValueError as error:
            raise ConfigError(str(error)) from None
        try:
            self._scan(content)
            root = yaml.compose(content, yaml.SafeLoader)
        except yaml.MarkedYAMLError as error:
            raise self._syntax_error(error, content) from None
        except (yaml.YAMLError, ValueError, OverflowError):  # the last two: escapes past Unicode
            raise self._error((), "is not plain UTF-8 text; save it as UTF-8") from None
        values = None if root is None else self._convert(root, ())
        if not isinstance(values, dict):
            raise self._error((), "holds no settings; write them as `key: value`, one to a line")
        return values

    def _scan(self, content: bytes) -> None:
        """Refuses tags, and deep nesting before the composer recurses into it."""
        depth = 0
        for event in yaml.parse(content, yaml.SafeLoader):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            assert event.start_mark is not None
            where = f"{self.path}, line {event.start_mark.line + 1}"
            if depth > MAX_DEPTH:
                raise ConfigError(f"{where}: nested more than {MAX_DEPTH} deep")
            if getattr(event, "tag", None) not in (None, *_TAGS):
                raise ConfigError(f"{where}: tags are not read; quote a value that starts with !")

    def _convert(self, node: yaml.Node, key: Key) -> object:
        self.count += 1
        if len(key) > MAX_DEPTH:
            raise self._error(key[:1], f"nested more than {MAX_DEPTH} deep through its aliases")
        if self.count > MAX_VALUES:
            raise self._error((), f"holds more than {MAX_VALUES:,} values, aliases written out")
        if isinstance(node, yaml.ScalarNode):
            if node.style is None and re.match(rf"[\w.]+:{_ODD_SPACE}|-{_ODD_SPACE}", node.value):
                raise self._odd_space(node)
            return None if node.tag.endswith(":null") else node.value
        if isinstance(node, yaml.SequenceNode):
            for index, item in enumerate(node.value):
                self.lines[*key, index] = item.start_mark.line + 1
            return [self._convert(item, (*key, index)) for index, item in enumerate(node.value)]
        values: dict[str, object] = {}
        for name, value in node.value:
            if not isinstance(name, yaml.ScalarNode):
                raise self._error(key, "has a list or mapping where a key belongs")
            if name.style is None and re.search(rf"(^|:){_ODD_SPACE}|{_ODD_SPACE}$", name.value):
                raise self._odd_space(name)
            inner = (*key, name.value)
            first = self.lines.get(inner)
            self.lines[inner] = name.start_mark.line + 1
            if first is not None:
                raise self._error(inner, f"is also set on line {first}; keep one of the two")
            values[name.value] = self._convert(value, inner)
        return values

    def _odd_space(self, node: yaml.Node) -> ConfigError:
        """YAML reads an unusual space as a letter, which breaks a key or an indentation."""
        return ConfigError(
            f"{self.path}, line {node.start_mark.line + 1}: a no-break or other special space "
            "stands by a key; replace the file's no-break spaces with plain ones"
        )

    def _syntax_error(self, error: yaml.MarkedYAMLError, content: bytes) -> ConfigError:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = error.problem or ""
        if "'\\t'" in problem:
            advice = "YAML allows no tab here; use spaces"
        elif "another document" in problem:
            advice = "a second YAML document starts here; remove the `---`"
        else:
            advice = f"not valid YAML ({problem[:80]}); check indentation, brackets and quotes"
            if error.context_mark:
                advice += f" from line {error.context_mark.line + 1} on"
            if re.search(_ODD_SPACE, content.decode(errors="replace")):
                advice += ", and replace the file's no-break spaces with plain ones"
        return ConfigError(f"{self.path}{line}: {advice}")


def suggest(word: str, known: Iterable[str]) -> str:
    known = list(known)
    near = difflib.get_close_matches(word.lower()[:100], known, n=1)
    return f"did you mean {near[0]}?" if near else f"choose from {', '.join(known)}"


def _explain(details: ErrorDetails) -> tuple[Key, str]:
    key, context = details["loc"], details.get("ctx", {})
    if details["type"] == "value_error":
        cause = context["error"]
        return (*key, *(cause.key if isinstance(cause, Fault) else ())), str(cause)
    if details["type"] == "missing":
        return key, "is missing; add it"
    if details["type"] in _EXPECTED:
        return key, "must be " + _EXPECTED[details["type"]].format(**context)
    return key, details["msg"]


def _error(path: Path, lines: Mapping[Key, int], key: Key, problem: str) -> ConfigError:
    line = next((lines[key[:n]] for n in range(len(key), 0, -1) if key[:n] in lines), None)
    dotted = "".join(
        f"[{part}]" if isinstance(part, int) else f".{repr(part[:40])[1:-1]}" for part in key
    )
    where = f"{path}, line {line}" if line else str(path)
    return ConfigError(f"{where}: {dotted[1:]}: {problem}" if key else f"{where}: {problem}")
