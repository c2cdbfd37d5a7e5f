"""Loading a user's program, and storing what it returns."""

import io
from pathlib import Path

import numpy as np
import pytest

from mpcnet.errors import ConfigError, PeerError, ProgramError, ShapeError
from mpcnet.tasks import program

FILE = Path("study/score.py")


def stored(returned):
    with np.load(io.BytesIO(program.result_files(returned)["result.npz"])) as archive:
        return {name: array.tolist() for name, array in archive.items()}


def test_results_are_named_as_numpy_names_them():
    assert stored(np.arange(2)) == {"arr_0": [0, 1]}
    assert stored((1.5, None, np.eye(1))) == {"arr_0": 1.5, "arr_2": [[1.0]]}
    assert stored({"file": [1], "allow_pickle": 2, "no": None}) == {"file": [1], "allow_pickle": 2}


@pytest.mark.parametrize("returned", [None, (), [None], {"y": None}])
def test_no_result_makes_no_file(returned):
    assert program.result_files(returned) == {}


@pytest.mark.parametrize("returned", [object(), [{"a": 1}], [[[1], [2, 3]]], {0: 1}, {"../y": 1}])
def test_only_plain_named_arrays_are_stored(returned):
    with pytest.raises(ProgramError, match=r"no plain array|keys"):
        program.result_files(returned)


@pytest.mark.parametrize(
    ("source", "kind", "phrase"),
    [
        (b"\ndef main(party:", ProgramError, r"score.py, line 2: this is not Python"),
        (b"\0", ProgramError, r"score.py.*this is not Python"),
        (b"import absent_module", ProgramError, r"score.py, line 1: ModuleNotFoundError"),
        (b"import sys\nsys.exit(0)", ProgramError, r"score.py, line 2: SystemExit"),
        (b"main = 3", ConfigError, r"score.py has no function 'main'"),
        (b"def main(): pass", ProgramError, r"one argument"),
        (b"async def main(party): pass", ProgramError, r"no `async`"),
    ],
)
def test_a_bad_program_is_explained(source, kind, phrase):
    with pytest.raises(kind, match=phrase):
        program.load_function(FILE, source, "main")


def test_a_file_loads_as_a_module_and_not_as_a_script():
    source = b"""
from __future__ import annotations
import dataclasses
@dataclasses.dataclass
class Setting:
    scale: int = 3
def main(party):
    return party * Setting().scale
assert __name__ != "__main__"
"""
    assert program.load_function(FILE, source, "main")(2) == 6


def test_the_blamed_line_is_the_users_innermost():
    source = b"import json\ndef parse():\n    json.loads('{')\ndef main(party):\n    parse()"
    main = program.load_function(FILE, source, "main")
    expected = r"^study/score.py, line 3: JSONDecodeError"
    with pytest.raises(ProgramError, match=expected), program.blaming_program():
        main(None)


def test_mpcnets_errors_keep_their_class():
    main = program.load_function(FILE, b"def main(error): raise error", "main")
    with (
        pytest.raises(ShapeError, match=r"^study/score.py, line 1: odd$"),
        program.blaming_program(),
    ):
        main(ShapeError("odd"))
    with pytest.raises(PeerError, match=r"^party 2 left$"), program.blaming_program():
        main(PeerError("party 2 left", 2))
