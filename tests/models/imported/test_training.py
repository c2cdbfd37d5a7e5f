"""`task: train` on imported models, against PyTorch on the same batches."""

import numpy as np
import pytest
import safetensors.torch
import torch
from support import hub
from support.imported import draw, first_output, numbers, onnx_file, pixels, tokens
from support.jobs import predictions, run_job, watch_job

from mpcnet.errors import ConfigError, InputError
from mpcnet.ml.training import shuffled

F = torch.nn.functional

REVIEWS = ["very good", "bad plot", "it is good!", "not good", "a film", "bad", "good", "it is"]
CODES = [2, 0, 2, 0, 1, 0, 2, 1]
TABLE = {"review": REVIEWS, "y": [hub.LABELS[code].upper() for code in CODES]}
TEXT = {"text": "review", "max_tokens": 6}
STEADY = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0, "num_hidden_layers": 1}
SGD = {"optimizer": "sgd", "learning_rate": 0.1, "epochs": 2, "batch_size": 4}


def fine_tune(folder, examples, data=TEXT, setup="emulated", train=SGD, file="m", **model):
    return run_job(
        folder,
        setup,
        [{"train": examples}, {"model": folder / file}],
        task="train",
        data={"owners": [0], "label": "y", **data},
        model={"kind": "imported", "owner": 1, **model},
        train=train,
        reveal={"model": [1], "metrics": [0]},
    )


def from_shares(folder, trained, examples, data=TEXT, setup="emulated"):
    inputs = [{"model": outcome.files["model.shares"]} for outcome in trained]
    inputs[0]["predict"] = examples
    job = {"model": {"kind": "trained"}, "reveal": {"predictions": [0]}}
    return predictions(
        run_job(folder, setup, inputs, task="predict", data={"owners": [0], **data}, **job)[0]
    )


def revealed(trained):
    return safetensors.torch.load(trained[1].files["model.safetensors"])


def follow(model, inputs, targets, optimizer, loss=F.cross_entropy, epochs=2):
    for epoch in range(epochs):
        for rows in torch.tensor(shuffled(len(targets), 0, "epoch", epoch)).split(4):
            optimizer.zero_grad()
            loss(model(**{k: x[rows] for k, x in inputs.items()})[0], targets[rows]).backward()
            optimizer.step()


def test_a_whole_model_follows_pytorch_and_predicts_from_its_shares(tmp_path):
    model = hub.save(tmp_path / "m", "bert", **STEADY)
    inputs, targets = tokens(tmp_path / "m", REVIEWS), torch.tensor(CODES)
    trained = fine_tune(tmp_path, TABLE, setup="replicated")
    follow(model, inputs, targets, torch.optim.SGD(model.parameters(), 0.1))
    torch.testing.assert_close(revealed(trained), dict(model.state_dict()), atol=2e-3, rtol=0)
    logits, report = first_output(model, inputs), trained[0].report
    assert report["metrics"]["loss"] == pytest.approx(
        F.cross_entropy(logits, targets).item(), rel=5e-3
    )
    assert (report["classes"], report["new_weights"]) == (list(hub.LABELS), [])
    assert [list(outcome.files) for outcome in trained[::2]] == [["model.shares"]] * 2
    columns = from_shares(tmp_path, trained, TABLE, setup="replicated")
    assert list(columns) == ["prediction", "p_low", "p_middle", "p_high"]
    np.testing.assert_allclose(numbers(columns, "p_"), logits.softmax(1), atol=3e-3)


def test_twenty_steps_of_adam_follow_pytorchs_loss(tmp_path):
    model = hub.save(tmp_path / "m", "bert", **STEADY)
    inputs, targets = tokens(tmp_path / "m", REVIEWS), torch.tensor(CODES)
    train = {"learning_rate": 1e-3, "epochs": 10, "batch_size": 4}
    report = fine_tune(tmp_path, {**TABLE, "y": CODES}, train=train)[0].report
    before = F.cross_entropy(first_output(model, inputs), targets)
    follow(model, inputs, targets, torch.optim.Adam(model.parameters(), 1e-3), epochs=10)
    after = F.cross_entropy(first_output(model, inputs), targets)
    assert after < 0.8 * before
    assert (report["steps"], report["metrics"]["loss"]) == (
        20,
        pytest.approx(after.item(), rel=0.02),
    )


def test_a_frozen_trunk_keeps_its_weights_and_statistics(tmp_path):
    model = hub.save(tmp_path / "m", "resnet")
    names = sorted(f"{hub.LABELS[code]}/{row}.png" for row, code in enumerate(CODES))
    inputs = pixels(tmp_path / "m", draw(tmp_path / "photos", names))
    targets = torch.tensor([hub.LABELS.index(name.partition("/")[0]) for name in names])
    train = SGD | {"learning_rate": 0.01}
    trained = fine_tune(tmp_path, tmp_path / "photos", {}, train=train, freeze="trunk")
    follow(model, inputs, targets, torch.optim.SGD(model.classifier.parameters(), 0.01))
    torch.testing.assert_close(revealed(trained), dict(model.state_dict()), atol=2e-4, rtol=0)
    assert trained[0].report["trained_parameters"] == 3 * 17


def test_a_score_is_trained_in_its_own_unit(tmp_path):
    model = hub.save(tmp_path / "m", "bert", num_labels=1, **STEADY)
    scores, train = np.array(CODES) * 1.5 + 0.25, SGD | {"loss": "mse", "learning_rate": 0.01}
    trained = fine_tune(tmp_path, {**TABLE, "y": scores}, train=train, freeze="bert.embeddings")
    inputs, targets = tokens(tmp_path / "m", REVIEWS), torch.tensor(scores).float()[:, None]
    model.bert.embeddings.requires_grad_(False)
    follow(model, inputs, targets, torch.optim.SGD(model.parameters(), 0.01), F.mse_loss)
    error = F.mse_loss(first_output(model, inputs), targets).sqrt()
    assert trained[0].report["metrics"]["rmse"] == pytest.approx(error.item(), rel=5e-3)


@pytest.mark.parametrize(
    ("family", "architecture", "head", "new"),
    [
        ("distilbert", "DistilBertModel", "keep", {"pre_classifier", "classifier"}),
        ("bert", None, "new", {"classifier"}),
    ],
)
def test_a_new_head_loads_into_transformers(tmp_path, family, architecture, head, new):
    start = hub.save(tmp_path / "m", family, architecture, num_hidden_layers=1)
    table = {**TABLE, "y": ["spam" if code else "ham" for code in CODES]}
    trained = fine_tune(tmp_path, table, head=head, freeze="trunk")
    assert {name.partition(".")[0] for name in trained[0].report["new_weights"]} == new
    model = hub.make(family, num_labels=2, num_hidden_layers=1, seed=1)
    model.load_state_dict(revealed(trained))
    trunks = model.base_model.state_dict(), start.base_model.state_dict()
    torch.testing.assert_close(*trunks, atol=1e-6, rtol=0)
    columns = from_shares(tmp_path, trained, table)
    expected = first_output(model, tokens(tmp_path / "m", REVIEWS)).softmax(1)
    np.testing.assert_allclose(np.float64(columns["p_spam"]), expected[:, 1], atol=2e-3)


def test_a_kept_head_tells_nobody_which_labels_an_owner_has(tmp_path):
    hub.save(tmp_path / "m", "bert", **STEADY)
    job = {
        "task": "train",
        "data": {"owners": [0], "label": "y", **TEXT},
        "model": {"kind": "imported", "owner": 1, "freeze": "trunk"},
        "train": {"max_steps": 1},
    }
    heard = []
    for labels in ([0, 1], ["high", "high"]):
        inputs = [{"train": {"review": REVIEWS[:2], "y": labels}}, {"model": tmp_path / "m"}]
        run = watch_job(tmp_path, "replicated", inputs, **job)
        heard.append(run.heard[1][:-2])  # the last two make up the id of the run
    assert heard[0] == heard[1]


def test_gpt2_gets_a_layer_on_top(tmp_path):
    model = hub.save(tmp_path / "m", "gpt2", num_hidden_layers=1)
    data = {**TEXT, "max_tokens": 10}
    trained = fine_tune(tmp_path, TABLE, data, freeze="trunk")
    weights, ids = revealed(trained), hub.transformers.AutoTokenizer.from_pretrained(tmp_path / "m")
    states = first_output(model.transformer, ids(REVIEWS[1], return_tensors="pt"))
    logits = F.linear(states.mean(1), weights["added_head.weight"], weights["added_head.bias"])
    columns = from_shares(tmp_path, trained, TABLE, data)
    np.testing.assert_allclose(numbers(columns, "p_")[1:2], logits.softmax(1), atol=2e-3)


def test_an_onnx_model_trains_on_a_table_whose_columns_it_then_knows(tmp_path):
    random = np.random.default_rng(0)
    x, w = random.normal(size=(8, 2)), random.normal(size=(2, 3))
    onnx_file(tmp_path / "m.onnx", "y = MatMul(x, w)", "(float[N,2] x) => (float[N,3] y)", w=w)
    table = {"a": x[:, 0], "b": x[:, 1], "y": CODES}
    trained = fine_tune(tmp_path, table, {}, file="m.onnx")
    w = torch.tensor(w, requires_grad=True)
    follow(
        lambda x: [x @ w], {"x": torch.tensor(x)}, torch.tensor(CODES), torch.optim.SGD([w], 0.1)
    )
    np.testing.assert_allclose(revealed(trained)["w"], w.detach(), atol=1e-3)
    columns = from_shares(tmp_path, trained, dict(reversed(table.items())), {})
    expected = (torch.tensor(x) @ w).softmax(1).detach()
    np.testing.assert_allclose(numbers(columns, "p_"), expected, atol=1e-3)


def test_one_owner_has_the_texts_and_another_the_labels(tmp_path):
    hub.save(tmp_path / "m", "bert", **STEADY)
    train = SGD | {"learning_rate": [1e-4, 0.1]}
    data = {**TEXT, "holdout": 0.25}
    together = revealed(fine_tune(tmp_path, TABLE, data, train=train, freeze="trunk"))
    inputs = [
        {"train": {"id": range(-1, 8), "review": ["bad", *REVIEWS]}},
        {
            "train": {"y": ["no text", *TABLE["y"][::-1]], "id": range(8, -1, -1)},
            "model": tmp_path / "m",
        },
    ]
    apart = run_job(
        tmp_path,
        "emulated",
        inputs,
        task="train",
        data={"owners": [0, 1], "split": "columns", "id": "id", "label": "y", **data},
        model={"kind": "imported", "owner": 1, "freeze": "trunk"},
        train=train,
        reveal={"model": [1]},
    )
    torch.testing.assert_close(revealed(apart), together, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("labels", "data", "model", "error", "message"),
    [
        (
            [*CODES[:7], "odd"],
            {},
            {},
            InputError,
            r"row 9: the label names no one class .*head: new",
        ),
        ([*CODES[:7], 3], {}, {}, InputError, "row 9: the label names no one class"),
        (CODES, {"classes": [0, 1]}, {}, ConfigError, "data.classes: the model has 3 classes"),
        (CODES, {}, {"freeze": "bert.pool"}, ConfigError, "starts with 'bert.pool'"),
        (CODES, {}, {"freeze": ["bert", "classifier"]}, ConfigError, "nothing left to train"),
        (list("abcdefgh"), {}, {"head": "new"}, InputError, "look like measurements or ids"),
    ],
)
def test_refusals(tmp_path, labels, data, model, error, message):
    hub.save(tmp_path / "m", "bert", **STEADY)
    with pytest.raises(error, match=message) as caught:
        fine_tune(tmp_path, {**TABLE, "y": labels}, TEXT | data, **model)
    assert "odd" not in str(caught.value)


def test_a_graph_that_gives_probabilities_is_not_trained_as_if_on_logits(tmp_path):
    onnx_file(tmp_path / "m.onnx", "z = MatMul(x, w) y = Softmax(z)", w=np.ones((3, 2)))
    with pytest.raises(ConfigError, match="the model ends in softmax or sigmoid"):
        fine_tune(tmp_path, (np.ones((2, 3)), np.arange(2)), {}, file="m.onnx")
