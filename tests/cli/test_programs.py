"""`task: program`."""

import numpy as np
import pytest
from support.marks import slow
from support.processes import Study, finish

SCORE = """
    def main(party):
        x, w = party.input("x", owner=0), party.input("w", owner=1)
        with party.phase("score"):
            y = x @ w
        return {"y": y.reveal(to=0), "file": party.id}
"""


@pytest.mark.parametrize("count", [3, *slow(5)])
def test_a_program_runs_among_several_and_a_dealer(tmp_path, count):
    generator = np.random.default_rng(0)
    x, w = generator.normal(size=(5, 3)), generator.normal(size=3)
    with Study(tmp_path, "additive", count) as study:
        study.use_program(SCORE)
        for party, (name, array) in enumerate({"x": x, "w": w}.items()):
            np.save(tmp_path / f"{name}.npy", array)
            study.edit(f"party{party}.yaml", inputs={name: f"{name}.npy"})
        ended = study.local()
    assert (ended.status, ended.err) == (0, "")
    with np.load(study.output(0) / "result.npz") as result:
        np.testing.assert_allclose(result["y"], x @ w, atol=1e-4)
    with np.load(study.output(count - 1) / "result.npz") as result:
        assert dict(result) == {"file": count - 1}
    assert study.report(0)["phases"]["score"]["rounds"] > 0
    assert {path.name for path in study.output(count).iterdir()} == {"report.html", "report.json"}


def test_an_exception_stays_with_its_party_and_nobody_writes(study):
    study.use_program("""
        def main(party):
            if party.id == 1:
                raise KeyError("confidential")
            return 1
    """)
    clinic, lab, helper = map(finish, study.parties())
    file = study.folder / "program.py"
    assert lab.status == 2
    assert lab.err.splitlines() == [
        f"mpcnet: {file}, line 3: KeyError: 'confidential'",
        "Traceback (most recent call last):",
        f'  File "{file}", line 3, in main',
        '    raise KeyError("confidential")',
        "KeyError",
    ]
    for peer in (clinic, helper):
        peer.failed_with(3, "party 1 (lab)", "its program failed")
        assert "confidential" not in peer.err + peer.out
    assert not study.written()


def test_local_shows_the_traceback_of_the_party_that_failed(study):
    study.use_program("""
        def share(total, among):
            return total / among

        def main(party):
            salary = 12345 * 6
            return share(salary, party.id - 1)
    """)
    ended, file = study.local("--emulate"), study.folder / "program.py"
    assert ended.status == 2
    assert ended.err.splitlines() == [
        f"mpcnet: party 1 (lab): {file}, line 2: ZeroDivisionError: division by zero",
        "Traceback (most recent call last):",
        f'  File "{file}", line 6, in main',
        "    return share(salary, party.id - 1)",
        f'  File "{file}", line 2, in share',
        "    return total / among",
        "ZeroDivisionError",
    ]


def test_a_secret_tensor_cannot_be_returned(tmp_path):
    with Study(tmp_path, "additive", 2, "ot") as study:
        study.use_program("def main(party): return party.input('x', owner=0)")
        np.save(study.folder / "x.npy", np.ones(2))
        study.edit("party0.yaml", inputs={"x": "x.npy"})
        study.local().failed_with(2, "secret tensor", "reveal")


def test_copies_of_the_program_must_agree(study):
    study.use_program("def main(party): return 1")
    (study.folder / "other.py").write_text("def main(party): return 2")
    job = (study.folder / "job.yaml").read_text()
    (study.folder / "other.yaml").write_text(job.replace("program.py", "other.py"))
    for process in [study.party(0), study.party(1), study.party(2, "--job", "other.yaml")]:
        finish(process).failed_with(3, "program.sha256")
