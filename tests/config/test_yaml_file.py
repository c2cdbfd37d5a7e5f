import re
from pathlib import Path

import pytest
from support.settings import JOB, write

from mpcnet.config.job_file import load_job
from mpcnet.config.party_file import load_party
from mpcnet.errors import ConfigError

REFERENCE = Path(__file__).parents[2] / "docs/reference"
BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(9))


@pytest.fixture
def load(tmp_path):
    return lambda text: load_job(write(tmp_path / "job.yaml", text))


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + JOB.replace("\n", "\r\n"),
        JOB.encode("utf-16"),
        "---\n" + JOB + "...\n",
        JOB + "train:\nguard: null\n",
        JOB.replace("0.2", "2e-1"),
        JOB.replace("replicated", "Replicated"),
        JOB.replace("owners: [0, 1]", "owners: &all [0, 1]").replace("cs: [0, 1]", "cs: *all"),
    ],
)
def test_spelling_does_not_change_the_meaning(load, text):
    assert load(text).terms() == load(JOB).terms()


@pytest.mark.parametrize("name", ["no", "On", "2024", "007", "1.10", "1e3", "2024-01-02", "1:30"])
def test_a_column_name_stays_as_typed(load, name):
    assert load(JOB.replace("malignant", name)).data.label == name


def test_numbers_are_decimal(load):
    train = load(JOB + "train: {epochs: 010, learning_rate: 1e-3}").train
    assert (train.epochs, train.learning_rate) == (10, (0.001,))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (JOB.replace("label", "lable"), "line 7: data.lable: unknown key; did you mean label?"),
        (JOB.replace("task", "TASK"), "line 2: TASK: unknown key; did you mean task?"),
        (JOB + "train: {zzz: }", "train.zzz: unknown key; choose from epochs, max_steps"),
        (JOB + "task: train", "line 10: task: is also set on line 2"),
        (JOB + "train: {seed: 1, seed: 2}", "train.seed: is also set"),
        (JOB + "train: {epochs: true}", "line 10: train.epochs: must be a whole number"),
        (JOB + "train: {learning_rate: nan}", "train.learning_rate: must be a finite number"),
        (JOB + "train: 5", "train: must be a set of `key: value` pairs"),
        (JOB.replace("[0]", "[0, x]"), "line 9: reveal.model[1]: must be a whole number"),
        (JOB.replace("  split", "\tsplit"), "line 5: YAML allows no tab here"),
        (JOB.replace("task: ", "task:\u00a0"), "no-break spaces"),
        (JOB + "guard\u00a0: true", "line 10: a no-break or other special space"),
        (JOB + "train: {seed:\u00a01}", "line 10: a no-break"),
        (JOB + "train:\n  seed:\u202f1", "line 11: a no-break"),
        (JOB + "train:\n\u00a0\u00a0seed: 1", "line 11: a no-break"),
        (JOB + "metrics:\n  -\u00a0auc", "line 11: a no-break"),
        (JOB + "train: {seed: 1", "line 10: not valid YAML"),
        (JOB + "---\n" + JOB, "line 10: a second YAML document"),
        (JOB + "guard: !!python/name:os.getcwd", "line 10: tags are not read"),
        (JOB + "[a]: 1", "where a key belongs"),
        (JOB.replace("patient", "größe").encode("cp1252"), "save it as UTF-8"),
        (JOB.replace("patient", r'"\ud800"'), "data.id: "),
        ("", "holds no settings"),
        ("- a", "holds no settings"),
        ("a: " + "[" * 5000, "nested more than 20 deep"),
        ("a: &a [*a]", "nested more than 20 deep"),
        (BOMB, "more than 50,000 values"),
        (JOB + "#" * 300_000, "over the limit of 256 KiB"),
    ],
    ids=lambda value: repr(value[-30:]),
)
def test_a_fault_is_one_line_that_names_its_place(load, text, message):
    with pytest.raises(ConfigError, match=r"job\.yaml.*" + re.escape(message)) as caught:
        load(text)
    assert "\n" not in str(caught.value)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ConfigError, match=r"job\.yaml: No such file"):
        load_job(tmp_path / "job.yaml")


def test_the_examples_in_the_docs_load_and_fit_together(tmp_path, load):
    names = "party-file.md", "job-file.md", "input-data.md"
    pages = "".join((REFERENCE / name).read_text("utf-8") for name in names)
    party, train, program, stated = re.findall(r"```yaml\n(.*?)```", pages, re.DOTALL)
    write(tmp_path / "score.py", "def score(party): ...")
    stated = re.sub(r"inputs:\n.*\n", stated, party)
    assert load_party(write(tmp_path / "party0.yaml", stated), 0).reading("train").ignore
    party = load_party(write(tmp_path / "party0.yaml", party), 0)
    load(train).check(party)
    load(program).check(party)
    assert (load(train).data.label, load(program).program.function) == ("malignant", "score")
