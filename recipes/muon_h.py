"""MuonH: Muon at a fixed Frobenius norm, with a learned gain for each output."""

import torch
from torch import Tensor, nn

from gen_stiefel.experiments.baseline import Muon


class MuonH(Muon):
    """With R the norm at which W starts, and U the update of `torch.optim.Muon`::

    W ← W − lr·R·U/‖U‖
    W ← R·W/‖W‖
    """

    def __init__(self, weights: list[nn.Parameter], lr: float, momentum: float) -> None:
        super().__init__(weights, lr, weight_decay=0.0, momentum=momentum)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        starts = [weight.clone() for weight in group["params"]]
        for weight in group["params"]:
            weight.zero_()  # so that Muon leaves its update there, with no digits lost
        super().step()
        for weight, start in zip(group["params"], starts, strict=True):
            radius = start.norm()
            weight.mul_(group["lr"] * radius / weight.norm().clamp_min(1e-20)).add_(start)
            weight.mul_(radius / weight.norm())


class GainedLinear(nn.Module):
    """A linear layer without a bias, whose outputs each have a learned scale."""

    def __init__(self, weight: nn.Parameter) -> None:
        super().__init__()
        self.weight, self.gains = weight, nn.Parameter(weight.new_ones(len(weight)))

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x, self.gains[:, None] * self.weight)


def add_gains(model: nn.Module) -> None:
    """Replace each linear layer with a `GainedLinear` of the same weight."""
    for name, layer in list(model.named_modules()):
        if isinstance(layer, nn.Linear):
            model.set_submodule(name, GainedLinear(layer.get_parameter("weight")))
