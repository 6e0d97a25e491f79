"""GPUs that PyTorch cannot use. The driver and PyTorch's view of it are imitated."""

import pytest
import torch

from oneiro.backend.cuda_checks import warn_of_unused_gpu
from oneiro.backend.device import pick_device
from oneiro.core.errors import OneiroError


def raising(message):
    def call(*_, **__):
        raise RuntimeError(message)

    return call


@pytest.fixture
def nvidia_smi(monkeypatch, tmp_path):
    """A machine with a GPU and a PyTorch without CUDA. Gives the driver's program."""
    (program := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho NVIDIA GeForce RTX 5090\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(torch.version, "hip", None)
    warn_of_unused_gpu.cache_clear()
    return program


@pytest.mark.parametrize(
    ("cuda", "cause", "remedy"),
    [
        (None, "built without CUDA", "Install a CUDA build"),
        ("13.0", "driver on your system is too old", "Update NVIDIA's driver"),
    ],
)
def test_a_gpu_that_pytorch_does_not_see_is_explained(
    nvidia_smi, monkeypatch, capsys, cuda, cause, remedy
):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.cuda, "init", raising("The NVIDIA driver on your system is too old"))
    assert pick_device("cpu").type == "cpu"
    assert capsys.readouterr().err == ""
    assert pick_device().type == pick_device().type == "cpu"
    (warning,) = capsys.readouterr().err.splitlines()
    assert all(part in warning for part in ("RTX 5090", cause, remedy))
    with pytest.raises(OneiroError, match=f"{cause}.*{remedy}.*--device cpu"):
        pick_device("cuda")


@pytest.mark.parametrize("machine", ["no driver", "no GPU", "hidden"])
def test_the_cpu_needs_no_word_where_no_gpu_is_on_offer(nvidia_smi, monkeypatch, capsys, machine):
    if machine == "no driver":
        nvidia_smi.unlink()
    elif machine == "no GPU":
        nvidia_smi.write_text("#!/bin/sh\necho No devices were found\nexit 6\n")
    else:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert (pick_device().type, capsys.readouterr().err) == ("cpu", "")


@pytest.mark.parametrize(
    ("capability", "error", "remedy"),
    [
        ((12, 0), "no kernel image is available", "needs kernels for sm_120, and this build has"),
        ((6, 1), "no kernel image is available", "needs kernels for sm_61"),
        ((8, 9), "out of memory", "another program holds it"),
    ],
)
def test_a_gpu_that_runs_no_kernel_is_refused_at_once(
    oneiro, monkeypatch, starter, capability, error, remedy
):
    card = {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "set_device": lambda _: None,
        "get_device_name": lambda _: "card",
        "get_device_capability": lambda _: capability,
        "get_arch_list": lambda: ["sm_75", "sm_86", "sm_90"],
    }
    for name, answer in card.items():
        monkeypatch.setattr(torch.cuda, name, answer)
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(torch, "ones", raising(f"CUDA error: {error}\nFor debugging consider"))
    said = oneiro.refuses("eval", "tabletop", "--policy", starter / "baseline")
    assert all(part in said for part in (error, remedy, "--device cpu"))
    assert "debugging" not in said
