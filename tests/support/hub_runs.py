"""Inputs for the tiny Hugging Face models, and programs on them."""

import json

import numpy as np
import torch
from support import hub
from support.runs import run_program

from mpcnet import ml

MASK = np.array([[1] * 7, [1, 1, 1, 0, 0, 0, 0], [0, 0, 1, 1, 1, 1, 1]])
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 50.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}


def configure(folder, name="config.json", **changes):
    """None removes a key."""
    path = folder / name
    settings = (json.loads(path.read_text()) if path.exists() else {}) | changes
    path.write_text(json.dumps({k: x for k, x in settings.items() if x is not None}))


def sample(config):
    """Images, or three texts: full, padded on the right, and padded on the left."""
    rng = np.random.default_rng(1)
    if config.model_type in hub.PREPROCESSORS:
        size = np.broadcast_to(getattr(config, "image_size", (21, 18)), 2)
        return {"pixel_values": rng.normal(size=(3, config.num_channels, *size))}
    ids = np.where(MASK, rng.integers(5, config.vocab_size, MASK.shape), config.pad_token_id or 0)
    inputs = {"input_ids": ids, "attention_mask": MASK}
    if hasattr(config, "type_vocab_size"):
        inputs["token_type_ids"] = rng.integers(config.type_vocab_size, size=MASK.shape)
    return inputs


def in_torch(inputs):
    return {k: torch.tensor(x.astype("f") if x.dtype == float else x) for k, x in inputs.items()}


def privately(setup, folder, inputs, work, **options):
    """`work(model, **secrets)` at party 0, which has the inputs. Party 1 has the model."""

    def program(party):
        model = ml.load(party, "model", owner=1)
        return work(model, **{name: party.input(name, owner=0) for name in inputs})

    return run_program(setup, program, [inputs, {"model": folder}], **options).results[0]
