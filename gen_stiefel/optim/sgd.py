"""Momentum, as each of the two papers has it."""

from typing import Any, Literal

from torch import Tensor
from torch.optim.optimizer import ParamsT

from gen_stiefel.backend.per_point import PerPoint, add_scaled
from gen_stiefel.optim import plain
from gen_stiefel.optim.frame_stack import DEFAULT_Q, FrameStack
from gen_stiefel.optim.optimizer import ManifoldOptimizer
from gen_stiefel.optim.rule import Gradient, Numbers, Rule, rate_and_momentum
from gen_stiefel.optim.sphere_stack import DEFAULT_CLIP, SphereStack


def _momentum(gradient: Gradient, numbers: Numbers, m: Tensor) -> tuple[Tensor, PerPoint]:
    """Sum the gradients, and apply today's rate to the sum."""
    lr, momentum = numbers
    return add_scaled(gradient.vector, m, momentum, out=m), lr


def _velocity(gradient: Gradient, numbers: Numbers, tau: Tensor) -> tuple[Tensor, PerPoint]:
    """Sum the steps, each at the rate of its day. That sum points downhill."""
    lr, momentum = numbers
    return add_scaled(tau.mul_(momentum), gradient.vector, -lr, out=tau), -1.0


class _SGD(ManifoldOptimizer):
    rules = {  # noqa: RUF012
        FrameStack: Rule(_momentum, rate_and_momentum),
        SphereStack: Rule(_velocity, rate_and_momentum),
    }
    move_plain = staticmethod(plain.sgd_update)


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
        lr: float = 0.1,
        momentum: float = 0.9,
        q: float | None = DEFAULT_Q,
        iterations: int | None = None,
        gradient: Literal["riemannian", "euclidean"] = "riemannian",
        *,
        nesterov: bool = False,
        weight_decay: float = 0.0,
    ) -> None:
        curve: dict[str, Any] = {"q": q, "iterations": iterations, "gradient": gradient}
        super().__init__(
            params, lr, momentum=momentum, nesterov=nesterov, weight_decay=weight_decay, **curve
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
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.2,
        momentum: float = 0.9,
        clip: float | None = DEFAULT_CLIP,
        *,
        nesterov: bool = False,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(
            params, lr, momentum=momentum, clip=clip, nesterov=nesterov, weight_decay=weight_decay
        )
