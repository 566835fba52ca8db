"""Momentum, as each of the two papers has it."""

from typing import Any, Literal

from torch import Tensor
from torch.distributed import ProcessGroup
from torch.optim.optimizer import ParamsT

from gen_stiefel.optim import functional
from gen_stiefel.optim.bucket import Rule
from gen_stiefel.optim.optimizer import ManifoldOptimizer
from gen_stiefel.optim.options import DEFAULT_CLIP, DEFAULT_Q


class _SGD(ManifoldOptimizer):
    rule = Rule(functional.cayley_sgd, functional.sphere_sgd)


class CayleySGD(_SGD):
    """SGD with momentum on XᴴSX = I: Algorithm 1 of the generalized Stiefel paper.

    With G the gradient, Y the Cayley curve along M, and W its skew matrix::

        M ← momentum·M + S⁻¹G
        X ← Y(−min(lr, 2q/‖W‖))
        M ← the part of M that was tangent at X

    Points of the sphere move as in `GrassmannSGD`, and plain parameters as in `torch.optim.SGD`.
    A group named "overlap" learns S.

    Args:
        params: parameters, or groups such as those of `gen_stiefel.param_groups`.
        lr: the rate. A group of points whose rate is 0 is skipped, and gathers no momentum.
        momentum: in [0, 1).
        q: bounds the length of a step; None lifts the bound.
        iterations: None for the exact curve, or the number of the paper's fixed-point iterations.
        gradient: "euclidean" leaves out S⁻¹, as the paper prints it. It is no descent direction.
        nesterov, weight_decay: for plain parameters only.
        capturable: makes a step that a CUDA graph can hold. To schedule it, give `lr` as a tensor.
        process_group: the ranks that hold copies of the model, as under DDP. Each then steps its
            share of the weights. Sharded weights are shared out without it.

    Example:
        >>> import gen_stiefel as gs, geoopt
        >>> x = geoopt.ManifoldParameter(gs.GeneralizedStiefel().random(5, 2))
        >>> optimizer = CayleySGD([x], lr=0.1)
        >>> x.sum().backward()
        >>> optimizer.step()
        >>> x.manifold.check_point_on_manifold(x)
        True
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.1,
        momentum: float = 0.9,
        q: float | None = DEFAULT_Q,
        iterations: int | None = None,
        gradient: Literal["riemannian", "euclidean"] = "riemannian",
        *,
        nesterov: bool = False,
        weight_decay: float = 0.0,
        capturable: bool = False,
        process_group: ProcessGroup | None = None,
    ) -> None:
        curve: dict[str, Any] = {"q": q, "iterations": iterations, "gradient": gradient}
        super().__init__(
            params,
            lr,
            None,
            capturable,
            process_group,
            momentum=momentum,
            nesterov=nesterov,
            weight_decay=weight_decay,
            **curve,
        )


class GrassmannSGD(_SGD):
    """SGD-G, Algorithm 2 of Cho and Lee. For each unit vector y, with g its gradient::

        h ← g − (yᵀg)y, clipped to the length `clip`
        d ← momentum·τ − lr·h
        y ← exp_y(d),  τ ← d, carried along in parallel

    Other points move as in `CayleySGD`, and plain parameters as in `torch.optim.SGD`.

    Args:
        params: parameters, or groups such as those of `gen_stiefel.param_groups`.
        lr: the rate. A group of points whose rate is 0 is skipped, and gathers no momentum.
        momentum: in [0, 1).
        clip: the longest gradient a point may receive; None lifts the bound.
        nesterov, weight_decay: for plain parameters only.
        capturable, process_group: as in `CayleySGD`.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.2,
        momentum: float = 0.9,
        clip: float | None = DEFAULT_CLIP,
        *,
        nesterov: bool = False,
        weight_decay: float = 0.0,
        capturable: bool = False,
        process_group: ProcessGroup | None = None,
    ) -> None:
        super().__init__(
            params,
            lr,
            None,
            capturable,
            process_group,
            momentum=momentum,
            clip=clip,
            nesterov=nesterov,
            weight_decay=weight_decay,
        )
