"""A model's tokenizer files, as one definition in version 1.0 of the format of tokenizer.json.

Every release of the tokenizers library reads that version, though its release 1.0 writes only
version 2.0. So the definition is put together here, and parties need not have the same release.
"""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from mpcnet.ml.importers.blueprint import UnsupportedModelError
from mpcnet.ml.importers.hub.beside import read_json, read_text

VERSION = "1.0"
STAGES = ("normalizer", "pre_tokenizer", "post_processor", "decoder")

Definition = dict[str, Any]

_ROLES = (
    "pad_token",
    "unk_token",
    "cls_token",
    "sep_token",
    "mask_token",
    "bos_token",
    "eos_token",
)
_USUAL = {
    "bert": dict(zip(_ROLES, ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"), strict=False)),
    "roberta": dict(
        zip(_ROLES, ("<pad>", "<unk>", "<s>", "</s>", "<mask>", "<s>", "</s>"), strict=True)
    ),
    "gpt2": dict.fromkeys(("unk_token", "bos_token", "eos_token"), "<|endoftext|>"),
}
_BERT_OPTIONS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_BYTE_LEVEL = {
    "type": "ByteLevel",
    "add_prefix_space": True,
    "trim_offsets": True,
    "use_regex": True,
}
# How version 2.0 spells the splitting that `ByteLevel` does.
_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_SPLIT = {"type": "Split", "pattern": {"Regex": {"pattern": _WORDS, "syntax": "fancy_regex"}}}
_SPLIT_DEFAULTS = {"behavior": "Isolated", "invert": False}


def read_definition(path: Path, options: Mapping[str, Any]) -> Definition:
    """What is in tokenizer.json, vocab.txt or vocab.json, under tokenizer_config.json's options.

    A damaged file raises a ValueError, TypeError, KeyError or AttributeError.
    """
    if path.name == "tokenizer.json":
        parts = read_json(path)
        if parts.get("version") == "2.0":
            parts = _from_version_2(parts)
        elif parts.get("version", VERSION) != VERSION:
            raise UnsupportedModelError([f"tokenizer.json of version {str(parts['version'])[:9]}"])
    else:
        parts = _word_pieces(path, options) if path.name == "vocab.txt" else _byte_pairs(path)
        parts |= _special_tokens(parts["model"]["vocab"], path.parent, options)
    definition = {
        "version": VERSION,
        "truncation": None,
        "padding": parts.get("padding"),
        "added_tokens": parts.get("added_tokens", []),
        **{stage: parts.get(stage) for stage in STAGES},
        "model": parts["model"],
    }
    normalizer, splitter = definition["normalizer"] or {}, definition["pre_tokenizer"] or {}
    if normalizer.get("type") == "BertNormalizer":
        normalizer |= {name: options[key] for key, name in _BERT_OPTIONS.items() if key in options}
    if splitter.get("type") == "ByteLevel" and "add_prefix_space" in options:
        splitter["add_prefix_space"] = options["add_prefix_space"]
    return definition


def style_of(tokens: Collection[str]) -> str:
    """The family whose special tokens a vocabulary has."""
    return "bert" if "[CLS]" in tokens else "roberta" if "<s>" in tokens else "gpt2"


def roles_of(style: str, options: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """By role, such as "pad_token", a token's `content` and any flags."""
    named = _USUAL[style] | {role: options[role] for role in _ROLES if options.get(role)}
    return {role: _spelt_out(token) for role, token in named.items()}


def _spelt_out(token: Any) -> dict[str, Any]:
    return {"content": token} if isinstance(token, str) else dict(token)


def _word_pieces(path: Path, options: Mapping[str, Any]) -> Definition:
    words = read_text(path).removesuffix("\n").split("\n")
    return {
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": True,
            "strip_accents": None,
            "lowercase": True,
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {
            "type": "WordPiece",
            "unk_token": roles_of("bert", options)["unk_token"]["content"],
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": {word: place for place, word in enumerate(words)},
        },
    }


def _byte_pairs(path: Path) -> Definition:
    lines = read_text(path.with_name("merges.txt")).split("\n")
    merges = [line.split(" ") for line in lines if line and not line.startswith("#version")]
    unset = ("dropout", "unk_token", "continuing_subword_prefix", "end_of_word_suffix")
    return {
        "pre_tokenizer": _BYTE_LEVEL | {"add_prefix_space": False},
        "decoder": _BYTE_LEVEL,
        "model": {
            "type": "BPE",
            **dict.fromkeys(unset),
            **dict.fromkeys(("fuse_unk", "byte_fallback", "ignore_merges"), False),
            "vocab": read_json(path),
            "merges": merges,
        },
    }


def _special_tokens(
    vocabulary: Mapping[str, int], folder: Path, options: Mapping[str, Any]
) -> Definition:
    """The tokens that are matched whole, and the step that puts some of them around a text."""
    style = style_of(vocabulary)
    roles = roles_of(style, options)
    listed = {int(at): token for at, token in options.get("added_tokens_decoder", {}).items()}
    older = read_json(folder / "added_tokens.json")
    listed = {at: {"content": text} for text, at in older.items()} | listed
    tokens = {listed[at]["content"]: listed[at] for at in sorted(listed)}
    further = map(_spelt_out, options.get("additional_special_tokens") or ())
    for token in (*roles.values(), *further):
        tokens[token["content"]] = token | tokens.get(token["content"], {}) | {"special": True}
    beyond = [text for text in tokens if text not in vocabulary]  # these get their ids in order
    ids = {**vocabulary, **{text: at for at, text in enumerate(beyond, len(vocabulary))}}
    if any(ids[token["content"]] != at for at, token in listed.items()):
        raise ValueError("an added token's id is out of order")
    added = [_added(ids[text], tokens[text]) for text in sorted(tokens, key=ids.__getitem__)]
    if style == "gpt2":
        return {"added_tokens": added}
    texts = {end: roles[f"{end}_token"]["content"] for end in ("sep", "cls")}
    step: dict[str, Any] = {"type": "BertProcessing"}
    step |= {end: [text, ids[text]] for end, text in texts.items()}
    if style == "roberta":
        step |= {"type": "RobertaProcessing", "trim_offsets": True, "add_prefix_space": True}
    return {"added_tokens": added, "post_processor": step}


def _added(at: int, token: Mapping[str, Any]) -> dict[str, Any]:
    given = {"normalized": not token.get("special"), **token}
    return {"id": at, "content": token["content"], **{x: given.get(x, False) for x in _FLAGS}}


def _from_version_2(parts: Definition) -> Definition:
    """Version 2.0 has no `ByteLevel` or `Metaspace` splitter, and spells templates by their ids."""
    model, splitter = dict(parts["model"]), parts.get("pre_tokenizer")
    spacing = parts.get("piece_normalizer") or {}
    steps: list[Any] = [splitter] if splitter else []
    if splitter and splitter["type"] == "Sequence":
        steps = list(splitter["pretokenizers"])
    last = _SPLIT_DEFAULTS | steps[-1] if steps else None
    if model.pop("byte_level", False):
        splits, spaced = last == _SPLIT_DEFAULTS | _SPLIT, spacing.get("type") == "PrefixSpace"
        steps = steps[: len(steps) - splits]
        if spaced and not steps:
            spacing = {}
        steps.append(_BYTE_LEVEL | {"add_prefix_space": spaced, "use_regex": splits})
    elif spacing.get("type") == "Metaspace" and spacing["whitespace_match"] == "only_space":
        mark = {"pattern": {"String": spacing["replacement"]}, "behavior": "MergedWithNext"}
        splits = len(steps) == 1 and last == _SPLIT_DEFAULTS | {"type": "Split"} | mark
        step = {"replacement": spacing["replacement"], "prepend_scheme": spacing["prepend"]}
        steps, spacing = [{"type": "Metaspace", **step, "split": splits}, *steps[splits:]], {}
    if spacing:
        raise UnsupportedModelError([f"the tokenizer step {str(spacing.get('type'))[:40]}"])
    if any(token.get("control") for token in parts.get("added_tokens", ())):
        raise UnsupportedModelError(["a tokenizer with control tokens"])
    several = {"type": "Sequence", "pretokenizers": steps}
    return parts | {
        "added_tokens": [_added(token["id"], token) for token in parts.get("added_tokens", ())],
        "pre_tokenizer": several if len(steps) > 1 else next(iter(steps), None),
        "post_processor": _template(parts.get("post_processor")),
        "model": model,
    }


def _template(step: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
    if step is None or step["type"] != "TemplateProcessing":
        return step
    special = {}

    def piece(given: Mapping[str, Any]) -> dict[str, Any]:
        if "seq" in given:
            return {"Sequence": {"id": given["seq"], "type_id": given.get("type_id", 0)}}
        name, ids = str(given["ids"]), given["ids"]
        special[name] = {"id": name, "ids": ids, "tokens": list(map(str, ids))}
        return {"SpecialToken": {"id": name, "type_id": given.get("type_id", 0)}}

    templates = {key: list(map(piece, step[key])) for key in ("single", "pair")}
    return {"type": "TemplateProcessing", **templates, "special_tokens": special}
