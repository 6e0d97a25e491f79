"""The golden checkpoints, with what their folders leave out."""

import io
import json

import numpy as np
from safetensors.torch import load_file

from oneiro.core.interfaces import Observation


def byte_tokenizer(path):
    """The stand-in of the golden pi0.5: every byte plus 4."""
    from sentencepiece import SentencePieceTrainer

    model = io.BytesIO()
    SentencePieceTrainer.train(
        sentence_iterator=iter(["\N{SNOWMAN}"]), model_writer=model, model_type="char",
        vocab_size=261, hard_vocab_limit=False, byte_fallback=True, add_dummy_prefix=False,
        normalization_rule_name="identity", remove_extra_whitespaces=False,
        pad_id=0, eos_id=1, bos_id=2, unk_id=3, minloglevel=2,
    )  # fmt: skip
    # A second normaliser field, which protobuf merges in: spaces stay spaces.
    path.write_bytes(model.getvalue() + b"\x1a\x02\x28\x00")
    return path


def observation(golden, architecture, cameras=("main",), state=None):
    images = load_file(golden / "policies/images.safetensors")
    tasks = json.loads((golden / "policies/prompts.json").read_text())[architecture]["tasks"]
    frames = np.stack([images[name] for name in cameras], axis=1)
    return Observation(np.arange(2), frames, state, tuple(tasks))


class Given:
    """Noise that is handed out in order."""

    def __init__(self, *draws):
        self._draws = iter(draws)

    def normal(self, rows, *shape):
        return next(self._draws)
