"""Entities, answers, sentence embeddings and generation in jobs, against transformers."""

import json

import numpy as np
import pytest
import torch
from support import hub
from support.imported import (
    answers_of,
    entities_of,
    first_output,
    numbers,
    predicted,
    tokens,
    watch_predicting,
)
from support.jobs import predictions, run_job
from support.marks import slow

from mpcnet.errors import ConfigError, InputError, UnsupportedError
from mpcnet.ml import generation
from mpcnet.ml.importers import loading
from mpcnet.ml.importers.hub.text import read_tokenizer
from mpcnet.models.imported import spans
from mpcnet.models.imported.offsets import Offsets
from mpcnet.online import Tensor
from mpcnet.online.guard.guard import OPENED

TAGS = dict(enumerate(["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]))
TEXTS = ["The film is  Very good!", "=Très bïen, 好 it", "a [SEP] plot"]
QUESTIONS = ["is it bad", "a [SEP] film", "i"]
ONE, PAIR = {"text": "text", "max_tokens": 24}, {"text": ["question", "text"], "max_tokens": 38}
TABLE = {"question": QUESTIONS, "text": TEXTS}
MODEL = {"kind": "imported", "owner": 1}


def tagger(folder, family="bert"):
    kind = hub.FAMILIES[family][0].replace("Sequence", "Token")
    return hub.save(folder, family, kind, id2label=TAGS, num_hidden_layers=1)


def answerer(folder, family="bert"):
    kind = hub.FAMILIES[family][0].replace("SequenceClassification", "QuestionAnswering")
    return hub.save(folder, family, kind, num_hidden_layers=1)


def opened(outcome):
    return {(x["what"], *x["to"]) for x in outcome.revealed if x["what"] != OPENED}


@pytest.mark.parametrize("setup", ["replicated", *slow("additive2", "fantastic4")])
def test_entities_are_the_pipelines_and_nothing_else_is_opened(tmp_path, setup, monkeypatch):
    model, seen, columns_of = tagger(tmp_path / "m"), [], spans.entities
    monkeypatch.setattr(spans, "entities", lambda *x: seen.append(x[-1]) or columns_of(*x))
    run = watch_predicting(tmp_path, setup, tmp_path / "m", TABLE, ONE).results
    columns, expected = predictions(run[0]), entities_of(tmp_path / "m", TEXTS)
    assert sum(map(len, expected)) > 3
    assert list(map(json.loads, columns["entities"])) == expected
    listed = ["; ".join(f"{x['text']} ({x['label']})" for x in row) for row in expected]
    assert columns["prediction"] == ["'" * text.startswith("=") + text for text in listed]
    inputs = tokens(tmp_path / "m", TEXTS)
    labels, counts = first_output(model, inputs).argmax(-1), inputs["attention_mask"].sum(1)
    for row, (cell, count) in enumerate(zip(columns["token_labels"], counts, strict=True)):
        own = labels[row, 1 : count - 1].tolist()
        assert cell.split() == [TAGS[label] for label in own]
        assert seen[0][row].tolist() == [0, *own] + [0] * (23 - len(own))
    assert opened(run[1]) == {("predictions", 0)}


@pytest.mark.parametrize(
    ("family", "setup"),
    [("bert", "emulated"), ("distilbert", "replicated"), ("roberta", "emulated")],
)
def test_answers_are_the_pipelines(tmp_path, family, setup):
    answerer(tmp_path / "m", family)
    columns = predicted(tmp_path, tmp_path / "m", TABLE, PAIR, setup)
    expected = answers_of(tmp_path / "m", QUESTIONS, TEXTS)
    texts = [text[a:b].strip() for text, (a, b) in zip(TEXTS, expected, strict=True)]
    assert [text.removeprefix("'") for text in columns["prediction"]] == texts
    places = zip(TEXTS, columns["start"], columns["end"], strict=True)
    assert [text[int(start) : int(end)] for text, start, end in places] == texts


def test_an_answer_is_at_most_fifteen_tokens_of_the_context(tmp_path, monkeypatch):
    """The likeliest start is in the question, and the likeliest end too far from the next one."""
    answerer(tmp_path / "m")
    starts, ends, choose = np.zeros(38), np.zeros(38), spans.choose_answer
    starts[[1, 4, 30]], ends[[2, 18, 19, 37]] = (9, 5, 1), (9, 3, 4, 9)

    def steered(start: Tensor, end: Tensor, marks: Tensor):
        return choose(start * 0 + starts, end * 0 + ends, marks)

    monkeypatch.setattr(spans, "choose_answer", steered)
    columns = predicted(tmp_path, tmp_path / "m", {"question": ["i"], "text": ["a " * 30]}, PAIR)
    assert (columns["first_token"], columns["last_token"]) == (["1"], ["15"])
    assert (columns["start"], columns["end"]) == (["2"], ["31"])


@pytest.mark.parametrize("family", ["bert", "roberta"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_offsets_are_the_librarys(tmp_path, family, side):
    hub.save(tmp_path, family, num_hidden_layers=1)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"truncation_side": side}))
    text = f" İt  is\n\n好🙂x [MASK]! {'x' * 300}, {'the plot ' * 40}Très<mask>bïen😍 the?"
    theirs = tokens(tmp_path, [text], truncation=True, max_length=42, return_offsets_mapping=True)
    offsets = Offsets(read_tokenizer(tmp_path), text, 40)
    for at, (start, end) in enumerate(theirs["offset_mapping"][0, 1:-1].tolist()):
        if text[start:end].strip():
            assert offsets.span(at, at) == (start, end)


def test_each_owner_reads_its_own_rows_also_if_they_are_cut(tmp_path):
    tagger(tmp_path / "m")
    inputs = [
        {"predict": {"id": "ba", "text": TEXTS[:2]}},
        {"predict": {"id": "c", "text": ["a plot is"]}},
    ]
    inputs[1]["model"] = tmp_path / "m"
    data = {"owners": [0, 1], "split": "rows", "id": "id", **ONE, "max_tokens": 5, "truncate": True}
    reveal = {"predictions": [0, 1]}
    run = run_job(
        tmp_path, "emulated", inputs, task="predict", model=MODEL, data=data, reveal=reveal
    )
    ours = [json.loads(cell) for outcome in run[:2] for cell in predictions(outcome)["entities"]]
    assert ours == entities_of(tmp_path / "m", ["The film is", "=Tr", "a plot is"])


@pytest.mark.parametrize(
    ("make", "data", "sections", "error", "message"),
    [
        (tagger, ONE, {"reveal": {"predictions": [0, 1]}}, ConfigError, "party 1 has no texts"),
        (tagger, PAIR, {}, ConfigError, "data.text: the model finds the entities of one text"),
        (tagger, ONE, {"predict": {"output": "logits"}}, ConfigError, "gives text, and nothing"),
        (
            tagger,
            ONE,
            {"predict": {"temperature": 1}},
            ConfigError,
            "temperature: the model writes",
        ),
        (
            tagger,
            ONE,
            {"reveal": {"predictions": [0], "stopping": True}},
            ConfigError,
            "stopping: the model writes no text",
        ),
        (answerer, ONE, {}, ConfigError, r"name two columns, as in \[question, context\]"),
        (answerer, PAIR | {"max_tokens": 6, "truncate": True}, {}, InputError, "question would be"),
        (answerer, {"text": ["question", "empty"]}, {}, InputError, "row 2: the context is empty"),
    ],
)
def test_refusals_come_before_any_weight_moves(
    tmp_path, monkeypatch, make, data, sections, error, message
):
    monkeypatch.setattr(loading, "fill", lambda *_: pytest.fail("the weights were shared"))
    make(tmp_path / "m")
    with pytest.raises(error, match=message):
        predicted(tmp_path, tmp_path / "m", TABLE | {"empty": [" "] * 3}, data, **sections)


def train(folder, **model):
    inputs = [{"train": {"text": TEXTS, "y": "aba"}}, {"model": folder / "m"}]
    data, settings = {"owners": [0], "label": "y", **ONE}, {"epochs": 1}
    job = {"task": "train", "model": MODEL | model, "data": data, "train": settings}
    return run_job(folder, "emulated", inputs, **job)[0].report


@pytest.mark.parametrize("make", [tagger, answerer])
def test_only_a_new_head_is_trained_on_such_a_model(tmp_path, make):
    make(tmp_path / "m")
    with pytest.raises(ConfigError, match="training takes one label for each text; set new"):
        train(tmp_path)
    report = train(tmp_path, head="new", freeze="trunk")
    assert report["classes"] == ["a", "b"]
    assert report["new_weights"][-2:] == ["classifier.weight", "classifier.bias"]


def test_a_llama_is_trained_under_an_added_head(tmp_path):
    hub.save(tmp_path / "m", "llama", num_hidden_layers=1)
    report = train(tmp_path, freeze="trunk")
    assert report["new_weights"] == ["added_head.weight", "added_head.bias"]
    assert report["trained_parameters"] == 2 * 16 + 2


def test_a_sentence_model_follows_its_modules_and_its_limit(tmp_path):
    model = hub.save(tmp_path / "m", "mpnet", "MPNetModel", num_hidden_layers=1)
    hub.add_modules(tmp_path / "m", {"pooling_mode": "cls"}, "Normalize")
    (tmp_path / "m/sentence_bert_config.json").write_text('{"max_seq_length": 6}')
    (tmp_path / "m/tokenizer_config.json").write_text('{"padding_side": "left"}')
    columns = predicted(tmp_path, tmp_path / "m", TABLE, {"text": "text", "truncate": True})
    each = [tokens(tmp_path / "m", [text], truncation=True, max_length=6) for text in TEXTS]
    states = torch.cat([first_output(model, inputs)[:, 0] for inputs in each])
    expected = torch.nn.functional.normalize(states)
    np.testing.assert_allclose(numbers(columns, "embedding_"), expected, atol=2e-3)
    assert train(tmp_path, freeze="trunk")["classes"] == ["a", "b"]


PROMPTS = [" the film is", "Oo"]


def greedy(model, folder):
    options = {"max_new_tokens": 6, "do_sample": False, "pad_token_id": 0}
    tokenizer = hub.transformers.AutoTokenizer.from_pretrained(folder)
    each = [tokenizer(prompt, return_tensors="pt") for prompt in PROMPTS]
    return [model.generate(**x, **options)[0, x["input_ids"].shape[1] :].tolist() for x in each]


def write(folder, settings=(), setup="emulated", prompts=PROMPTS, **reveal):
    sections = {"predict": {"max_new_tokens": 6, **dict(settings)}}
    sections["reveal"] = {"predictions": [0], **reveal}
    data = {"text": "text", "max_tokens": 9}
    run = watch_predicting(folder, setup, folder / "m", {"text": prompts}, data, **sections).results
    return [list(map(int, cell.split())) for cell in predictions(run[0])["token_ids"]], run[1]


def test_a_llama_stops_at_any_of_its_end_tokens_only_if_the_job_allows_it(tmp_path):
    model = hub.save(tmp_path / "m", "llama", num_hidden_layers=1)
    first, second = greedy(model, tmp_path / "m")
    model.generation_config.eos_token_id = [first[1], second[2]]
    model.generation_config.save_pretrained(tmp_path / "m")
    expected = greedy(model, tmp_path / "m")
    assert max(map(len, expected)) <= 3
    whole, silent = write(tmp_path, setup="replicated")
    early, told = write(tmp_path, setup="replicated", stopping=True)
    assert whole == early == expected
    assert opened(silent) == {("predictions", 0)}
    assert opened(told) == {("predictions", 0), (generation.ENDED, 0, 1, 2)}
    assert told.phases["predict"]["rounds"] < 0.7 * silent.phases["predict"]["rounds"]


def test_a_temperature_samples_from_the_models_probabilities(tmp_path):
    model, count = hub.save(tmp_path / "m", "gpt2", num_hidden_layers=1), 200
    tokenizer = hub.transformers.AutoTokenizer.from_pretrained(tmp_path / "m")
    chances = (first_output(model, tokenizer("Oo", return_tensors="pt"))[0, -1] / 0.4).softmax(0)
    settings = {"max_new_tokens": 1, "temperature": 0.4, "batch_size": count}
    drawn = np.ravel(write(tmp_path, settings, prompts=["Oo"] * count)[0])
    best = float(chances.max())
    assert 0.1 < best < 0.7
    assert (
        abs(np.mean(drawn == int(chances.argmax())) - best) < 5 * (best * (1 - best) / count) ** 0.5
    )


def test_options_of_sampling_that_are_not_implemented_are_refused_early(tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "fill", lambda *_: pytest.fail("the weights were shared"))
    hub.save(tmp_path / "m", "gpt2", num_hidden_layers=1, eos_token_id=None)
    (tmp_path / "m/generation_config.json").write_text('{"top_p": 0.9}')
    with pytest.raises(UnsupportedError, match="generated with top_p"):
        write(tmp_path, {"temperature": 1})
    with pytest.raises(ConfigError, match="the model names no end-of-text token"):
        write(tmp_path, stopping=True)
    with pytest.raises(ConfigError, match=r"temperature: must be 0, or at least 0\.01"):
        write(tmp_path, {"temperature": 0.001})
