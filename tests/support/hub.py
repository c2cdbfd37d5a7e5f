"""Tiny random Hugging Face models, made and saved by transformers, with their tokenizers' files."""

import json
import string

import torch
import transformers
from safetensors.torch import save_file
from tokenizers.pre_tokenizers import ByteLevel

WORDS = "the a film plot was is not very good bad and i it".split()  # noqa: SIM905
WORD_PIECES = [
    *("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ".", ",", "!"),
    *WORDS,
    *(letter for letter in string.ascii_lowercase if letter not in WORDS),
    *(f"##{letter}" for letter in string.ascii_lowercase),
]
MERGES = [("Ġ", "t"), ("h", "e"), ("Ġt", "he"), ("i", "s"), ("Ġ", "is"), ("o", "o")]
_BYTE_PAIRS = [*sorted(ByteLevel.alphabet()), *map("".join, MERGES)]
VOCABULARIES = {
    "bert": WORD_PIECES,
    "distilbert": WORD_PIECES,
    "roberta": ["<s>", "<pad>", "</s>", "<unk>", *_BYTE_PAIRS, "<mask>"],
    "gpt2": [*_BYTE_PAIRS, "<|endoftext|>"],
    "mpnet": ["<s>", "<pad>", "</s>", "<mask>", *WORD_PIECES[1:]],
}
VOCABULARIES["xlm-roberta"] = VOCABULARIES["roberta"]
VOCABULARIES |= dict.fromkeys(("llama", "mistral", "qwen2"), VOCABULARIES["gpt2"])
LABELS = ("low", "middle", "high")

_STACK = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
_TEXT = {**_STACK, "max_position_embeddings": 40}
_END = len(VOCABULARIES["gpt2"]) - 1

# family: its class with a head, and its settings
FAMILIES = {
    "bert": ("BertForSequenceClassification", {**_TEXT, "intermediate_size": 24}),
    "distilbert": ("DistilBertForSequenceClassification", {**_TEXT, "hidden_dim": 24}),
    "roberta": (
        "RobertaForSequenceClassification",
        {**_TEXT, "intermediate_size": 24, "type_vocab_size": 1, "layer_norm_eps": 1e-5},
    ),
    "gpt2": ("GPT2LMHeadModel", {**_TEXT, "bos_token_id": _END, "eos_token_id": _END}),
    "vit": (
        "ViTForImageClassification",
        {**_STACK, "intermediate_size": 24, "image_size": 16, "patch_size": 8},
    ),
    "resnet": (
        "ResNetForImageClassification",
        {"embedding_size": 4, "hidden_sizes": [8, 16], "depths": [2, 1]},
    ),
}
_ROTARY = {
    **FAMILIES["gpt2"][1],
    "intermediate_size": 24,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
EVERY_FAMILY = FAMILIES | {
    "xlm-roberta": ("XLMRobertaForSequenceClassification", FAMILIES["roberta"][1]),
    "mpnet": ("MPNetForSequenceClassification", FAMILIES["bert"][1]),
    "llama": ("LlamaForCausalLM", _ROTARY),
    "mistral": ("MistralForCausalLM", _ROTARY),
    "qwen2": ("Qwen2ForCausalLM", _ROTARY),
}
# The families whose own tokenizer needs other files than these
_TOKENIZERS = {
    "xlm-roberta": "RobertaTokenizer",
    "llama": "GPT2Tokenizer",
    "mistral": "GPT2Tokenizer",
}
PREPROCESSORS = {
    "vit": {
        "image_processor_type": "ViTImageProcessor",
        "size": {"height": 16, "width": 16},
        "image_mean": [0.5, 0.5, 0.5],
        "image_std": [0.5, 0.5, 0.5],
    },
    "resnet": {
        "feature_extractor_type": "ConvNextFeatureExtractor",
        "size": 16,
        "crop_pct": 0.875,
        "resample": 3,
        "image_mean": [0.485, 0.456, 0.406],
        "image_std": [0.229, 0.224, 0.225],
    },
}

transformers.logging.disable_progress_bar()


def make(family, architecture=None, seed=0, **settings):
    """A model in eval mode, in which every weight is large enough to matter."""
    default, usual = EVERY_FAMILY[family]
    kind = getattr(transformers, architecture or default)
    if family in VOCABULARIES:
        usual = {**usual, "vocab_size": len(VOCABULARIES[family])}
    if "Classification" in kind.__name__ and "num_labels" not in settings:
        usual = {**usual, "id2label": dict(enumerate(LABELS))}
    model = kind(kind.config_class(**{**usual, **settings})).eval()
    generator = torch.Generator().manual_seed(seed)
    for name, x in model.state_dict().items():
        if x.ndim == 1 and name.endswith(("weight", "running_var")):
            x.uniform_(0.5, 1.5, generator=generator)
        elif x.ndim:
            x.normal_(0, 1.2 / x[0].numel() ** 0.5 if x.ndim > 1 else 0.2, generator=generator)
    return model


def save(folder, family, architecture=None, seed=0, **settings):
    """Write a model, with its vocabulary or its settings for images. Returns the model."""
    model = make(family, architecture, seed, **settings)
    model.save_pretrained(folder)
    if family in PREPROCESSORS:
        files = {"preprocessor_config.json": json.dumps(PREPROCESSORS[family])}
    elif "[UNK]" in VOCABULARIES[family]:
        files = {"vocab.txt": "".join(f"{piece}\n" for piece in VOCABULARIES[family])}
    else:
        files = {
            "vocab.json": json.dumps({token: at for at, token in enumerate(VOCABULARIES[family])}),
            "merges.txt": "#version: 0.2\n" + "".join(f"{a} {b}\n" for a, b in MERGES),
        }
    if family in _TOKENIZERS:
        files["tokenizer_config.json"] = json.dumps({"tokenizer_class": _TOKENIZERS[family]})
    for name, text in files.items():
        (folder / name).write_text(text, encoding="utf-8")
    return model


def add_modules(folder, pooling, *steps):
    """Make a saved trunk a sentence-transformers model. `pooling` is that module's config.

    A step is "Normalize", or a Dense module's config and its `torch.nn.Linear`.
    """
    listed = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for at, step in enumerate([(pooling, None), *steps], 1):
        kind = "Pooling" if at == 1 else step if isinstance(step, str) else "Dense"
        listed.append({"path": f"{at}_{kind}", "type": f"sentence_transformers.models.{kind}"})
        if not isinstance(step, str):
            (part := folder / listed[-1]["path"]).mkdir(exist_ok=True)
            (part / "config.json").write_text(json.dumps(step[0]))
        if kind == "Dense":
            save_file(step[1].state_dict(prefix="linear."), part / "model.safetensors")
    modules = [{"idx": at, "name": str(at), **module} for at, module in enumerate(listed)]
    (folder / "modules.json").write_text(json.dumps(modules))
