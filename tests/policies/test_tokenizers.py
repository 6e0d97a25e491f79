"""`.ci/installs` also runs this with the oldest and the newest tokenizers that `vla` allows."""

import json

import pytest

from oneiro.core.errors import OneiroError
from oneiro.policies.vla.text import Tokenizer

pytest.importorskip("tokenizers", reason="needs the extra `vla`")

PIECES = ["<unk>", "<s>", "▁", "g", "o", "▁g", "▁go"]


def write_tokenizer(path):
    """In the form of Llama's, which OpenVLA has. It would pad, truncate and add a first token."""
    first = {"SpecialToken": {"id": "<s>", "type_id": 0}}
    text = {"Sequence": {"id": "A", "type_id": 0}}
    content = {
        "version": "1.0",
        "truncation": {
            "direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0,
        },
        "padding": {
            "strategy": {"Fixed": 16}, "direction": "Right", "pad_to_multiple_of": None,
            "pad_id": 0, "pad_type_id": 0, "pad_token": "<unk>",
        },
        "added_tokens": [],
        "normalizer": {
            "type": "Sequence",
            "normalizers": [
                {"type": "Prepend", "prepend": "▁"},
                {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
            ],
        },
        "pre_tokenizer": None,
        "post_processor": {
            "type": "TemplateProcessing", "single": [first, text],
            "pair": [first, text, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
        },
        "decoder": None,
        "model": {
            "type": "BPE", "unk_token": "<unk>", "byte_fallback": True, "fuse_unk": True,
            "vocab": {piece: number for number, piece in enumerate(PIECES)},
            "merges": ["▁ g", "▁g o"],
        },
    }  # fmt: skip
    bytes_ = {f"<0x{byte:02X}>": len(PIECES) + byte for byte in range(256)}
    content["model"]["vocab"] |= bytes_
    path.write_text(json.dumps(content))
    return path


def test_a_prompt_is_neither_padded_nor_cut_nor_marked(tmp_path):
    tokenizer = Tokenizer(write_tokenizer(tmp_path / "tokenizer.json"), 512)
    assert tokenizer("go og!") == [6, 2, 4, 3, len(PIECES) + ord("!")]


@pytest.mark.parametrize("content", ["{", "[]", '{"model": {"type": "Unheard of"}}'])
def test_another_file_is_refused(tmp_path, content):
    (path := tmp_path / "tokenizer.json").write_text(content)
    with pytest.raises(OneiroError, match="is not a tokenizer"):
        Tokenizer(path, 512)
