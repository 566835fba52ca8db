"""Learning the overlap S = RᴴR.

Q = RX stays fixed while R moves, so X = R⁻¹Q and ∂L/∂R = −R⁻ᴴGXᴴ, which needs only the kernel's
own gradient G. The forward pass, autocast and DDP therefore never see the search.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from gen_stiefel.geometry.factors import Learnable
from gen_stiefel.geometry.probes import is_invertible
from gen_stiefel.geometry.scalars import safe_sqrt
from gen_stiefel.manifolds.overlap import LEARNABLE
from gen_stiefel.manifolds.stiefel import FrameManifold
from gen_stiefel.optim.base import is_overlap_group, manifold_of
from gen_stiefel.optim.plain import Group, State, adam_update, gradient_of

_ADAM = {"betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0}


def propose_overlaps(groups: list[Group], state: State) -> dict[Tensor, Learnable]:
    """Return the next R of each kernel whose overlap is being learned, and overwrite nothing."""
    proposals = {}
    for kernel, group in _searched_kernels(groups):
        stored = manifold_of(kernel).overlap
        stored.set_learning(group["lr"] != 0)
        if group["lr"] == 0:
            for factor in stored.factors:
                state.pop(factor, None)
        elif kernel.grad is not None:
            proposals[kernel] = _propose(kernel, group, state)

    for group in filter(is_overlap_group, groups):
        group["has_moments"] = any(factor in state for factor in group["params"])

    # The one place where a step waits for a GPU: the answer decides whether it may go on.
    verdicts = [is_invertible(form, manifold_of(k).overlap.n) for k, form in proposals.items()]
    for kernel, verdict in zip(proposals, verdicts, strict=True):
        if not verdict:
            manifold = manifold_of(kernel)
            for factor in manifold.overlap.factors:
                state[factor].clear()
            raise FloatingPointError(
                f"the overlap of layer {manifold.layer_name!r} turned singular or non-finite. No "
                "weight was changed. Check the gradients, lower overlap_lr or set overlap_penalty."
            )
    return proposals


def _searched_kernels(groups: list[Group]) -> Iterable[tuple[Tensor, Group]]:
    """Pair each kernel with the "overlap" group that holds its factors."""
    owners = {f: group for group in groups if is_overlap_group(group) for f in group["params"]}
    if not owners:
        return []
    pairs = []
    for param in (param for group in groups for param in group["params"]):
        manifold = getattr(param, "manifold", None)
        factors = manifold.overlap.factors if isinstance(manifold, FrameManifold) else []
        if factors and all(factor in owners for factor in factors):
            pairs.append((param, owners[factors[0]]))
            for factor in factors:
                del owners[factor]
    if owners:
        raise ValueError(
            'an "overlap" group must hold whole overlaps, whose kernels are in the same '
            "optimizer and have not been released: build the groups with gen_stiefel.param_groups"
        )
    return pairs


def _propose(kernel: Tensor, group: Group, state: State) -> Learnable:
    manifold = manifold_of(kernel)
    stored = manifold.overlap
    gradients = stored.form(kernel).factor_gradients(
        manifold.to_matrix(kernel), manifold.to_matrix(gradient_of(kernel))
    )
    if strength := group.get("penalty"):
        pulls = _penalty_gradients(stored.kind, stored.factors, group.get("penalty_power", 2.0))
        torch._foreach_add_(gradients, pulls, alpha=strength)
    moved = [factor.detach().clone() for factor in stored.factors]
    adam_update(moved, gradients, [state[f] for f in stored.factors], {**_ADAM, "lr": group["lr"]})
    return LEARNABLE[stored.kind](*moved).while_learning()


@torch.enable_grad()
def _penalty_gradients(kind: str, factors: list[Tensor], power: float) -> tuple[Tensor, ...]:
    """Differentiate ‖S − I‖_F^power."""
    leaves = [factor.detach().requires_grad_() for factor in factors]
    distance = safe_sqrt(LEARNABLE[kind](*leaves).squared_distance_from_identity())
    return torch.autograd.grad(distance**power, leaves)
