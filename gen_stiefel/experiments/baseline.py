"""Unconstrained Muon, the baseline that the spectral steps are measured against."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from gen_stiefel.backend.precision import has_fast_bfloat16


class Muon(torch.optim.Muon):
    """`torch.optim.Muon` with its default rule, in float32 where bfloat16 is slow.

    torch always iterates in bfloat16. A processor that must emulate that takes tens of times as
    long, which would flatter whatever is timed beside it.
    """

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        if has_fast_bfloat16(group["params"][0].device):
            super().step()  # type: ignore[no-untyped-call]
            return
        lr, momentum = group["lr"], group["momentum"]
        for weight in group["params"]:
            if not (state := self.state[weight]):
                state["momentum_buffer"] = torch.zeros_like(weight)
            mean = state["momentum_buffer"].lerp_(weight.grad, 1 - momentum)
            update, (rows, columns) = weight.grad.lerp(mean, momentum), weight.shape
            wide = (update.T if rows > columns else update) / update.norm().clamp_min(group["eps"])
            sign = newton_schulz(wide, group["ns_steps"], group["ns_coefficients"])
            weight.mul_(1 - lr * group["weight_decay"])
            weight.sub_(
                sign.T if rows > columns else sign, alpha=lr * max(1, rows / columns) ** 0.5
            )


def newton_schulz(wide: Tensor, steps: int, coefficients: tuple[float, float, float]) -> Tensor:
    a, b, c = coefficients
    for _ in range(steps):
        gram = wide @ wide.T
        polynomial = torch.addmm(gram, gram, gram, beta=b, alpha=c) if c else b * gram
        wide = torch.addmm(wide, polynomial, wide, beta=a)
    return wide


class KernelMuon(Muon):
    """`Muon` on convolution kernels, which it takes only as matrices."""

    def __init__(self, kernels: Iterable[Tensor], **options: Any) -> None:
        self._kernels = list(kernels)
        super().__init__([nn.Parameter(_as_matrix(k.detach())) for k in self._kernels], **options)

    def take_gradients(self) -> None:
        """Move the kernels' gradients to the matrices, which share the kernels' memory."""
        for matrix, kernel in zip(self.param_groups[0]["params"], self._kernels, strict=True):
            assert kernel.grad is not None
            matrix.grad, kernel.grad = _as_matrix(kernel.grad), None


def _as_matrix(kernel: Tensor) -> Tensor:
    return kernel.permute(0, 2, 3, 1).view(len(kernel), -1)  # the kernels are channels_last
