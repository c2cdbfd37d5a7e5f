"""Generation with tiny random models, against transformers."""

import numpy as np
import pytest
import torch
from scipy import special, stats
from support import hub
from support.hub_runs import configure, privately, sample
from support.marks import slow
from support.plans import assert_planned_exactly, planned
from support.runs import SETUPS, evaluate, run_program

from mpcnet import ml
from mpcnet.errors import InputError, ProgramError, ShapeError, UnsupportedError
from mpcnet.ml import generation
from mpcnet.ml.importers.hub.reading import read

SETTINGS = "generation_config.json"
CASES = {
    "gpt2": ("gpt2", {"tie_word_embeddings": False, "scale_attn_by_inverse_layer_idx": True}),
    "gpt2 tied": ("gpt2", {}),
    "llama": ("llama", {"rope_parameters": {"rope_theta": 30.0}}),
    "mistral": ("mistral", {"sliding_window": 4}),
}


def continuations(twin, inputs, count):
    """What transformers writes after each prompt alone, filled up with its last token."""
    rows = []
    for ids, mask in zip(inputs["input_ids"], inputs["attention_mask"], strict=True):
        prompt = torch.tensor(ids[mask == 1])[None]
        options = {"max_new_tokens": count, "attention_mask": torch.ones_like(prompt)}
        new = twin.generate(prompt, do_sample=False, **options)[0, prompt.shape[1] :]
        rows.append(np.pad(new, (0, count - len(new)), "edge"))
    return np.array(rows)


def generated(folder, inputs, setup="emulated", **options):
    """The new tokens, and how often each value was opened on the way."""

    def work(model, **secrets):
        tokens = model.generate(**secrets, **options)
        opened = dict(tokens.engine.revealed)
        return tokens.reveal(), opened

    tokens, opened = privately(setup, folder, inputs, work)
    length = inputs["input_ids"].shape[1]
    assert tokens.dtype == np.int64
    assert np.array_equal(tokens[:, :length], inputs["input_ids"])
    return tokens[:, length:], opened


@pytest.mark.parametrize(
    ("setup", "case"),
    [
        *(("emulated", case) for case in ("gpt2", "llama", "mistral")),
        *slow(*((x, y) for x in ("replicated", "additive2") for y in ("gpt2 tied", "llama"))),
    ],
)
def test_greedy_tokens(tmp_path, setup, case):
    family, settings = CASES[case]
    twin = hub.make(family, **settings)
    if family == "gpt2":
        twin.transformer.wpe.weight.data *= 4  # else a tied model only repeats its last token
    inputs, count = sample(twin.config), 5
    twin.generation_config.eos_token_id = int(continuations(twin, inputs, count)[0, 1])
    twin.save_pretrained(tmp_path)
    expected = continuations(twin, inputs, count)
    assert len(np.unique(expected)) > 3
    tokens, opened = generated(tmp_path, inputs, setup, max_new_tokens=count)
    assert tokens.tolist() == expected.tolist()
    assert not opened


def test_padding_anywhere_moves_to_the_front():
    ids, present = (
        np.array([[5, 6, 7, 8]] * 4),
        np.array([[1, 0, 1, 0], [1] * 4, [0, 1, 1, 0], [0] * 4]),
    )
    moved, mask = evaluate("emulated", generation.left_padded, ids, present == 1)
    assert moved.tolist() == [[0, 0, 5, 7], [5, 6, 7, 8], [0, 0, 6, 7], [0] * 4]
    assert np.array_equal(mask, moved > 0)


def test_up_to_the_last_position(tmp_path):
    twin = hub.save(tmp_path, "gpt2", max_position_embeddings=8)
    ids = sample(twin.config)["input_ids"][:1]

    def work(model, input_ids):
        with pytest.raises(ShapeError, match="8 positions, too few for 7 tokens and 3 new ones"):
            model.generate(input_ids, max_new_tokens=3)
        with pytest.raises(ProgramError, match="max_new_tokens must be a whole number"):
            model.generate(input_ids, max_new_tokens=0)
        for temperature in (-1, np.nan, np.inf, "1"):
            with pytest.raises(ProgramError, match="temperature must be"):
                model.generate(input_ids, max_new_tokens=1, temperature=temperature)
        return [model.generate(x, max_new_tokens=n).reveal() for x, n in [(input_ids, 2), (ids, 1)]]

    expected = twin.generate(torch.tensor(ids), max_new_tokens=2, do_sample=False).tolist()[0]
    two, one = privately("emulated", tmp_path, {"input_ids": ids}, work)
    assert (two.tolist(), one.tolist()) == ([expected], [expected[:-1]])


@pytest.mark.parametrize("setup", ["emulated", *slow("replicated", "fantastic4")])
def test_stopping_at_any_of_several_ends(tmp_path, setup):
    twin = hub.make("llama", num_hidden_layers=1)
    inputs = sample(twin.config)
    ends = continuations(twin, inputs, 3).diagonal().tolist()
    twin.generation_config.eos_token_id = ends
    twin.save_pretrained(tmp_path)
    assert read(tmp_path).blueprint.config.end_tokens == tuple(ends)
    tokens, opened = generated(tmp_path, inputs, setup, max_new_tokens=6, stop=True)
    assert tokens.tolist() == continuations(twin, inputs, 6).tolist()
    everyone = tuple(range(SETUPS[setup][1]))
    opened = {key: times for key, times in opened.items() if "left the range" not in key[0]}
    assert opened == {(generation.ENDED, (), everyone): 3}


@pytest.mark.parametrize("setup", ["replicated", *slow("additive2")])
def test_a_dry_run_counts_every_step(tmp_path, setup):
    twin = hub.save(tmp_path, "llama", num_hidden_layers=1, eos_token_id=0)
    twin.lm_head.weight.data[:] = 0  # so that it ends at once, or by chance if it samples
    twin.save_pretrained(tmp_path)
    inputs = [{"ids": np.array([[5, 6]])}, {"model": tmp_path}]

    def program(**options):
        def run(party):
            model = ml.load(party, "model", owner=1)
            model.generate(party.input("ids", owner=0), max_new_tokens=3, **options).reveal()

        return run

    stopping = planned(setup, program(stop=True), inputs)
    assert [x["times"] for x in stopping.revealed if x["what"] == generation.ENDED] == [2]
    assert stopping.rounds > planned(setup, program(), inputs).rounds
    assert_planned_exactly(setup, program(temperature=0.7), inputs)


def test_the_example_in_the_docs(tmp_path, pytestconfig):
    page = (pytestconfig.rootpath / "docs/reference/huggingface.md").read_text("utf-8")
    exec(page.split("```python")[2].split("```")[0], names := {"ml": ml})
    inputs = sample(hub.save(tmp_path, "llama", num_hidden_layers=1).config)
    tokens, unseen = run_program("emulated", names["write"], [inputs, {"model": tmp_path}]).results
    assert (tokens.shape, unseen) == ((3, 11), None)
    assert np.array_equal(tokens[:, :7], inputs["input_ids"])


def test_a_repetition_penalty(tmp_path):
    twin = hub.make("qwen2", num_hidden_layers=1, tie_word_embeddings=True)
    inputs = sample(twin.config)
    plain = continuations(twin, inputs, 4)
    twin.generation_config.repetition_penalty = 1.7
    twin.save_pretrained(tmp_path)
    expected = continuations(twin, inputs, 4)
    assert (expected != plain).any()
    assert generated(tmp_path, inputs, max_new_tokens=4)[0].tolist() == expected.tolist()


def test_options_of_generation_are_refused_when_they_would_matter(tmp_path):
    hub.save(tmp_path, "gpt2", num_hidden_layers=1)
    inputs = {"input_ids": np.array([[5]])}
    configure(tmp_path, SETTINGS, do_sample=True, top_p=0.9, top_k=20, num_beams=1)
    assert generated(tmp_path, inputs, max_new_tokens=1)[0].shape == (1, 1)
    with pytest.raises(UnsupportedError, match=r"with top_k, top_p, .* use a temperature of 0"):
        generated(tmp_path, inputs, temperature=1)
    (tmp_path / SETTINGS).unlink()  # older models have these keys in config.json
    configure(tmp_path, no_repeat_ngram_size=2, forced_bos_token_id=0)
    with pytest.raises(UnsupportedError, match="with no_repeat_ngram_size, forced_bos_token_id,"):
        generated(tmp_path, inputs)
    configure(tmp_path, SETTINGS, repetition_penalty=0)
    with pytest.raises(InputError, match=r"generation_config\.json: repetition_penalty: Input"):
        read(tmp_path)


def assert_drawn_from(tokens, probabilities):
    """It fails by chance in one run of ten million."""
    counts = np.bincount(tokens, minlength=len(probabilities))
    assert stats.chisquare(counts, probabilities * len(tokens)).pvalue > 1e-7


@pytest.mark.parametrize("setup", ["emulated", "replicated", *slow("additive2", "fantastic4")])
def test_samples_follow_the_softmax(setup):
    logits = np.array([-60, 1.0, 3.0, 0.0, 2.5, -1.0, -60]) + 1000
    tokens = evaluate(setup, generation.sample, np.tile(logits, (4000, 1)))
    assert set(tokens) == {1, 2, 3, 4, 5}
    assert_drawn_from(tokens - 1, special.softmax(logits[1:-1]))


@pytest.mark.slow
def test_a_tail_of_tokens_below_the_last_place_is_sampled():
    logits = np.r_[0, np.full(1000, -9.5)]
    tokens = evaluate(
        "emulated", generation.sample, np.tile(logits, (2000, 1)), precision=12, rounding="nearest"
    )
    first = special.softmax(logits)[0]
    assert_drawn_from((tokens > 0).astype(int), np.array([first, 1 - first]))


def test_the_temperature_divides_the_logits(tmp_path):
    settings = {"vocab_size": 4, "bos_token_id": None, "eos_token_id": None, "hidden_size": 8}
    twin = hub.save(tmp_path, "llama", num_hidden_layers=1, **settings)
    inputs = {"input_ids": np.full((1500, 1), 2)}
    logits = twin(torch.tensor([[2]])).logits[0, 0].detach().double().numpy()
    assert np.abs(special.softmax(logits / 5) - special.softmax(logits)).max() > 0.1
    tokens, opened = generated(tmp_path, inputs, max_new_tokens=1, temperature=5)
    assert_drawn_from(tokens[:, 0], special.softmax(logits / 5))
    assert not opened
