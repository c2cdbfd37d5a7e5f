"""What programs and scripts may rely on: commands, the files' keys, and Python's public names.

Each name has a list of terms. Those before a `*` keep their places, and the others just stay.
`python tests/support/interface.py` adds what is new to the record, and removes nothing.
"""

import inspect
import json
import pkgutil
import re
import typing
from pathlib import Path

import typer
from pydantic import BaseModel

import mpcnet
from mpcnet import linalg, ml
from mpcnet.cli.commands import app
from mpcnet.config.job_file import Job, Program
from mpcnet.config.layer_kinds import Layer
from mpcnet.config.party_file import PartyFile

RECORD = Path(__file__).parents[1] / "formats/fixtures/interface.json"

# No page shows these, and neither NumPy nor PyTorch has them.
INTERNAL = {
    *("assign", "deferred", "engine", "fixed", "is_view", "look_up", "node", "number", "pending"),
    "precise",
    *("snapshot", "view_through", "facts", "finish", "revealed", "outline", "skip"),
}
IN_EXAMPLES = [
    "mpcnet.data.arrays.read_input",
    "mpcnet.data.images.read_examples",
    "mpcnet.data.images.read_labels",
    "mpcnet.ml.training.shuffled",
]
MADE_BY_MPCNET = (mpcnet.Party, mpcnet.Tensor, mpcnet.Run, ml.optim.Optimizer)


def current(inherited=True):
    return dict(
        [
            *_commands(typer.main.get_command(app), "mpcnet"),
            *_keys(Job, "job file: "),
            *_keys(PartyFile, "party file: "),
            *_names(mpcnet, "mpcnet", inherited),
            *_names(ml, "mpcnet.ml", inherited),
            *_names(linalg, "mpcnet.linalg", inherited),
            *((name, _arguments(pkgutil.resolve_name(name))) for name in IN_EXAMPLES),
        ]
    )


def recorded():
    return json.loads(RECORD.read_text(encoding="utf-8"))


def keeps(now, then):
    """Whether all that fitted the terms of `then` fits those of `now`, with the same meaning."""
    places = then[: then.index("*")]
    required = {x for x in now if re.fullmatch(r"\w+", x)}
    return now[: len(places)] == places and required <= set(then) <= set(now)


def _commands(command, name):
    places = [f"<{x.name}>" for x in command.params if x.param_type_name == "argument"]
    yield name, [*places, "*", *(o for x in command.params for o in x.opts if o[0] == "-")]
    for word, inner in getattr(command, "commands", {}).items():
        yield from _commands(inner, f"{name} {word}")


def _keys(model, prefix):
    for key, field in model.model_fields.items():
        default = field.get_default(call_default_factory=True)
        yield prefix + key, ["*", *([f"={default!r}"] if _is_plain(default) else [])]
        for inner in {*_models(field.annotation)} - {Layer, Program}:  # these are no mappings
            yield from _keys(inner, f"{prefix}{key}.")


def _models(annotation):
    if inspect.isclass(annotation) and issubclass(annotation, BaseModel):
        yield annotation
    for each in typing.get_args(annotation):
        yield from _models(each)


def _names(module, prefix, inherited):
    for word in module.__all__:
        value, name = getattr(module, word), f"{prefix}.{word}"
        if inspect.ismodule(value):
            yield from _names(value, name, inherited)
        elif not inspect.isclass(value):
            yield name, _arguments(value)
        elif issubclass(value, Exception):
            yield name, ["*", *(f"is {x.__name__}" for x in value.__mro__[1:-3])]
        else:
            yield name, ["*"] if value in MADE_BY_MPCNET else _arguments(value)
            for member in dir(value) if inherited or value is mpcnet.Tensor else vars(value):
                if member[0] != "_" and member not in INTERNAL:
                    yield f"{name}.{member}", _arguments(getattr(value, member))


def _arguments(function):
    places, others = [], []
    for x in inspect.signature(function).parameters.values() if callable(function) else ():
        term = str(x.replace(annotation=x.empty))
        if x.default is not x.empty and not _is_plain(x.default):
            term = f"{x.name}=..."
        if x.name != "self" and x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD):
            (places if x.kind <= x.POSITIONAL_OR_KEYWORD else others).append(term)
    return [*places, "*", *others]


def _is_plain(value):
    if type(value) is tuple:
        return all(map(_is_plain, value))
    return value is None or type(value) in (bool, int, float, str)


def broken():
    now = current()
    return [name for name, then in recorded().items() if not keeps(now.get(name, []), then)]


if __name__ == "__main__":
    if names := broken():
        raise SystemExit(f"these would break: {', '.join(names)}")
    whole = sorted((recorded() | current(inherited=False)).items())
    lines = (f"{json.dumps(name)}: {json.dumps(terms)}" for name, terms in whole)
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
