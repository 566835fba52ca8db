"""The Cayley step on p×p matrices.

The paper's n×n skew matrix W has rank at most 2p. Split a direction M into a turn within the
span of X and a part across it,

    A = XᴴSM      Ω = (A − Aᴴ)/2      V⊥ = M − XA      K = V⊥ᴴSV⊥,

so that its tangent projection is V = V⊥ + XΩ. Then (I − α/2·WS)⁻¹(I + α/2·WS)X equals

    Y(α) = (2X + αV⊥)(I − α/2·Ω + α²/4·K)⁻¹ − X.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from gen_stiefel.geometry.feasibility import restore
from gen_stiefel.geometry.overlap import Overlap
from gen_stiefel.geometry.precision import needs_grad
from gen_stiefel.geometry.products import add_product, identity_like, matmul, trace_inner

_RATIO_FROM_COLUMNS = 256
_SERIES_RADIUS = 0.5


def project(x: Tensor, m: Tensor, overlap: Overlap, *, subspace: bool = False) -> Tensor:
    """Return the part of `m` that is tangent at `x`. A subspace has no turns within its span."""
    along = overlap.cross(x, m)
    return add_product(m, x, -along) if subspace else _remove_normal(x, m, along)


def _remove_normal(x: Tensor, m: Tensor, along: Tensor) -> Tensor:
    return add_product(m, x, (along + along.mH).mul_(-0.5))


@dataclass
class Direction:
    """A direction at `x`, in the parts that the Cayley curve and the geodesic are made of."""

    x: Tensor
    along: Tensor  # A
    across: Tensor  # V⊥
    turn: Tensor  # Ω
    spread: Tensor  # K

    @classmethod
    def split(
        cls, x: Tensor, m: Tensor, overlap: Overlap, subspace: bool, overwrite: bool = False
    ) -> "Direction":
        along = overlap.cross(x, m)
        across = add_product(m, x, -along, overwrite=overwrite)
        turn = torch.zeros_like(along) if subspace else (along - along.mH).mul_(0.5)
        return cls(x, along, across, turn, overlap.gram(across))

    def tangent(self, overwrite: bool = False) -> Tensor:
        """Return V, built over V⊥ if `overwrite`."""
        return add_product(self.across, self.x, self.turn, overwrite=overwrite)

    def capped(self, step: Tensor, q: float) -> Tensor:
        """Shorten `step` so that |α|·‖W‖_F ≤ 2q, given that ‖W‖² = 2·tr K + ‖Ω‖²."""
        trace = self.spread.real.diagonal(0, -2, -1).sum(-1)
        turning = torch.linalg.vector_norm(self.turn, dim=(-2, -1)).square_()
        limit = turning.add_(trace, alpha=2).sqrt_().add_(1e-8).reciprocal_().mul_(2 * q)
        limit = limit.view(*limit.shape, 1, 1)
        return step.clamp(-limit, limit)

    def closed_form(self, alpha: Tensor) -> tuple[Tensor, Tensor]:
        """Return Z and C with Y(α) = 2Z − X + ZC. A short step has a small C, and small errors."""
        half = alpha / 2
        excess = _geometric_series(torch.addcmul(self.turn, self.spread, half, value=-1) * half)
        return torch.addcmul(self.x, self.across, half), 2 * excess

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


def retract(x: Tensor, u: Tensor, overlap: Overlap, *, subspace: bool = False) -> Tensor:
    """Return Y(1) along any direction `u`, differentiably and in a fresh tensor."""
    return _retract(Direction.split(x, u, overlap, subspace), overlap)[0]


def retract_and_project(x: Tensor, u: Tensor, v: Tensor, overlap: Overlap) -> tuple[Tensor, Tensor]:
    """Return Y(1) along `u`, and the part of `v` that is tangent there."""
    direction = Direction.split(x, u, overlap, subspace=False)
    y, coefficients = _retract(direction, overlap)
    if needs_grad(x) or (ratio := _ratio(v, u)) is None:
        return y, project(y, v, overlap)
    # geoopt's optimizers step along their momentum, and then YᴴSv follows from p×p matrices.
    a, k = direction.along, direction.spread
    return y, _remove_normal(y, v, ratio * add_product(a + k, coefficients.mH, a + k / 2))


def _retract(direction: Direction, overlap: Overlap) -> tuple[Tensor, Tensor]:
    x = direction.x
    midpoint, coefficients = direction.closed_form(x.new_ones((), dtype=x.dtype.to_real()))
    return _arrive(x.lerp(midpoint, 2), midpoint, coefficients, overlap), coefficients


def _ratio(v: Tensor, u: Tensor) -> Tensor | None:
    """Return c if v = cu to rounding, and if finding out costs less than the product it saves."""
    if not u.is_cpu or u.dim() > 2 or u.shape[-1] < _RATIO_FROM_COLUMNS or needs_grad(u, v):
        return None
    pivot = u[:, 0].abs().argmax()
    ratio = (v[pivot, 0] / u[pivot, 0]).real
    excess = torch.addcmul(v, u, ratio, value=-1)
    limit = (4 * torch.finfo(u.dtype).eps) ** 2 * trace_inner(v, v)
    return ratio if trace_inner(excess, excess) <= limit else None


def step_(
    x: Tensor,
    m: Tensor,
    overlap: Overlap,
    step: Tensor,
    *,
    q: float | None,
    iterations: int | None,
    subspace: bool,
) -> Tensor:
    """Return Y(α), turning `m` into V in place and using `x` as scratch space.

    The fixed-point form returns the paper's iterate as it is, so it restores its start instead.
    """
    if iterations is not None:
        x = restore(x, overlap)
    direction = Direction.split(x, m, overlap, subspace, overwrite=True)
    alpha = step if q is None else direction.capped(step, q)
    if iterations is not None:
        y = direction.fixed_point(alpha, iterations)
        direction.tangent(overwrite=True)
        return y
    midpoint, coefficients = direction.closed_form(alpha)
    direction.tangent(overwrite=True)
    return _arrive(x.lerp_(midpoint, 2), midpoint, coefficients, overlap)


def _arrive(linear: Tensor, midpoint: Tensor, coefficients: Tensor, overlap: Overlap) -> Tensor:
    # The formulas assume XᴴSX = I, and a steady normal part in the direction multiplies any error
    # in that at every step: unchecked, float32 leaves the manifold within a thousand steps.
    return restore(add_product(linear, midpoint, coefficients, overwrite=True), overlap)


def _geometric_series(e: Tensor) -> Tensor:
    """Return (I − E)⁻¹ − I = E + E² + ..., to rounding."""
    if not (e.is_cpu and e.numel() and not needs_grad(e) and _largest_norm(e) < _SERIES_RADIUS):
        solution: Tensor = torch.linalg.solve_ex(identity_like(e) - e, e).result
        return solution
    # (E + E²)(I + E²)(I + E⁴)... doubles its terms with two products, far cheaper than a solve.
    power = matmul(e, e)
    total = power + e
    while True:
        terms = matmul(total, power)
        total.add_(terms)
        if _largest_norm(terms) * _largest_norm(power) <= torch.finfo(e.dtype).eps:
            return total  # the remainder is about terms·power
        power = matmul(power, power)


def _largest_norm(matrices: Tensor) -> float:
    return float(torch.linalg.vector_norm(matrices, dim=(-2, -1)).max())
