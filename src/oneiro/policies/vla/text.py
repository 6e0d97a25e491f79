"""Finding, reading and making tokenizers."""

from __future__ import annotations

import io
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from oneiro.core.errors import OneiroError, needing_extra
from oneiro.core.files import read_text, refuse_placeholder, write_bytes
from oneiro.core.hub import local_folder

TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "paligemma_tokenizer.model")
MAX_TOKENIZER_BYTES = 64 * 2**20
NEW_VOCABULARY = 512
UNPADDED = {"padding": None, "truncation": None}


def find_tokenizer(folder: Path, given: str | None) -> Path | None:
    place = local_folder(Path(given), TOKENIZER_FILES) if given else folder
    path = next((p for p in (place, *(place / n for n in TOKENIZER_FILES)) if p.is_file()), None)
    if given and not path:
        raise OneiroError(
            f"{given}, which is to be the tokenizer of {folder}, is no file and holds none of "
            f"{', '.join(TOKENIZER_FILES)}. Give the right path with --vla.tokenizer."
        )
    return path


class Tokenizer:
    """A `tokenizer.json`, or a SentencePiece model. It adds no special tokens."""

    def __init__(self, path: Path, vocabulary: int) -> None:
        refuse_placeholder(path)
        if path.stat().st_size > MAX_TOKENIZER_BYTES:
            raise OneiroError(f"{path} is over the limit of {MAX_TOKENIZER_BYTES >> 20} MiB.")
        self._path, self._vocabulary, is_json = path, vocabulary, path.suffix.casefold() == ".json"
        with needing_extra(str(path), "tokenizers" if is_json else "sentencepiece", "vla"):
            if is_json:
                from tokenizers import Tokenizer as Fast
            else:
                from sentencepiece import SentencePieceProcessor
        try:
            if is_json:
                fast: Any = Fast.from_str(json.dumps(json.loads(read_text(path)) | UNPADDED))
                fast = fast.compile() if hasattr(fast, "compile") else fast  # From 1.0 on.
                self._encode = lambda text: fast.encode(text, add_special_tokens=False).ids
            else:
                self._encode = SentencePieceProcessor(model_proto=path.read_bytes()).encode
        except Exception as error:  # Neither library has an error of its own.
            raise OneiroError(
                f"{path} is not a tokenizer ({error!s:.100}). Download it again."
            ) from None

    def __call__(self, text: str) -> list[int]:
        try:
            ids = list(self._encode(text))
        except Exception as error:
            raise OneiroError(
                f"{self._path} cannot spell {text!r:.80} ({error!s:.100}). Download it again."
            ) from None
        if max(ids, default=0) >= self._vocabulary:
            raise OneiroError(
                f"{self._path} gives token {max(ids)}, and the policy knows {self._vocabulary}. "
                "Give its own tokenizer with --vla.tokenizer."
            )
        return ids


def write_tokenizer(path: Path, texts: Sequence[str], bos: int, pad: int) -> None:
    """A SentencePiece model of these texts' words, which spells any others in bytes."""
    with needing_extra("A new tokenizer", "sentencepiece", "vla"):
        from sentencepiece import SentencePieceTrainer
    eos, unknown = sorted({0, 1, 2, 3} - {bos, pad})
    model = io.BytesIO()
    SentencePieceTrainer.train(
        sentence_iterator=iter([text.replace("\n", " ") or "-" for text in texts]),
        model_writer=model, model_type="bpe", vocab_size=NEW_VOCABULARY, hard_vocab_limit=False,
        byte_fallback=True, character_coverage=0.98, normalization_rule_name="identity",
        remove_extra_whitespaces=False, bos_id=bos, pad_id=pad, eos_id=eos, unk_id=unknown,
        minloglevel=2,
    )  # fmt: skip
    write_bytes(path, model.getvalue())
