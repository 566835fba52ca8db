"""SGD-G and Adam-G (Cho and Lee, 2017), on the sphere and on G(1,n)."""

import math
from abc import abstractmethod
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from gen_stiefel.geometry.kernel import memory_order
from gen_stiefel.geometry.sphere_steps import adam_step_, sgd_step_
from gen_stiefel.manifolds.sphere import Sphere
from gen_stiefel.optim import plain
from gen_stiefel.optim.base import ManifoldOptimizer, Moves, manifold_of
from gen_stiefel.optim.fusion import RowUpdate
from gen_stiefel.optim.plain import Group, gradient_of
from gen_stiefel.optim.stack import stacked, stacks, unstack_into

# Compiling takes seconds, which only a group with this many weights earns back.
_FUSE_FROM_ENTRIES = 2**21


class _GrassmannOptimizer(ManifoldOptimizer):
    manifold_type = Sphere
    update: RowUpdate

    def _moments(self, param: Tensor) -> list[Tensor]:
        """Count a step of this point, and return the state that the rule updates."""
        return [self._advance(param)]

    @abstractmethod
    def _options(self, group: Group, param: Tensor) -> list[float]:
        """Return the numbers that the rule takes after its tensors, up to the clip."""

    def _move_points(self, moves: Moves) -> None:
        for group, points in moves:
            if group["lr"] != 0:
                fuse = sum(point.numel() for point in points) >= _FUSE_FROM_ENTRIES
                for stack in stacks(points, self._stacking_key):
                    self._move(stack, group, fuse)

    def _stacking_key(self, param: Tensor) -> Any:
        return manifold_of(param).ndim, self._steps_taken(param)

    def _move(self, params: list[Tensor], group: Group, fuse: bool) -> None:
        first = params[0]
        n = math.prod(first.shape[-manifold_of(first).ndim :])
        count = len(params) * first.numel() // n
        # A filter's inputs may come in any order, so channels_last needs no copy.
        order = memory_order(first) if manifold_of(first).kernel and len(params) == 1 else None
        gradients = [gradient_of(param) for param in params]
        sources = [params, gradients, *zip(*map(self._moments, params), strict=True)]
        if order:
            sources = [[tensor.permute(order) for tensor in source] for source in sources]
        rows = [stacked(source).contiguous().view(count, -1) for source in sources]
        numbers = (*self._options(group, first), group["clip"] or math.inf)
        self.update(rows, _as_tensor(numbers, first.dtype, first.device), fuse)
        del sources[1], rows[1]  # the gradients
        for targets, updated in zip(sources, rows, strict=True):
            unstack_into(targets, updated)


@lru_cache(maxsize=16)
def _as_tensor(numbers: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Options travel as a tensor, so that a new rate needs no new compilation."""
    return torch.tensor(numbers, dtype=dtype, device="cpu").to(device, non_blocking=True)


class GrassmannSGD(_GrassmannOptimizer):
    """SGD-G, Algorithm 2 of Cho and Lee. For each unit vector y, with g its gradient:

        h ← g − (yᵀg)y, clipped to the length `clip`
        d ← momentum·τ − lr·h
        y ← exp_y(d),  τ ← d, carried along in parallel

    Plain parameters move as in `torch.optim.SGD`.

    Args:
        params: parameters, or groups such as those of `gen_stiefel.param_groups`.
        lr: the rate. A group of points whose rate is 0 is skipped, and gathers no momentum.
        momentum: in [0, 1).
        clip: the longest gradient a point may receive; None lifts the bound.
        nesterov, weight_decay: for plain parameters only.
    """

    momentum_key = "momentum_buffer"
    update = RowUpdate(sgd_step_)

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.2,
        momentum: float = 0.9,
        clip: float | None = 0.1,
        *,
        nesterov: bool = False,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            momentum=momentum,
            clip=clip,
            nesterov=nesterov,
            weight_decay=weight_decay,
        )

    def _options(self, group: Group, param: Tensor) -> list[float]:
        return [float(group["lr"]), group["momentum"]]

    def _move_plain(self, params: list[Tensor], group: Group) -> None:
        plain.sgd_update(params, self.state, group)


class GrassmannAdam(_GrassmannOptimizer):
    """Adam-G, Algorithm 3 of Cho and Lee, with one second moment a point. At step k = 1, 2, ...:

        h ← g − (yᵀg)y, clipped to the length `clip`
        m ← β₁τ + (1 − β₁)h,  v ← β₂v + (1 − β₂)hᵀh
        d ← −lr·√(1 − β₂ᵏ)/(1 − β₁ᵏ)·m/√(v + eps)
        y ← exp_y(d),  τ ← m, carried along in parallel

    Plain parameters move as in `torch.optim.Adam`. The other arguments are `GrassmannSGD`'s.
    """

    momentum_key = "exp_avg"
    update = RowUpdate(adam_step_)

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.05,
        betas: tuple[float, float] = (0.9, 0.99),
        eps: float = 1e-8,
        clip: float | None = 0.1,
        *,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(params, lr=lr, betas=betas, eps=eps, clip=clip, weight_decay=weight_decay)

    def _moments(self, param: Tensor) -> list[Tensor]:
        momentum, state = self._advance(param), self.state[param]
        if state["step"] == 1:
            ndim = manifold_of(param).ndim
            state["exp_avg_sq"] = param.new_zeros(param.shape[:-ndim] + (1,) * ndim)
        return [momentum, state["exp_avg_sq"]]

    def _options(self, group: Group, param: Tensor) -> list[float]:
        (beta1, beta2), k = group["betas"], self.state[param]["step"]
        rate = float(group["lr"]) * math.sqrt(1 - beta2**k) / (1 - beta1**k)
        return [rate, beta1, beta2, group["eps"]]

    def _move_plain(self, params: list[Tensor], group: Group) -> None:
        plain.adam_update_from_grads(params, self.state, group)
