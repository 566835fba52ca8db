"""Cayley SGD and Cayley Adam, on the generalized Stiefel manifold."""

from abc import abstractmethod
from typing import Any, Literal

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from gen_stiefel.geometry.descent import Descent
from gen_stiefel.geometry.factors import Learnable
from gen_stiefel.geometry.feasibility import restore
from gen_stiefel.geometry.overlap import IDENTITY
from gen_stiefel.geometry.per_point import PerPoint, per_point
from gen_stiefel.manifolds.stiefel import FrameManifold
from gen_stiefel.optim import plain
from gen_stiefel.optim.base import ManifoldOptimizer, Moves
from gen_stiefel.optim.plain import Group, gradient_of
from gen_stiefel.optim.search import propose_overlaps
from gen_stiefel.optim.stack import FrameStack, stacked, stacks, unstack_into

Gradient = Literal["riemannian", "euclidean"]


class _CayleyOptimizer(ManifoldOptimizer):
    """The momentum is stored whitened, as RM, and pointing uphill as in torch.optim."""

    manifold_type = FrameManifold
    learns_overlap = True

    @abstractmethod
    def _accumulate(self, m: Tensor, p: Tensor, stack: FrameStack, group: Group) -> PerPoint:
        """Add the whitened gradient `p` to the momentum `m`, in place; return the step size."""

    def _move_points(self, moves: Moves) -> None:
        proposals = propose_overlaps(self.param_groups, self.state)
        for group, points in moves:
            is_moving = group["lr"] != 0
            active = points if is_moving else [point for point in points if point in proposals]
            for stack in map(FrameStack, stacks(active, self._stacking_key)):
                if is_moving:
                    self._move(stack, group, proposals)
                else:
                    stack.store(restore(stack.whiten(stack.params), IDENTITY), proposals)

    def _stacking_key(self, param: Tensor) -> Any:
        return FrameStack.key(param), self._steps_taken(param)

    def _move(self, stack: FrameStack, group: Group, proposals: dict[Tensor, Learnable]) -> None:
        momenta = [self._advance(param, stack.layout) for param in stack.params]
        m = stack.gather(momenta)
        gradients = [gradient_of(param) for param in stack.params]
        p = stack.whiten(gradients, as_gradients=group["gradient"] == "riemannian")
        step = self._accumulate(m, p, stack, group)
        del p
        descent = Descent(stack.overlap, stack.manifold.subspace, group["q"], group["iterations"])
        q = descent.step_(stack.whiten(stack.params), m, step)
        stack.scatter(momenta, m)
        stack.store(q, proposals)


class CayleySGD(_CayleyOptimizer):
    """SGD with momentum on XᴴSX = I: Algorithm 1 of the generalized Stiefel paper.

    With G the gradient, Y the Cayley curve along M, and W its skew matrix:

        M ← momentum·M − S⁻¹G
        X ← Y(min(lr, 2q/‖W‖))
        M ← the part of M that was tangent at X

    Plain parameters move as in `torch.optim.SGD`. A group named "overlap" learns S.

    Args:
        params: parameters, or groups such as those of `gen_stiefel.param_groups`.
        lr: the rate. A group of points whose rate is 0 is skipped, and gathers no momentum.
        momentum: in [0, 1).
        q: bounds the length of a step; None lifts the bound.
        iterations: None for the exact curve, or the number of the paper's fixed-point iterations.
        gradient: "euclidean" leaves out S⁻¹, as the paper prints it. It is no descent direction.
        nesterov, weight_decay: for plain parameters only.

    Example:
        >>> import geoopt, gen_stiefel as gs
        >>> x = geoopt.ManifoldParameter(gs.GeneralizedStiefel().random(5, 2))
        >>> optimizer = CayleySGD([x], lr=0.1)
        >>> x.sum().backward()
        >>> optimizer.step()
        >>> x.manifold.check_point_on_manifold(x)
        True
    """

    momentum_key = "momentum_buffer"

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.1,
        momentum: float = 0.9,
        q: float | None = 0.5,
        iterations: int | None = None,
        gradient: Gradient = "riemannian",
        *,
        nesterov: bool = False,
        weight_decay: float = 0.0,
    ) -> None:
        curve = {"q": q, "iterations": iterations, "gradient": gradient}
        super().__init__(
            params, lr=lr, momentum=momentum, nesterov=nesterov, weight_decay=weight_decay, **curve
        )

    def _accumulate(self, m: Tensor, p: Tensor, stack: FrameStack, group: Group) -> PerPoint:
        torch.add(p, m, alpha=group["momentum"], out=m)
        return float(group["lr"])

    def _move_plain(self, params: list[Tensor], group: Group) -> None:
        plain.sgd_update(params, self.state, group)


class CayleyAdam(_CayleyOptimizer):
    """Adam on XᴴSX = I, with one second moment a point: Algorithm 2 of that paper, corrected.

    At step k = 1, 2, ..., with P = S⁻¹G:

        M ← β₁M − (1 − β₁)P
        v ← β₂v + (1 − β₂)·tr(GᴴP)
        X ← Y(min(lr/((1 − β₁ᵏ)·√(v/(1 − β₂ᵏ) + eps)), 2q/‖W‖))
        M ← the part of M that was tangent at X

    Plain parameters move as in `torch.optim.Adam`. The other arguments are `CayleySGD`'s.
    """

    momentum_key = "exp_avg"

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.1,
        betas: tuple[float, float] = (0.9, 0.99),
        eps: float = 1e-8,
        q: float | None = 0.5,
        iterations: int | None = None,
        gradient: Gradient = "riemannian",
        *,
        weight_decay: float = 0.0,
    ) -> None:
        curve = {"q": q, "iterations": iterations, "gradient": gradient}
        super().__init__(params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, **curve)

    def _accumulate(self, m: Tensor, p: Tensor, stack: FrameStack, group: Group) -> PerPoint:
        beta1, beta2 = group["betas"]
        if group["gradient"] == "riemannian":
            energy = stack.overlap.inner(p, p)
        else:
            g = stack.gather([gradient_of(param) for param in stack.params])
            energy = IDENTITY.inner(g, g)
        states = [self.state[param] for param in stack.params]
        if (k := states[0]["step"]) == 1:
            for state in states:
                state["exp_avg_sq"] = torch.zeros_like(energy[0] if states[1:] else energy)
        second_moments = [state["exp_avg_sq"] for state in states]
        v = stacked(second_moments).lerp(energy, 1 - beta2)
        unstack_into(second_moments, v)
        m.lerp_(p, 1 - beta1)
        eps = max(group["eps"], torch.finfo(v.dtype).tiny)
        spread = per_point(v[..., 0, 0]) / (1 - beta2**k) + eps
        step: PerPoint = float(group["lr"]) / (1 - beta1**k) * spread**-0.5
        return step

    def _move_plain(self, params: list[Tensor], group: Group) -> None:
        plain.adam_update_from_grads(params, self.state, group)
