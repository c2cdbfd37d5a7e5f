"""Studies on texts: advice on padding, and new heads with stores, workers and commitments."""

import csv
import json
import shutil

import pytest
from support import hub
from support.imported import entities_of, tokens
from support.jobs import write
from support.resuming import Small
from typer.testing import CliRunner

from mpcnet.cli.commands import app
from mpcnet.ml import generation
from mpcnet.runtime.check.checking import check_party
from mpcnet.runtime.check.report import Report
from mpcnet.runtime.offline import offline_party

TEXTS = ["a film", "The plot is not very good!", "it was"]


def set_up(study, table, data, **job):
    study.edit("party0.yaml", inputs={"predict": write(study.folder / "texts", table).name})
    study.edit("party1.yaml", inputs={"model": "m"})
    job = {"model": {"kind": "imported", "owner": 1}, "reveal": {"predictions": [0]}, **job}
    study.edit("job.yaml", task="predict", train=None, data={"owners": [0], **data}, **job)


def plan(study, *flags):
    return (
        CliRunner().invoke(app, ["plan", str(study.folder), *flags], catch_exceptions=False).stdout
    )


def checked(study, party, model=None):
    """The findings on texts."""
    shown = []
    paths = study.folder / f"party{party}.yaml", study.folder / "job.yaml"
    check_party(party, *paths, 0, Report(party, lambda *line: shown.append(line)), model)
    return [(level, text) for level, subject, text in shown if subject == "texts"]


def column(study, name):
    with (study.output(0) / "predictions.csv").open(newline="", encoding="utf-8") as file:
        return [row[name] for row in csv.DictReader(file)]


def test_only_the_owner_of_the_texts_learns_the_smallest_max_tokens(tmp_path):
    study = Small(tmp_path / "study", emulate=True)
    hub.save(study.folder / "m", "bert", num_hidden_layers=1)
    set_up(study, {"text": TEXTS}, {"text": "text"})
    smallest = tokens(study.folder / "m", TEXTS)["input_ids"].shape[1]
    advice = f"the smallest data.max_tokens that fits is {smallest}"
    study.finish()
    assert f"{advice}, and the job pads to 40" in study.said(0)
    assert "max_tokens" not in study.said(1) + study.said(2)
    assert f"For party 0, {advice}, and the job pads to 40" in plan(study)
    (found,) = json.loads(plan(study, "--json"))["texts"]
    assert (found["owner"], found["smallest_max_tokens"]) == (0, smallest)
    assert [(level, advice in text) for level, text in checked(study, 0)] == [("warning", True)]
    assert checked(study, 1) == []

    study.edit("job.yaml", data={"owners": [0], "text": "text", "max_tokens": smallest - 1})
    ended = study.run()
    assert f"raise max_tokens to {smallest}," in str(ended[0])
    assert not any("max_tokens" in str(error) for error in ended[1:])

    # On the owner's own host, with no more of the model than its small files
    shutil.copytree(study.folder / "m", tmp_path / "sent", ignore=lambda *_: ["model.safetensors"])
    (study.folder / "party1.yaml").unlink()
    assert "give --model" in checked(study, 0)[0][1]
    ((level, text),) = checked(study, 0, str(tmp_path / "sent"))
    assert level == "warning"
    assert f"{advice}; texts of over {smallest - 1} tokens stop the run" in text
    assert "has no tokenizer" in checked(study, 0, str(tmp_path))[0][1]


def test_answers_are_planned_exactly(tmp_path):
    study = Small(tmp_path)
    hub.save(study.folder / "m", "bert", "BertForQuestionAnswering", num_hidden_layers=1)
    data = {"text": ["question", "text"], "max_tokens": 12}
    set_up(study, {"question": ["is it"], "text": ["a good film"]}, data)
    planned, report = json.loads(plan(study, "--json")), study.finish()
    assert planned["parties"][0]["bytes_sent"] == report["bytes_sent"]
    assert (planned["rounds"], planned["revealed"]) == (report["rounds"], report["revealed"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("protocol", "job"),
    [("additive", {}), ("additive", {"workers": 2}), ("fantastic4", {"commit": True})],
)
def test_generation_stops_within_its_plan(tmp_path, protocol, job):
    study = Small(tmp_path, protocol)
    model = hub.save(study.folder / "m", "llama", num_hidden_layers=1)
    tokenizer = hub.transformers.AutoTokenizer.from_pretrained(study.folder / "m")

    def greedy(text):
        inputs = tokenizer(text, return_tensors="pt")
        written = model.generate(**inputs, max_new_tokens=4, do_sample=False, pad_token_id=0)
        return written[0, inputs["input_ids"].shape[1] :].tolist()

    prompts = ["a film", "it was", "oo"]
    model.generation_config.eos_token_id = greedy(prompts[0])[1]
    model.generation_config.save_pretrained(study.folder / "m")
    job |= {"predict": {"max_new_tokens": 4, "batch_size": 1}}
    reveal = {"predictions": [0], "stopping": True}
    set_up(study, {"text": prompts}, {"text": "text", "max_tokens": 6}, reveal=reveal, **job)
    planned = json.loads(plan(study, "--json"))
    assert any(generation.ENDED in line for line in planned["learnt"]["revealed"])
    assert any("Generation may stop early" in line for line in planned["caveats"])
    if protocol == "additive":
        assert not any(isinstance(x, Exception) for x in study.run(function=offline_party))
    report = study.run(parties=range(study.count - (protocol == "additive")))[0].report
    assert column(study, "token_ids") == [" ".join(map(str, greedy(x))) for x in prompts]
    assert report["bytes_sent"] < planned["parties"][0]["bytes_sent"]
    if protocol == "additive":
        assert (report["material"]["source"], report["material"]["made_on_the_fly"]) == ("stock", 0)


@pytest.mark.slow
@pytest.mark.parametrize("job", [{"commit": True}, {"workers": 2}])
def test_entities_stand_beside_their_own_ids_if_rows_are_matched(tmp_path, job):
    study, tags = Small(tmp_path), dict(enumerate(["O", "B-PER", "I-PER"]))
    hub.save(study.folder / "m", "bert", "BertForTokenClassification", id2label=tags)
    data = {"owners": [0, 2], "split": "columns", "id": "id", "label": "y", "text": "text"}
    set_up(study, {"id": "cab", "text": TEXTS}, data | {"max_tokens": 12}, **job)
    other = write(study.folder / "ids", {"id": "bxa", "y": "111"})
    study.edit("party2.yaml", inputs={"predict": other.name})
    study.finish()
    first, *cells = column(study, "entities")
    assert (first, list(map(json.loads, cells))) == ("", entities_of(study.folder / "m", TEXTS[1:]))
