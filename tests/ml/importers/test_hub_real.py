"""Published models with a process for each party, against transformers. They are downloaded."""

from operator import attrgetter, itemgetter

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from sklearn.datasets import load_sample_images

import mpcnet
from mpcnet import ml
from mpcnet.preproc.dealer import peak_memory

pytestmark = pytest.mark.slow

SENTENCES = [
    "A warm, funny and finally moving film.",
    "Dull.",
    "It is not that I hated it; I just never cared.",
    "The 2nd act drags, but Zoë's performance (wow!) saves it",
    "The train leaves at noon.",
]


def privately(name, inputs, protocol="replicated", read=itemgetter(0), **generation):
    """The run of a program in which party 0 has the inputs, and party 1 the model."""
    arrays = {key: np.asarray(x) for key, x in inputs.items()}
    keys = list(arrays)

    def program(party):
        model = ml.load(party, "model", owner=1)
        secrets = {key: party.input(key, owner=0) for key in keys}
        with ml.no_grad(), party.phase("model"):
            result = (
                model.generate(**secrets, **generation) if generation else read(model(**secrets))
            )
        return result.reveal(to=0), peak_memory()

    owners = [arrays, {"model": name}]
    if protocol == "additive":
        run = mpcnet.run_local(program, owners, protocol, "dealer")
    else:
        run = mpcnet.run_local(program, [*owners, {}], protocol)
    phases = [report["phases"].get("model", {}) for report in run.reports]
    sent, peak = sum(x.get("bytes_sent", 0) for x in phases), max(x for _, x in run.results)
    print(f"{name} on {arrays[keys[0]].shape}: {sent:,} bytes in {phases[0]['rounds']:,} rounds")
    print(f"a party's memory peaks at {peak:,} bytes")
    return run


def tokenized(name, *texts, padding=True, **options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return dict(tokenizer(*texts, padding=padding, return_tensors="pt", **options))


@torch.no_grad()
def both(kind, name, inputs, protocol="replicated"):
    run = privately(name, inputs, protocol)
    return run, run.results[0][0], kind.from_pretrained(name)(**inputs)[0].numpy()


def test_sentiment():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    kind = transformers.AutoModelForSequenceClassification
    _, *logits = both(kind, name, tokenized(name, SENTENCES))
    result, expected = (torch.tensor(x).softmax(1).numpy() for x in logits)
    print(f"error {np.abs(result - expected).max():.2g}")
    np.testing.assert_allclose(result, expected, atol=0.01)


@pytest.mark.parametrize("protocol", ["replicated", "additive"])
def test_ranking(protocol):
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    inputs = tokenized(name, ["When does the train leave?"] * len(SENTENCES), SENTENCES)
    kind = transformers.AutoModelForSequenceClassification
    _, result, expected = both(kind, name, inputs, protocol)
    print(f"error {np.abs(result - expected).max():.2g}")
    np.testing.assert_allclose(result, expected, atol=0.05)


@pytest.mark.parametrize("name", ["microsoft/resnet-50", "google/vit-base-patch16-224"])
def test_images(name):
    picture = Image.fromarray(load_sample_images().images[1]).resize((224, 224))
    pixels = torch.tensor(np.array(picture)).permute(2, 0, 1)[None] / 127.5 - 1
    kind = transformers.AutoModelForImageClassification
    _, result, expected = both(kind, name, {"pixel_values": pixels})
    print(f"error {np.abs(result - expected).max():.2g}")
    assert result.argmax() == expected.argmax()
    np.testing.assert_allclose(result, expected, atol=0.1)


def test_entities():
    name = "dslim/bert-base-NER"
    inputs = tokenized(name, ["Ada Lovelace left London for Siemens.", "Zoë speaks Dutch"])
    _, result, expected = both(transformers.AutoModelForTokenClassification, name, inputs)
    result, expected = (x[inputs["attention_mask"].numpy() == 1] for x in (result, expected))
    print(f"error {np.abs(result - expected).max():.2g}")
    assert len(set(expected.argmax(1))) > 3
    assert result.argmax(1).tolist() == expected.argmax(1).tolist()


@torch.no_grad()
def test_answers():
    name = "distilbert/distilbert-base-cased-distilled-squad"
    questions = ["When does the train leave?", "From where?"]
    inputs = tokenized(name, questions, ["The train leaves platform nine at noon."] * 2)
    twin = transformers.AutoModelForQuestionAnswering.from_pretrained(name)
    expected = np.stack(twin(**inputs)[:2])
    result = privately(name, inputs, read=np.stack).results[0][0]
    print(f"error {np.abs(result - expected).max():.2g}")
    assert result.argmax(2).tolist() == expected.argmax(2).tolist()


@pytest.mark.parametrize(
    ("name", "normalized"),
    [
        ("all-MiniLM-L6-v2", True),
        ("all-mpnet-base-v2", True),
        ("paraphrase-multilingual-MiniLM-L12-v2", False),
    ],
)
@torch.no_grad()
def test_sentence_embeddings(name, normalized):
    """The expected values follow each model's card."""
    name = f"sentence-transformers/{name}"
    inputs = tokenized(name, SENTENCES[:2])
    states = transformers.AutoModel.from_pretrained(name)(**inputs)[0]
    mask = inputs["attention_mask"][..., None]
    expected = (states * mask).sum(1) / mask.sum(1)
    expected = (torch.nn.functional.normalize(expected) if normalized else expected).numpy()
    result = privately(name, inputs, read=attrgetter("sentence_embedding")).results[0][0]
    print(f"error {np.abs(result - expected).max():.2g}")
    np.testing.assert_allclose(result, expected, atol=3e-3)


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_generation(name):
    prompts = ["The capital of France is", "Once upon a time, there was a", "In 1969"]
    inputs = tokenized(name, prompts, padding_side="left")
    twin = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    expected = twin.generate(**inputs, max_new_tokens=10, do_sample=False)
    run = privately(name, inputs, max_new_tokens=10)
    assert run.results[0][0].tolist() == expected.tolist()


@pytest.mark.parametrize("protocol", ["replicated", "additive"])
def test_the_cost_of_bert(protocol):
    name = "google-bert/bert-base-uncased"
    inputs = tokenized(name, [" ".join(SENTENCES)], padding="max_length", max_length=128)
    run, result, expected = both(transformers.AutoModel, name, inputs, protocol)
    print(f"error {np.abs(result - expected).max():.2g}")
    np.testing.assert_allclose(result, expected, atol=0.02)
    assert max(peak for _, peak in run.results) < 5e9
    if protocol == "replicated":
        assert sum(report["bytes_sent"] for report in run.reports) < 6.5e9
