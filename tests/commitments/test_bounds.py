"""A program's inputs with a `bound`, under commitments."""

import numpy as np
import pytest
from support.committed import run_study, write_study
from support.jobs import Stated

from mpcnet.errors import InputError, IntegrityError
from mpcnet.observer import Observer
from mpcnet.tasks.committing import commit_party

PROGRAM = """
def scale(party):
    result = (party.input("x", owner=0, bound=1e-6) * 1e7).reveal()
    assert party.engine.dry_run or abs(result - [1, 4]).max() < 1e-4
"""


def test_a_lasting_commitment_takes_the_bound_from_the_party_file(tmp_path):
    def write(**keys):
        inputs = [{"x": Stated(tmp_path / "x.npy", keys)}]
        write_study(tmp_path, "replicated", inputs, task="program", program="p.py:scale")

    def commit():
        commit_party(0, tmp_path / "party0.yaml", tmp_path / "job.yaml", Observer())

    (tmp_path / "p.py").write_text(PROGRAM)
    np.save(tmp_path / "x.npy", [1e-7, 4e-7])
    write()
    run_study(tmp_path, "replicated")  # under a commitment for this run alone
    with pytest.raises(InputError, match="in the party file"):
        commit()
    write(bound=1e-5)
    commit()
    with pytest.raises(IntegrityError, match="the same `bound`"):
        run_study(tmp_path, "replicated")
    write(bound=1e-6)
    commit()
    run_study(tmp_path, "replicated")
