"""The Cayley step on p×p matrices.

The paper's n×n skew matrix W has rank at most 2p. Split a direction M into a turn within the
span of X and a part across it,

    A = XᴴSM      Ω = (A − Aᴴ)/2      V⊥ = M − XA      K = V⊥ᴴSV⊥,

so that its tangent projection is V = V⊥ + XΩ. Then (I − α/2·WS)⁻¹(I + α/2·WS)X equals

    Y(α) = (2X + αV⊥)(I − α/2·Ω + α²/4·K)⁻¹ − X.
"""

import warnings
from dataclasses import dataclass

import torch
from torch import Tensor

from gen_stiefel.geometry.feasibility import FAR, drift, nearest, restore
from gen_stiefel.geometry.overlap import Overlap
from gen_stiefel.geometry.precision import needs_grad
from gen_stiefel.geometry.products import identity_like, matmul, minus_identity, trace_inner

_SERIES_RADIUS = 0.5


def project(x: Tensor, m: Tensor, overlap: Overlap, *, subspace: bool = False) -> Tensor:
    """Return the part of `m` that is tangent at `x`. A subspace has no turns within its span."""
    along = overlap.cross(x, m)
    return matmul(x, -along if subspace else (along + along.mH) / -2).add_(m)


@dataclass
class Direction:
    """A direction at `x`, in the parts that the Cayley curve and the geodesic are made of."""

    x: Tensor
    across: Tensor  # V⊥
    turn: Tensor  # Ω
    spread: Tensor  # K

    @classmethod
    def split(cls, x: Tensor, m: Tensor, overlap: Overlap, subspace: bool) -> "Direction":
        along = overlap.cross(x, m)
        across = matmul(x, -along).add_(m)
        turn = torch.zeros_like(along) if subspace else (along - along.mH).mul_(0.5)
        return cls(x, across, turn, overlap.gram(across))

    def tangent(self) -> Tensor:
        """Return V."""
        return matmul(self.x, self.turn).add_(self.across)

    def capped(self, step: Tensor, q: float) -> Tensor:
        """Shorten `step` so that |α|·‖W‖_F ≤ 2q, given that ‖W‖² = 2·tr K + ‖Ω‖²."""
        trace = self.spread.diagonal(0, -2, -1).real.sum(-1)[..., None, None]
        norm = trace_inner(self.turn, self.turn).add_(trace, alpha=2).sqrt_()
        limit = 2 * q / norm.add_(1e-8)
        return step.clamp(-limit, limit)

    def closed_form(self, alpha: Tensor) -> Tensor:
        """Return Y(α) as X plus an increment, so that a short step rounds X only once."""
        half = alpha / 2
        excess = _geometric_series(torch.addcmul(self.turn, self.spread, half, value=-1) * half)
        linear = torch.addcmul(self.x, self.across, alpha)
        return matmul(linear + self.x, excess).add_(linear)

    def fixed_point(self, alpha: Tensor, iterations: int) -> Tensor:
        """Iterate Y ← X + α/2·WS(X + Y) from X + αV, on the coefficients of Y = X(I + a) + V⊥b."""
        eye = identity_like(self.turn)
        a, b = alpha * self.turn, alpha * eye
        for _ in range(iterations):
            total = a + 2 * eye
            a, b = (
                alpha / 2 * (matmul(self.turn, total) - matmul(self.spread, b)),
                alpha / 2 * total,
            )
        return matmul(self.x, a).add_(matmul(self.across, b)).add_(self.x)


def cayley_step(
    x: Tensor,
    m: Tensor,
    overlap: Overlap,
    step: Tensor,
    *,
    q: float | None = None,
    iterations: int | None = None,
    subspace: bool = False,
) -> tuple[Tensor, Direction]:
    """Move from `x` along any direction `m`; return the new point and the split direction.

    The formulas assume XᴴSX = I, and a steady normal part in `m` multiplies any error in that at
    every step. So the closed form restores the point that it returns. The fixed-point form
    returns the paper's iterate as it is, and restores the point that it starts from.
    """
    if iterations is not None:
        x = restore(x, overlap)
    direction = Direction.split(x, m, overlap, subspace)
    alpha = step if q is None else direction.capped(step, q)
    if iterations is not None:
        return direction.fixed_point(alpha, iterations), direction

    y = direction.closed_form(alpha)
    measured = drift(y, overlap) if y.is_cpu else None
    if measured is not None and (measured > FAR).any() and (drift(x, overlap) > FAR).any():
        warnings.warn(
            "a step began far from the manifold, so it began at the nearest feasible point "
            "instead. Call gen_stiefel.project_ after loading, averaging or resetting weights.",
            RuntimeWarning,
            stacklevel=2,
        )
        direction = Direction.split(nearest(x, overlap), m, overlap, subspace)
        y = direction.closed_form(step if q is None else direction.capped(step, q))
        measured = None
    return restore(y, overlap, measured), direction


def _geometric_series(e: Tensor) -> Tensor:
    """Return (I − E)⁻¹ − I = E + E² + ..., to rounding."""
    if not e.is_cpu or needs_grad(e) or not (size := _largest_norm(e)) < _SERIES_RADIUS:
        inverse: Tensor = torch.linalg.inv_ex(-minus_identity(e)).inverse
        return matmul(inverse, e)
    # (I + E)(I + E²)(I + E⁴)... doubles its terms with two products, far cheaper than a solve.
    total = power = e
    while size**2 > torch.finfo(e.dtype).eps:
        power = matmul(power, power)
        total = matmul(total, power).add_(power).add_(total)
        size = _largest_norm(power)
    return total


def _largest_norm(matrices: Tensor) -> float:
    norms = torch.linalg.vector_norm(matrices, dim=(-2, -1))
    return float(norms.max()) if norms.numel() else 0.0
