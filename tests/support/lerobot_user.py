"""Runs in lerobot's interpreter, and answers one line of JSON for each that it is sent.

Nothing of Oneiro is imported. Only the sizes of lerobot's pi0.5 are changed.
"""

import json
import os
import sys
import traceback

import numpy as np
import torch
from lerobot.configs import FeatureType, NormalizationMode, PolicyFeature, PreTrainedConfig
from lerobot.datasets import LeRobotDataset, dataset_tools
from lerobot.policies import make_policy, make_pre_post_processors
from lerobot.policies.pi05 import modeling_pi05
from lerobot.policies.pi05.configuration_pi05 import PI05Config
from lerobot.processor import rename_stats
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

WIDTH, VOCABULARY, SIDE = 16, 260, 28


def shrink_pi05():
    paligemma = modeling_pi05.PaliGemmaForConditionalGenerationWithPiGemma
    expert = modeling_pi05.PiGemmaForCausalLM

    def small_paligemma(config):
        vision = config.vision_config
        vision.hidden_size = vision.intermediate_size = vision.projection_dim = WIDTH
        vision.num_hidden_layers, vision.num_attention_heads = 1, 2
        config.text_config.vocab_size = VOCABULARY
        return paligemma(config)

    def small_expert(config):
        config.vocab_size = VOCABULARY
        return expert(config)

    modeling_pi05.get_gemma_config = lambda _: modeling_pi05.GemmaConfig(WIDTH, 2, 32, 8, 1, 4)
    modeling_pi05.PaliGemmaForConditionalGenerationWithPiGemma = small_paligemma
    modeling_pi05.PiGemmaForCausalLM = small_expert


def write_tokenizer(folder):
    """A token for each byte, with PaliGemma's special ones."""
    pieces = ["<pad>", "<eos>", "<bos>", "<unk>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.post_processor = processors.TemplateProcessing("<bos> $A", None, [("<bos>", 2)])
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>")
    wrapped.save_pretrained(folder)


def open_dataset(root):
    return LeRobotDataset("local/episodes", root=root, video_backend="pyav")


@torch.no_grad()
def scatter(weights):
    """Many begin at zero, where a mistake would not show."""
    for weight in weights:
        weight.add_(0.2 * torch.randn_like(weight))


def create(folder, dataset, cameras, renames, modes, settings, base=None, adapter=None):
    """What `lerobot-train` saves. With a `base` there is only an adapter."""
    torch.manual_seed(0)
    meta = open_dataset(dataset).meta
    write_tokenizer(f"{folder}-tokenizer")
    features = {name: PolicyFeature(FeatureType.VISUAL, (3, SIDE, SIDE)) for name in cameras}
    config = PI05Config(
        input_features=features,
        image_resolution=(SIDE, SIDE),
        normalization_mapping={kind: NormalizationMode(mode) for kind, mode in modes.items()},
        text_tokenizer_name=f"{folder}-tokenizer",
        pretrained_path=base,
        device="cpu",
        **settings,
    )
    policy = make_policy(config, ds_meta=meta, rename_map=renames)
    if base:
        policy = policy.wrap_with_peft(peft_cli_overrides=adapter)
        config.save_pretrained(folder)
    scatter(weight for weight in policy.parameters() if weight.requires_grad)
    policy.save_pretrained(folder)
    before, after = make_pre_post_processors(
        config, dataset_stats=rename_stats(meta.stats, renames)
    )
    before.steps[0].rename_map = renames
    for pipeline in (before, after):
        pipeline.save_pretrained(folder)


def act(folder, dataset, seen, instructions):
    """[B, n_action_steps, D]. `seen` is a file of the robot's features, and the noise."""
    config = PreTrainedConfig.from_pretrained(folder)
    before, after = make_pre_post_processors(config, folder)
    renames = before.steps[0].rename_map
    policy = make_policy(config, ds_meta=open_dataset(dataset).meta, rename_map=renames)
    batch = {name: torch.from_numpy(values) for name, values in np.load(seen).items()}
    noise = batch.pop("noise")
    for name in [name for name in batch if "images" in name]:
        batch[name] = batch[name].permute(0, 3, 1, 2) / 255
    batch = before(batch | {"task": instructions})
    steps = [policy.select_action(batch, noise=noise)]
    while policy.count_queued_actions():
        steps.append(policy.select_action(batch))
    return torch.stack([after(step) for step in steps], dim=1).tolist()


def read(dataset, rows, out):
    """Saves those rows' features in `out`."""
    opened = open_dataset(dataset)
    items = [opened[row] for row in rows]
    np.savez(
        out, **{name: np.array([np.asarray(item[name]) for item in items]) for name in items[0]}
    )
    return {"episodes": opened.num_episodes, "frames": len(opened), "fps": opened.fps}


def merge(datasets, out):
    dataset_tools.merge_datasets(list(map(open_dataset, datasets)), "local/merged", out)


def delete(dataset, episodes, out):
    dataset_tools.delete_episodes(open_dataset(dataset), episodes, out, "local/fewer")


def set_task(dataset, episode, task):
    dataset_tools.modify_tasks(open_dataset(dataset), episode_tasks={episode: task})


CALLS = {call.__name__: call for call in (create, act, read, merge, delete, set_task)}

if __name__ == "__main__":
    answers, sys.stdout = os.fdopen(os.dup(1), "w"), sys.stderr  # lerobot prints as it loads.
    shrink_pi05()
    for line in sys.stdin:
        name, arguments = json.loads(line)
        try:
            answer = {"result": CALLS[name](**arguments)}
        except Exception:
            answer = {"error": traceback.format_exc()}
        print(json.dumps(answer), file=answers, flush=True)
