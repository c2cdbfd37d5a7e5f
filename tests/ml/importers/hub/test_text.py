"""Tokenizers give transformers' ids, from each kind of files."""

import json

import numpy as np
import pytest
import tokenizers
from support import hub

from mpcnet.errors import InputError
from mpcnet.ml.importers.blueprint import UnsupportedModelError
from mpcnet.ml.importers.hub.text import Tokenizer, read_tokenizer

TEXTS = [
    "The film was VERY good!",
    "Très bïen, İt is\tnot\n\u200bbad\x00 ",
    "好a映画 🙂👩‍👩‍👧 it",
    " a [MASK] <mask> is </s> [sep] <|endoftext|> extra",
    "x" * 101,
    " ",
]
LENGTH = 110


def agree(folder, *columns, length=LENGTH, truncate=False):
    theirs = hub.transformers.AutoTokenizer.from_pretrained(folder)
    theirs.pad_token = theirs.pad_token or theirs.eos_token
    expected = theirs(*columns, padding="max_length", max_length=length, truncation=truncate)
    public = Tokenizer.model_validate_json(read_tokenizer(folder).model_dump_json())
    texts = columns[0] if len(columns) == 1 else list(zip(*columns, strict=True))
    ids, mask, types = public.encode(texts, length, truncate).swapaxes(0, 1)
    assert ids.tolist() == expected["input_ids"]
    assert mask.tolist() == expected["attention_mask"]
    np.testing.assert_array_equal(types, expected.get("token_type_ids", 0))
    return theirs


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("bert", {}),
        ("bert", {"do_lower_case": False, "tokenize_chinese_chars": False}),
        ("bert", {"strip_accents": False, "truncation_side": "left"}),
        ("distilbert", {"do_lower_case": False, "strip_accents": True}),
        ("roberta", {}),
        ("roberta", {"add_prefix_space": True}),
        ("gpt2", {}),
    ],
)
def test_ids_are_those_of_transformers(tmp_path, family, options):
    hub.save(tmp_path, family, num_hidden_layers=1)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(options))
    (tmp_path / "added_tokens.json").write_text(
        json.dumps({"extra": len(hub.VOCABULARIES[family])})
    )
    for saved in (False, True):
        theirs = agree(tmp_path, TEXTS + [""] * (family != "gpt2"))
        agree(tmp_path, TEXTS, length=7, truncate=True)
        agree(tmp_path, TEXTS, TEXTS[::-1], length=12, truncate=True)
        if not saved:  # as tokenizer.json, with padding and truncation of its own
            theirs.save_pretrained(tmp_path)
            own = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
            own.enable_truncation(5, direction=theirs.truncation_side)
            own.enable_padding(length=200, pad_id=theirs.pad_token_id, pad_token=theirs.pad_token)
            own.save(str(tmp_path / "tokenizer.json"))


def test_a_file_that_tokenizers_1_wrote_serves_under_any_release(tmp_path):
    """The steps are spelt as release 1.0.1 of the library saves those of RoBERTa."""
    words = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
    single = [{"ids": [0]}, {"seq": "A"}, {"ids": [1]}]
    saved = {
        "version": "2.0",
        "piece_normalizer": {"type": "PrefixSpace"},
        "pre_tokenizer": {
            "type": "Split",
            "pattern": {"Regex": {"pattern": words, "syntax": "fancy_regex"}},
        },
        "post_processor": {
            "type": "TemplateProcessing",
            "single": single,
            "pair": [{"ids": [0]}, {"seq": "A"}, {"ids": [1, 1]}, {"seq": "B"}, {"ids": [1]}],
        },
        "model": {
            "type": "BPE",
            "byte_level": True,
            "vocab": {"<s>": 0, "</s>": 1, "a": 2, "b": 3, "Ġ": 4, "Ġa": 5},
            "merges": [["Ġ", "a"]],
        },
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(saved))
    rows = read_tokenizer(tmp_path).encode([("a b", "a")], 8)
    assert rows[0, 0].tolist() == [0, 5, 4, 3, 1, 1, 5, 1]
    saved["pre_tokenizer"]["pattern"]["Regex"]["pattern"] = "a+"
    saved["piece_normalizer"] = None
    (tmp_path / "tokenizer.json").write_text(json.dumps(saved))
    with pytest.raises(UnsupportedModelError, match="Split with a pattern"):
        read_tokenizer(tmp_path)


def test_a_template_cannot_multiply_a_text(tmp_path):
    hub.save(tmp_path, "bert", num_hidden_layers=1)
    own = tokenizers.Tokenizer.from_str(read_tokenizer(tmp_path).definition)
    own.post_processor = tokenizers.processors.TemplateProcessing("$A $A")
    own.save(str(tmp_path / "tokenizer.json"))
    with pytest.raises(UnsupportedModelError, match="TemplateProcessing that repeats a text"):
        read_tokenizer(tmp_path)


def test_steps_that_run_a_pattern_are_refused_at_the_owner_and_by_its_peers(tmp_path):
    hub.save(tmp_path, "bert", num_hidden_layers=1)
    good = read_tokenizer(tmp_path)
    step = {"type": "Replace", "pattern": {"Regex": "a+"}, "content": "b"}
    nested = {"normalizer": {"type": "Sequence", "normalizers": [step]}}
    definition = json.dumps(json.loads(good.definition) | nested)
    for change in ({"definition": definition}, {"definition": "[]"}, {"size": 5}):
        with pytest.raises(InputError, match="tokenizer does not work"):
            Tokenizer(**good.model_dump() | change).encode(["a"], 8)
    (tmp_path / "tokenizer.json").write_text(definition)
    with pytest.raises(UnsupportedModelError, match="the tokenizer step Replace"):
        read_tokenizer(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tokenizer.json", '{"model": {"type": "BPE"', "does not hold a JSON object"),
        ("tokenizer.json", '{"model": {}}', "is damaged"),
        ("vocab.json", '{"a": 0}', r"cannot read .*merges\.txt"),
        ("vocab.txt", "[CLS]\n[SEP]\na\n", "is damaged"),
    ],
)
def test_damaged_files(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=message):
        read_tokenizer(tmp_path)
