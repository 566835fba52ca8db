"""The Cayley curve, on p×p matrices.

The paper's n×n skew matrix W has rank at most 2p. Split a direction M into a rotation within the
span of X and a part perpendicular to it,

    A = XᴴSM      Ω = (A − Aᴴ)/2      V⊥ = M − XA      K = V⊥ᴴSV⊥,

so that its tangent projection is V = V⊥ + XΩ. Then (I − α/2·WS)⁻¹(I + α/2·WS)X equals

    Y(α) = (2X + αV⊥)(I − N)⁻¹ − X,      N = α/2·Ω − α²/4·K.

With that inverse written I + C, the increment Y − X is αV⊥ + (2X + αV⊥)C. A short step has a small
increment, so rough products add little error to the point.

The formulas assume XᴴSX = I, and a steady normal part in the direction multiplies any error in
that at every step: unchecked, float32 leaves the manifold within a thousand steps. So every step
ends with a correction.
"""

import math

import torch
from torch import Tensor

from gen_stiefel.backend.device import norm_bound
from gen_stiefel.backend.precision import needs_grad, within_range
from gen_stiefel.backend.products import add_product, identity_like, matmul, solve, trace
from gen_stiefel.geometry.feasibility import restore
from gen_stiefel.geometry.metric import Metric

SERIES_LIMIT = 0.8  # the largest ‖N‖ whose inverse is summed as a series


def project(x: Tensor, m: Tensor, metric: Metric, *, subspace: bool = False) -> Tensor:
    """Return the part of `m` that is tangent at `x`. A subspace has no rotation within its span."""
    a = metric.cross(x, m)
    return add_product(m, x, a, -1) if subspace else add_product(m, x, a + a.mH, -0.5)


class Direction:
    """A direction `m` at `x`, in the parts that the Cayley curve and the geodesic are made of."""

    def __init__(self, x: Tensor, m: Tensor, metric: Metric, subspace: bool) -> None:
        self.x = x
        self.along = a = metric.cross(x, m)  # A
        self.skew = torch.zeros_like(a) if subspace else (a - a.mH) / 2  # Ω
        # A square point spans everything. Only derivatives see the points next to it that do not.
        if x.shape[-2] == x.shape[-1] and not needs_grad(x, m):
            self.perp, self.gram = torch.zeros_like(m), torch.zeros_like(a)
        else:
            self.perp = add_product(m, x, a, -1)  # V⊥
            self.gram = metric.gram(self.perp)  # K

    def tangent(self) -> Tensor:
        """Return V."""
        return add_product(self.perp, self.x, self.skew)

    def capped(self, alpha: Tensor, q: float, noise: float) -> Tensor:
        """Shorten α to 2q/(‖W‖_F + 1e-8), given that ‖W‖² = 2·tr K + ‖Ω‖².

        A huge normal part leaves its rounding in V⊥, and no step may be long enough to follow
        that. So ‖W‖ counts as at least noise·‖A‖.
        """
        skew, along = (
            torch.linalg.vector_norm(a, dim=(-2, -1), keepdim=True) for a in (self.skew, self.along)
        )
        speed = torch.addcmul(2 * trace(self.gram), skew, skew).abs().sqrt().maximum(noise * along)
        limit = 2 * q / (speed + 1e-8)
        return alpha.clamp(-limit, limit)

    def increment(self, alpha: Tensor, bound: float = math.inf, roundoff: float = 0.0) -> Tensor:
        """Return Y(α) − X, given ‖N‖₂ ≤ bound, as exactly as products with this roundoff allow."""
        half = (alpha / 2).to(self.skew.real.dtype)
        n = torch.addcmul(self.skew, self.gram, half, value=-1) * half
        c = _inverse_minus_identity(n, bound, max(2 * roundoff, torch.finfo(n.dtype).eps))
        step = self.perp * (2 * half)
        return add_product(step, step.add(self.x, alpha=2), c)

    def fixed_point(self, alpha: Tensor, iterations: int) -> Tensor:
        """Iterate Y ← X + α/2·WS(X + Y) from X + αV, on the coefficients of Y = X(I + a) + V⊥b."""
        eye = identity_like(self.skew)
        a, b = alpha * self.skew, (alpha * eye).expand_as(self.skew)
        for _ in range(iterations):
            total = a + 2 * eye
            a, b = alpha / 2 * (matmul(self.skew, total) - matmul(self.gram, b)), alpha / 2 * total
        return matmul(self.x, a).add_(matmul(self.perp, b)).add_(self.x)


def retract(x: Tensor, u: Tensor, metric: Metric, *, subspace: bool = False) -> Tensor:
    """Return Y(1) along any direction `u`, differentiably and in a fresh tensor."""
    direction = Direction(x, within_range(u, (-2, -1)), metric, subspace)
    return restore(x + direction.increment(x.real.new_ones(())), metric)


def bound_under_cap(q: float, is_complex: bool) -> float:
    """Return the largest ‖N‖₂ of a step with α‖W‖_F ≤ 2q."""
    # With t = α‖Ω‖_F, it is at most t·share + (4q² − t²)/8. A real Ω has its eigenvalues in pairs.
    share = 0.5 if is_complex else 0.5**1.5
    t = min(2 * q, 4 * share)
    return t * share + (4 * q * q - t * t) / 8


def _inverse_minus_identity(n: Tensor, bound: float, eps: float) -> Tensor:
    """Return C = (I − N)⁻¹ − I: for a small N, as (N + N²)(I + N²)(I + N⁴)..."""
    bound = math.inf if needs_grad(n) else norm_bound(n, bound)
    if not bound <= SERIES_LIMIT:
        return solve(identity_like(n) - n, n)
    power, size = matmul(n, n), bound * bound
    total, left_out = power + n, size * bound
    while left_out > eps:
        total = add_product(total, total, power)
        size = norm_bound(power, size) ** 2
        if (left_out := size * bound) > eps:
            power = matmul(power, power)
    return total
