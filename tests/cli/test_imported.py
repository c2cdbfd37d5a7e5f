"""The manual's jobs on an imported model, through the command."""

import csv
import re
from pathlib import Path

import numpy as np
import pytest
import yaml
from support import hub
from support.imported import first_output, tokens
from support.jobs import FEW

PAGE = (Path(__file__).parents[2] / "docs/how-to/pretrained-models.md").read_text(encoding="utf-8")
PREDICTING, EXAMPLES, _, TRAINING = map(
    yaml.safe_load, re.findall(r"```yaml\n(.*?)```", PAGE, re.S)
)
REVIEWS = ["It is good, very good!", "a bad plot"]


def set_up(study, job, inputs):
    model = hub.save(study.folder / "models/mine", "distilbert", num_hidden_layers=1)
    rows = [("id", "review", "mood"), *zip("ab", REVIEWS, ("glad", "sad"), strict=True)]
    with (study.folder / "data/reviews.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    (study.folder / "job.yaml").write_text(yaml.safe_dump(job))
    for party, own in enumerate([inputs, {"model": "models/mine"}, None]):
        study.edit(f"party{party}.yaml", inputs=own)
    return model


def test_an_emulated_run_predicts_and_shows_each_layers_error(study):
    model = set_up(study, PREDICTING, EXAMPLES["inputs"])
    ended = study.local("--emulate")
    assert (ended.status, ended.err) == (0, "")
    assert "predicting: step 1 of 1" in ended.out
    layers = study.report(1)["deviation"]["layers"]
    for layer in layers:
        assert re.search(rf"{layer['name']}.* {layer['absolute_error']:.3g} ", ended.out)
    assert "distilbert.embeddings" in [layer["name"] for layer in layers]
    rows = list(csv.reader((study.output(0) / "predictions.csv").read_text().splitlines()))
    expected = first_output(model, tokens(study.folder / "models/mine", REVIEWS)).softmax(1)
    np.testing.assert_allclose(np.array(rows)[1:, 2:].astype(float), expected, atol=2e-3)
    others = [path.read_text() for path in study.written() if path.parent != study.output(0)]
    assert not any("bad plot" in text for text in (ended.out, *others))


@pytest.mark.slow
def test_training_says_that_the_head_is_new(study):
    set_up(study, TRAINING | {"data": TRAINING["data"] | FEW}, {"train": "data/reviews.csv"})
    ended = study.local()
    assert (ended.status, ended.err) == (0, "")
    assert "started at random: classifier.weight, classifier.bias" in ended.out
    assert [study.report(party)["classes"] for party in (0, 2)] == [["glad", "sad"], None]
