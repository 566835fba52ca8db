"""The spectral step: Muon's orthogonalised momentum, taken in the tangent space.

Muon is due to Jordan et al. (2024). Yang and Lai (2026), "Manifold constrained steepest descent",
orthogonalise the Riemannian gradient on the Stiefel manifold.
"""

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.optim.optimizer import ParamsT

from gen_stiefel.optim import functional
from gen_stiefel.optim.bucket import Rule
from gen_stiefel.optim.optimizer import ManifoldOptimizer
from gen_stiefel.optim.options import check_option
from gen_stiefel.optim.plain import ADAM_LR


class CayleyMuon(ManifoldOptimizer):
    """Spectral steps on XᴴSX = I. With T the tangent projection, and P = S⁻¹G::

        M ← momentum·M + P
        V ← P + momentum·M
        D ← T(msign(V − N·‖N‖²/‖V‖²)), where N = V − T(V)
        X ← the Cayley curve along −D, at the time lr

    msign brings all singular values, in the metric of S, close to 1. So `lr` is about the angle by
    which every direction turns, whatever the size of the gradient or of the layer.

    Plain parameters move as in `torch.optim.AdamW`. A group named "overlap" learns S. Gains move
    by Adam, at 0.2 of their group's rate unless the group has a "gain_scale".

    Args:
        params: parameters, or groups such as those of `gen_stiefel.param_groups`.
        lr: the points' rate, by default 0.06.
        momentum: in [0, 1).
        momentum_dtype: `torch.bfloat16` halves the momentum's memory, for real weights.
        euclidean_lr: the rate of plain parameters whose group gives none, by default 1e-3.
        betas, eps, weight_decay, decoupled_weight_decay: for plain parameters only.
        capturable, process_group: as in `CayleySGD`.
    """

    rule = Rule(functional.cayley_muon, functional.sphere_muon, is_spectral=True, gain_scale=0.2)
    default_lr, default_euclidean_lr = 0.06, ADAM_LR

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor | None = None,
        momentum: float = 0.8,
        *,
        momentum_dtype: torch.dtype | None = None,
        euclidean_lr: float | None = None,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        decoupled_weight_decay: bool = True,
        capturable: bool = False,
        process_group: ProcessGroup | None = None,
    ) -> None:
        check_option("momentum_dtype", momentum_dtype)
        self.rule = self.rule._replace(momentum_dtype=momentum_dtype)
        decay = {"weight_decay": weight_decay, "decoupled_weight_decay": decoupled_weight_decay}
        super().__init__(
            params,
            lr,
            euclidean_lr,
            capturable,
            process_group,
            momentum=momentum,
            betas=betas,
            eps=eps,
            **decay,
        )


class GrassmannMuon(CayleyMuon):
    """Spectral steps on the sphere and on G(1,n), by the rule of `CayleyMuon`.

    T and the norms act on each filter, and msign on the layer's whole matrix. Each filter then
    follows its geodesic along its row of −D, times √(filters/inputs) if that exceeds 1.
    The arguments are `CayleyMuon`'s.
    """
