"""Runs in the interpreter that has lerobot: makes tiny SmolVLAs, and runs `oneiro` on them.

It prints what it saw as JSON, for test_smolvla.py to judge.
"""

import contextlib
import io
import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import transformers
from lerobot.configs import FeatureType, PolicyFeature
from lerobot.policies.factory import make_pre_post_processors
from lerobot.policies.smolvla.configuration_smolvla import SmolVLAConfig
from lerobot.policies.smolvla.modeling_smolvla import SmolVLAPolicy
from lerobot.processor import AbsoluteActionsProcessorStep, RelativeActionsProcessorStep
from paying import pay_now_and_then
from safetensors.torch import load_file, save_file
from scenes import SPEC
from tokenizers import Tokenizer, models, pre_tokenizers
from vlas import Given

from oneiro.backend.weights import CPU
from oneiro.cli.main import main
from oneiro.core.interfaces import Observation
from oneiro.core.spec import Padded
from oneiro.policies.loading import open_policy

IMAGES = "observation.images."
# As after fine-tuning the base model: its own names, another order, and one that the robot lacks.
RENAMES = {IMAGES + "right": IMAGES + "camera1", IMAGES + "left": IMAGES + "camera2"}
TEXTS = ("push the dot", "push the dot and stop", "stop")
HORIZON, PADDED = 10, 4
ARM = replace(SPEC, height=12, width=20, state=("push", "grip"), padded=(Padded("left", 6, 20),))


def write_backbone(folder, dtype):
    special = {"image_token": "<image>", "fake_image_token": "<f>", "global_image_token": "<g>"}
    words = ["<pad>", "<unk>", *special.values(), *TEXTS[1].split()]
    plain = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "<unk>"))
    plain.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=plain, pad_token="<pad>", unk_token="<unk>", extra_special_tokens=special
    )
    pictures = transformers.SmolVLMImageProcessor()
    videos = transformers.SmolVLMVideoProcessor()
    transformers.SmolVLMProcessor(pictures, tokenizer, videos).save_pretrained(folder)
    size = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    text = {"num_hidden_layers": 2, "num_key_value_heads": 1, "head_dim": 8, "vocab_size": 16}
    transformers.SmolVLMConfig(
        vision_config=size | {"num_hidden_layers": 1, "image_size": 32, "patch_size": 8},
        text_config=size | text | {"dtype": dtype, "pad_token_id": 0, "initializer_range": 0.2},
        pad_token_id=0,
    ).save_pretrained(folder)
    return str(folder.absolute())


def write_smolvla(folder, dtype, relative):
    """With bfloat16, its weights have the released model's mix of precisions."""
    picture = PolicyFeature(FeatureType.VISUAL, (3, 256, 256))
    config = SmolVLAConfig(
        input_features={"observation.state": PolicyFeature(FeatureType.STATE, (6,))}
        | {f"{IMAGES}camera{n}": picture for n in (1, 2, 3)},
        output_features={"action": PolicyFeature(FeatureType.ACTION, (2,))},
        vlm_model_name=write_backbone(folder.with_name(f"{dtype}_backbone"), dtype),
        chunk_size=HORIZON, n_action_steps=8, num_steps=3, max_state_dim=8, max_action_dim=PADDED,
        resize_imgs_with_padding=(32, 32), tokenizer_max_length=8, num_vlm_layers=2, device="cpu",
        empty_cameras=int(relative),
    )  # fmt: skip
    torch.manual_seed(0)
    SmolVLAPolicy(config).save_pretrained(folder)
    state = {"mean": torch.ones(1 + relative), "std": torch.full((1 + relative,), 2.0)}
    action = {"mean": torch.tensor([0.1, -0.2]), "std": torch.tensor([0.3, 0.2])}
    levels = {"mean": torch.zeros(3, 1, 1), "std": torch.ones(3, 1, 1)}
    statistics = {"observation.state": state, "action": action}
    before, after = make_pre_post_processors(
        config, dataset_stats=statistics | dict.fromkeys(RENAMES.values(), levels)
    )
    before.steps[0].rename_map = RENAMES
    if relative:
        before.steps.insert(-1, step := RelativeActionsProcessorStep(enabled=True))
        after.steps.insert(1, AbsoluteActionsProcessorStep(True, step))
    before.save_pretrained(folder)
    after.save_pretrained(folder)


def write_adapter(base, folder):
    """As `lerobot-train` does with PEFT's defaults for SmolVLA, and one layer saved whole."""
    policy = SmolVLAPolicy.from_pretrained(base)
    policy.config.pretrained_path = base
    whole = {"r": 2, "lora_alpha": 3, "full_training_modules": ["modality_projection"]}
    wrapped = policy.wrap_with_peft(peft_cli_overrides=whole)
    for weight in filter(lambda weight: weight.requires_grad, wrapped.parameters()):
        weight.data.add_(0.1 * torch.randn_like(weight))
    shutil.copytree(base, folder, ignore=lambda *_: ["model.safetensors"])
    policy.config.save_pretrained(folder)
    wrapped.save_pretrained(folder)
    return wrapped


def oneiro(*words):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = main([*map(str, words), "--json"])
    return {"error": err.getvalue()} if status else json.loads(out.getvalue())


def both_sides(folder, robot=SPEC, wrapped=None):
    """The actions of Oneiro and of LeRobot, which is loaded and called as on a robot."""
    random = np.random.default_rng(0)
    frames = random.integers(0, 256, (len(TEXTS), 2, robot.height, robot.width, 3), np.uint8)
    states = random.normal(size=(len(TEXTS), len(robot.state))).astype(np.float32)
    noise = torch.tensor(random.normal(size=(len(TEXTS), HORIZON, PADDED)), dtype=torch.float32)
    ours = open_policy(Path(folder), offered=robot).load(CPU)
    seen = Observation(np.arange(3), frames[:, SPEC.views(ours.spec.cameras)], states, TEXTS)

    policy = (
        wrapped.get_base_model() if wrapped else SmolVLAPolicy.from_pretrained(folder, strict=True)
    )
    before, after = make_pre_post_processors(policy.config, folder)
    theirs = []
    for views, state, text, start in zip(frames, states, TEXTS, noise, strict=True):
        pictures = torch.from_numpy(views).permute(0, 3, 1, 2) / 255
        raw = {
            IMAGES + name: pictures[SPEC.cameras.index(name), :, *robot.picture_of(name)]
            for name in SPEC.cameras
        }
        batch = before(raw | {"observation.state": torch.from_numpy(state), "task": text})
        policy.reset()
        chunk = [policy.select_action(batch, noise=start[None]) for _ in range(ours.chunk)]
        theirs.append(torch.cat([after(action) for action in chunk]).tolist())
    held, mine = {} if wrapped else policy.state_dict(), ours.plugin.network.state_dict()
    return {
        "ours": ours.act(seen, Given(noise)).tolist(),
        "theirs": theirs,
        "same_weights": all(torch.equal(held[name].float(), mine[name].float()) for name in held),
    }


def damaged(source, name, change):
    tensors = load_file(shutil.copytree(source, name) + "/model.safetensors")
    change(tensors)
    save_file({n: tensor.clone() for n, tensor in tensors.items()}, f"{name}/model.safetensors")
    return oneiro("inspect", name)


def run(world, dataset):
    write_smolvla(Path("start"), "float32", relative=False)
    write_smolvla(Path("halved"), "bfloat16", relative=False)
    write_smolvla(Path("relative"), "float32", relative=True)
    wrapped = write_adapter("start", "adapter")
    pay_now_and_then()
    small = "--grpo.groups", 2, "--grpo.group-size", 4, "--eval.episodes", 1, "--horizon", 8
    train = "train", "--world", world, *small, "--grpo.rate", 1e-3, "--grpo.minibatches", 1
    clone = "fit", "policy", dataset, "--steps", 2, "--batch", 2, "--workers", 1
    bias = "model.action_out_proj.bias"
    return {
        "inspect": oneiro("inspect", "start"),
        "check": oneiro("check", "policy", "halved", "--dataset", dataset),
        "begun": oneiro(*train, "--policy", "start", "--out", "run", "--iterations", 1),
        "resumed": oneiro("train", "--out", "run", "--resume", "--iterations", 2),
        "exported": oneiro("export", "run", "--out", "exported"),
        "cloned": oneiro(*clone, "--init", "halved", "--out", "cloned", "--vla.chunk", 4),
        "merged": oneiro("export", "adapter", "--out", "merged"),
        "actions": {name: both_sides(name) for name in ("start", "exported", "cloned", "merged")}
        | {
            "relative": both_sides("relative", ARM),
            "adapter": both_sides("adapter", SPEC, wrapped),
        },
        "missing": damaged("start", "missing", lambda tensors: tensors.pop(bias)),
        "surplus": damaged("start", "surplus", lambda tensors: tensors.update(x=torch.ones(1))),
        "nan": damaged("start", "nan", lambda tensors: tensors[bias].fill_(torch.nan)),
    }


if __name__ == "__main__":
    with contextlib.redirect_stdout(sys.stderr):
        seen = run(*sys.argv[1:])
    print(json.dumps(seen))
