"""Adam with one second moment a point, as each of the two papers has it."""

from typing import Literal

from torch import Tensor
from torch.distributed import ProcessGroup
from torch.optim.optimizer import ParamsT

from gen_stiefel.optim import functional
from gen_stiefel.optim.bucket import Rule
from gen_stiefel.optim.optimizer import ManifoldOptimizer
from gen_stiefel.optim.options import DEFAULT_CLIP, DEFAULT_Q
from gen_stiefel.optim.plain import ADAM_LR


class _Adam(ManifoldOptimizer):
    rule = Rule(functional.cayley_adam, functional.sphere_adam, "exp_avg", "exp_avg_sq")
    default_euclidean_lr = ADAM_LR


class CayleyAdam(_Adam):
    """Adam on XᴴSX = I: Algorithm 2 of the generalized Stiefel paper, corrected.

    At step k = 1, 2, ..., with P = S⁻¹G::

        M ← β₁M + (1 − β₁)P
        v ← β₂v + (1 − β₂)·tr(GᴴP)
        X ← Y(−min(lr/((1 − β₁ᵏ)·√(v/(1 − β₂ᵏ) + eps)), 2q/‖W‖))
        M ← the part of M that was tangent at X

    Points of the sphere move as in `GrassmannAdam`, and plain parameters as in `torch.optim.Adam`.

    Args:
        lr: the points' rate, by default 0.1.
        q, iterations, gradient: as in `CayleySGD`.
        euclidean_lr: the rate of plain parameters, unless they have a group and a rate of their
            own. By default it is 1e-3, or `lr` if that is less. Schedulers scale it down with `lr`.
        weight_decay: for plain parameters only.
        decoupled_weight_decay: makes them move as in `torch.optim.AdamW`.
        capturable, process_group: as in `CayleySGD`.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor | None = None,
        betas: tuple[float, float] = (0.9, 0.99),
        eps: float = 1e-8,
        q: float | None = DEFAULT_Q,
        iterations: int | None = None,
        gradient: Literal["riemannian", "euclidean"] = "riemannian",
        *,
        euclidean_lr: float | None = None,
        weight_decay: float = 0.0,
        decoupled_weight_decay: bool = False,
        capturable: bool = False,
        process_group: ProcessGroup | None = None,
    ) -> None:
        curve = {"q": q, "iterations": iterations, "gradient": gradient}
        decay = {"weight_decay": weight_decay, "decoupled_weight_decay": decoupled_weight_decay}
        super().__init__(
            params,
            lr,
            euclidean_lr,
            capturable,
            process_group,
            betas=betas,
            eps=eps,
            **curve,
            **decay,
        )


class GrassmannAdam(_Adam):
    """Adam-G, Algorithm 3 of Cho and Lee. For each unit vector y, at step k = 1, 2, ...::

        h ← g − (yᵀg)y, clipped to the length `clip`
        m ← β₁τ + (1 − β₁)h,  v ← β₂v + (1 − β₂)hᵀh
        d ← −lr·√(1 − β₂ᵏ)/(1 − β₁ᵏ)·m/√(v + eps)
        y ← exp_y(d),  τ ← m, carried along in parallel

    `lr` is 0.05 by default, `clip` is as in `GrassmannSGD`, and the rest as in `CayleyAdam`.
    """

    default_lr = 0.05

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor | None = None,
        betas: tuple[float, float] = (0.9, 0.99),
        eps: float = 1e-8,
        clip: float | None = DEFAULT_CLIP,
        *,
        euclidean_lr: float | None = None,
        weight_decay: float = 0.0,
        decoupled_weight_decay: bool = False,
        capturable: bool = False,
        process_group: ProcessGroup | None = None,
    ) -> None:
        decay = {"weight_decay": weight_decay, "decoupled_weight_decay": decoupled_weight_decay}
        super().__init__(
            params,
            lr,
            euclidean_lr,
            capturable,
            process_group,
            betas=betas,
            eps=eps,
            clip=clip,
            **decay,
        )
