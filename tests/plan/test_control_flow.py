"""`plan` says when an opened value can decide a program's course, and only then."""

import json
import textwrap
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.processes import Study
from typer.testing import CliRunner

from mpcnet.cli.commands import app
from mpcnet.observer import Observer
from mpcnet.plan import control_flow
from mpcnet.runtime.study import offline_study

START = """\
import numpy as np
from mpcnet import InputError, linalg, ml
def main(party):
    x, y = party.input("x", 0), party.input("y", 1)
    v = x.reveal()
"""

# The line that steers ends with `#`.
STEERED = [
    "if v > 0:  #\n    y.reveal()",
    "if np.asarray(v).tolist() == 42:  #\n    return y.reveal(to=0)",
    "if float(v) < 1:  #\n    return\ny.reveal()",
    "while (y > 0).reveal():  #\n    y = y - 1",
    "for _ in range(int(v)):  #\n    y = y * y",
    "for _ in range(9):\n    y = y * y\n    if y.reveal().item() < 1:  #\n        break",
    "return [y.reveal() for _ in range(3) if v]  #",
    "return v and y.reveal()  #",
    "return y.reveal() if v else None  #",
    "match int(v):  #\n    case 1:\n        y.reveal()",
    "return y[: int(v)].reveal()  #",
    "return y.reveal(to=int(v))  #",
    "return (y * v).sum()  #",
    "return np.where(v > 0, x, y)  #",
    "return [x, y][int(v)].reveal()  #",
    "y[0] = v  #",
    "best = None\nif v:\n    best = 1\nif best is not None:  #\n    y.reveal()",
    "seen = []\nalias = seen\nalias.append(v)\nif seen[-1]:  #\n    y.reveal()",
    "seen = np.zeros(3)\nseen[0] = v\nif seen.any():  #\n    y.reveal()",
    "seen = []\nif v:\n    seen.append(1)\nif len(seen):  #\n    y.reveal()",
    "def big(t):\n    return t.reveal() > 1\nif big(y):  #\n    x.reveal()",
    "def more():\n    y.reveal()\nif v:  #\n    more()",
    "def log(to, t):\n    to.append(t.reveal())\ns = []\nlog(s, y)\nif s[0]:  #\n    x * x",
    "n = 0\ndef count():\n    nonlocal n\n    n = int(v)\ncount()\nif n:  #\n    y.reveal()",
    "def again(t):\n    return again(t * t) if t.reveal() else t  #\nagain(y)",
    "class Rule:\n    def see(self, t):\n        self.last = t.reveal()\n    @property\n"
    "    def done(self):\n        return self.last < 1\nrule = Rule()\nrule.see(y)\n"
    "if not rule.done:  #\n    x.reveal()",
    "try:\n    rate = 1 / float(v)  #\n    y.reveal()\nexcept ZeroDivisionError:\n    pass",
    "{0: print, 1: lambda: y.reveal()}[int(v)]()  #",
    "if getattr(y, 'reveal')():  #\n    x.reveal()",
    "from scipy.optimize import minimize\nminimize(lambda w: (y * w).reveal(), 0)  #",
    "history = ml.fit(x, y, stop_below=1, reveal_loss=[])\nif history.stopped:  #\n    y.reveal()",
    "z, info = linalg.cg(x, y, rtol=1e-3)\nif info == 0:  #\n    z.reveal()",
]

FIXED = [
    "return v, (x * y).reveal()",
    "return {'v': float(v), 'y': round(y.reveal().item(), 2)}",
    "print(f'{v:.2f} of {x.shape}', y)\nreturn y.reveal()",
    "if v is not None:\n    np.save(f'v{party.id}.npy', v)\n    return y.reveal()",
    "if v > 0.9:\n    print('good')\ny.reveal()",
    "assert v > 0\nif v > 1:\n    raise InputError('too large')\ny.reveal()",
    "losses = []\nfor _ in range(9):\n    y = y * y\n    loss = y.sum()\n    loss = loss.reveal()\n"
    "    losses.append(float(loss))\nreturn np.mean(losses)",
    "for name, t in zip('ab', [x, y]):\n    np.save(name, t.reveal())",
    "out = {k: t.reveal() for k, t in {'x': x, 'y': y}.items()}\nnp.savez('a', **out)\nx * y",
    "with open('a', 'w') as file:\n    for row in v.tolist():\n        file.write(str(row))\nx * y",
    "def train():\n    return x * x, y.reveal()\nnet, loss = train()\nreturn net.reveal(), loss",
    "def half(t):\n    return t / 2\nreturn half(v), half(y).reveal()",
    "out = list(map(lambda t: t.reveal(), [x, y]))\nreturn np.array(out) * 2",
    "for i in range(v.shape[0]):\n    y[i].reveal()",
    "history = ml.fit(x, y, reveal_loss=[0])\nreturn np.array(history.loss), y.reveal()",
    "z, info = linalg.cg(x, y, rtol=1e-3)\nreturn z.reveal(), info",
]


def lines(source, function="main"):
    program = SimpleNamespace(file=Path("p.py"), function=function, source=source.encode())
    return control_flow.places(SimpleNamespace(program=program))


@pytest.mark.parametrize("body", STEERED + FIXED)
def test_the_lines_that_steer_are_found(body):
    source = START + textwrap.indent(body, "    ")
    marked = [("p.py", at) for at, x in enumerate(source.splitlines(), 1) if x.endswith("#")]
    assert lines(source) == marked


def test_the_users_modules_are_followed(tmp_path, monkeypatch):
    (tmp_path / "own_rules.py").write_text("def big(t):\n    return t.reveal() > 1\n")
    monkeypatch.syspath_prepend(tmp_path)
    for start, name in (("import own_rules", "own_rules.big"), ("from own_rules import *", "big")):
        source = f"{start}\ndef main(party):\n    x = party.input('x', 0)\n    seen = {name}(x)\n"
        assert lines(source + "    return seen") == []
        assert lines(source + "    if seen: x.reveal()") == [("p.py", 5)]


def test_a_plan_says_that_its_reveals_may_be_incomplete(tmp_path):
    study = Study(tmp_path / "study", "replicated", 3, None)
    study.use_program(START + "    if v > 0:\n        return y.reveal()")
    arguments = ["plan", str(study.folder), "--input", "x=", "--input", "y="]
    plan = json.loads(CliRunner().invoke(app, [*arguments, "--json"]).stdout)
    assert plan["complete"] is False
    assert [place["line"] for place in plan["depends_on_opened"]] == [6]
    assert "no upper bound" in plan["caveats"][0]
    text = CliRunner().invoke(app, arguments).stdout
    assert "may cost and reveal more" in text.splitlines()[1]
    assert "What is revealed\n- This list may be incomplete" in text


def test_the_order_that_a_sort_opens_is_listed_and_steers_nothing(tmp_path):
    study = Study(tmp_path / "study", "replicated", 3, None)
    study.use_program("""
        import numpy as np

        def main(party):
            return np.median(party.random.uniform(size=2000)).reveal()
    """)
    plan = json.loads(CliRunner().invoke(app, ["plan", str(study.folder), "--json"]).stdout)
    assert (plan["complete"], plan["caveats"]) == (True, [])
    assert "the order of shuffled values" in json.dumps(plan)


@pytest.mark.slow
def test_offline_says_that_its_store_is_for_one_course(tmp_path, monkeypatch):
    study, notices = Study(tmp_path / "study", "additive", 2, "dealer"), []
    study.use_program("""
        def main(party):
            x = party.random.uniform()
            if (x * x).reveal() > 0.5:
                x * x
    """)
    monkeypatch.setattr(Observer, "notice", lambda _, text: notices.append(text))
    offline_study(study.folder, Observer())
    assert any("(program.py:3), and this store is for the course" in text for text in notices)
