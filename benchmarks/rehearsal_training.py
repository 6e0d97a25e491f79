"""`lerobot-train`, made bearable on one CPU core. It takes the same flags.

Each sample is read once, and the ResNet-18 learns with a quarter of its channels. The saved weights
are then padded with zeros, which changes no output, so that LeRobot loads them as any others.
"""

import shutil
from functools import cache, partial
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch
import torchvision
from lerobot.configs import PreTrainedConfig, parser
from lerobot.datasets import LeRobotDataset, dataset_reader
from lerobot.policies import get_policy_class
from lerobot.scripts import lerobot_train
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from oneiro.core.files import staged_folder

NARROWING = 4
# Within --output_dir: the checkpoint that training can go on from, and the one that is used.
NARROW, WHOLE = "checkpoints/last/pretrained_model", "policy"
whole_resnet, read_samples = torchvision.models.resnet18, LeRobotDataset.__getitems__


@cache
def decoded(path: Path) -> tuple[Tensor, float]:
    """[T, 3, H, W] uint8 frames, and their rate."""
    with av.open(str(path)) as video:
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)])
        return torch.from_numpy(frames).permute(0, 3, 1, 2), float(video.streams.video[0].base_rate)


def decode_video_frames(
    path: Path, timestamps: list[float], *_: object, return_uint8: bool, is_depth: bool
) -> Tensor:
    frames, fps = decoded(path)
    chosen = frames[[round(seconds * fps) for seconds in timestamps]]
    return chosen if return_uint8 else chosen / 255


@cache
def sample(dataset: LeRobotDataset, index: int) -> dict[str, Any]:
    return read_samples(dataset, [index])[0]


def narrow_resnet(norm_layer: type = nn.BatchNorm2d, **settings: object) -> nn.Module:
    network = whole_resnet(norm_layer=norm_layer, **settings)
    for name, layer in list(network.named_modules()):
        if isinstance(layer, nn.Conv2d):
            inputs = 3 if layer is network.conv1 else layer.in_channels // NARROWING
            convolution = partial(nn.Conv2d, inputs, layer.out_channels // NARROWING, bias=False)
            network.set_submodule(name, convolution(layer.kernel_size, layer.stride, layer.padding))
        elif isinstance(layer, norm_layer):
            network.set_submodule(name, norm_layer(len(layer.weight) // NARROWING))
    network.fc = nn.Linear(network.fc.in_features // NARROWING, 1)
    return network


def widen(narrow_folder: Path, folder: Path) -> None:
    config = PreTrainedConfig.from_pretrained(narrow_folder)
    whole = get_policy_class(config.type)(config).state_dict()
    weights = load_file(narrow_folder / "model.safetensors")
    for name, narrow in weights.items():
        weights[name] = torch.zeros_like(whole[name])
        weights[name][tuple(map(slice, narrow.shape))] = narrow
    with staged_folder(folder) as aside:
        shutil.copytree(narrow_folder, aside, dirs_exist_ok=True)
        save_file(weights, aside / "model.safetensors")


def train() -> None:
    """It changes LeRobot and torchvision, so give it a process of its own."""
    dataset_reader.decode_video_frames = decode_video_frames
    LeRobotDataset.__getitems__ = lambda dataset, indices: [sample(dataset, i) for i in indices]
    torchvision.models.resnet18 = narrow_resnet
    lerobot_train.main()
    torchvision.models.resnet18 = whole_resnet
    out = Path(parser.parse_arg("output_dir"))
    widen(out / NARROW, out / WHOLE)
