"""The optimiser for supervised fitting. Its step can be captured in a CUDA graph."""

from __future__ import annotations

from collections import defaultdict

import torch
from torch import Tensor, nn

from oneiro.backend.device import fast_dtype

MOMENTUM = 0.95
WEIGHT_DECAY = 0.02
NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
# Narrower matrices are inputs or outputs, whose directions should not be made equal.
NARROWEST_MATRIX = 32


class FitOptimizer:
    """AdamW, with Muon in its place for hidden matrices if asked.

    `torch.optim.Muon` orthogonalises one matrix at a time and takes no convolutions. For a small
    model its kernel launches would outlast the backward pass, so equal shapes are stacked here.

    A weight in bf16 would lose most updates to rounding. So AdamW moves a second bf16 number, the
    remainder, and the weight takes from that what it can hold (Kahan's summation). With gradient
    and moments that is 10 bytes for a weight, against 16 in fp32.
    """

    def __init__(self, model: nn.Module, muon: bool, weight_decay: float = WEIGHT_DECAY) -> None:
        """Only Muon's matrices decay."""
        self._weight_decay = weight_decay
        self._parameters = [weight for weight in model.parameters() if weight.requires_grad]
        device = self._parameters[0].device
        self.learning_rate = torch.zeros((), device=device)
        self._matrices = _hidden_matrices(model) if muon else {}
        self._momenta = {
            shape: torch.zeros(len(weights), *shape, device=device)
            for shape, weights in self._matrices.items()
        }
        taken = {id(weight) for weights in self._matrices.values() for weight in weights}
        self._rounded = [weight for weight in self._parameters if not _learns_in_fp32(weight)]
        self._remainders = [torch.zeros_like(weight) for weight in self._rounded]
        whole = [w for w in self._parameters if id(w) not in taken and _learns_in_fp32(w)]
        self.adam = torch.optim.AdamW(
            whole + self._remainders,
            lr=self.learning_rate,
            betas=(0.9, 0.99),
            weight_decay=0.0,
            fused=True,
            capturable=device.type == "cuda",
        )

    def step(self, loss: Tensor) -> None:
        for parameter in self._parameters:
            parameter.grad = None
        loss.backward()
        nn.utils.clip_grad_norm_(self._parameters, 1.0)
        for weight, remainder in zip(self._rounded, self._remainders, strict=True):
            remainder.grad = weight.grad
        self.adam.step()
        with torch.no_grad():
            for weight, remainder in zip(self._rounded, self._remainders, strict=True):
                exact = weight.float().add_(remainder)
                remainder.grad = None
                remainder.copy_(exact.sub_(weight.copy_(exact)))
            for shape, weights in self._matrices.items():
                gradients = torch.stack([w.grad for w in weights if w.grad is not None])
                momentum = self._momenta[shape].lerp_(gradients, 1 - MOMENTUM)
                direction = orthogonalise(gradients.lerp(momentum, MOMENTUM).flatten(2))
                # This gives updates the size of AdamW's, so that both can share a learning rate.
                size = 0.2 * max(direction.shape[1:]) ** 0.5
                update = direction.reshape(gradients.shape) * size
                update = (update + self._weight_decay * torch.stack(weights)) * self.learning_rate
                torch._foreach_sub_(weights, list(update.unbind()))

    def state_tensors(self) -> dict[str, Tensor]:
        return self._own_tensors() | optimizer_tensors(self.adam)

    def load_state_tensors(self, tensors: dict[str, Tensor]) -> None:
        for name, tensor in self._own_tensors().items():
            tensor.copy_(tensors[name])
        load_optimizer_tensors(self.adam, tensors)
        self.adam.param_groups[0]["lr"] = self.learning_rate  # Loading made a copy of it.

    def _own_tensors(self) -> dict[str, Tensor]:
        kinds = {"muon": list(self._momenta.values()), "remainder": self._remainders}
        return {f"{kind}.{n}": value for kind in kinds for n, value in enumerate(kinds[kind])}


def _hidden_matrices(model: nn.Module) -> dict[torch.Size, list[Tensor]]:
    by_shape: dict[torch.Size, list[Tensor]] = defaultdict(list)
    for layer in model.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d | nn.Conv3d):
            weight = layer.weight
            if _learns_in_fp32(weight) and min(weight.flatten(1).shape) >= NARROWEST_MATRIX:
                by_shape[weight.shape].append(weight)
    return by_shape


def _learns_in_fp32(weight: Tensor) -> bool:
    return weight.requires_grad and weight.dtype == torch.float32


def orthogonalise(matrices: Tensor) -> Tensor:
    """[N, rows, columns] with every singular value moved near 1."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    x = (x / (x.norm(dim=(1, 2), keepdim=True) + 1e-7)).to(fast_dtype(x.device))
    a, b, c = NEWTON_SCHULZ
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return (x.mT if tall else x).float()


def optimizer_tensors(optimizer: torch.optim.Optimizer) -> dict[str, Tensor]:
    """An optimiser's state, flat, so that it can be stored without pickle."""
    state = optimizer.state_dict()["state"]
    return {f"state.{n}.{name}": value for n in state for name, value in state[n].items()}


def load_optimizer_tensors(optimizer: torch.optim.Optimizer, tensors: dict[str, Tensor]) -> None:
    state: dict[int, dict[str, Tensor]] = defaultdict(dict)
    for key, value in tensors.items():
        if key.startswith("state."):
            _, number, name = key.split(".")
            state[int(number)][name] = value
    optimizer.load_state_dict(optimizer.state_dict() | {"state": dict(state)})
