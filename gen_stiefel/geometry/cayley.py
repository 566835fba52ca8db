"""The Cayley step on p×p matrices.

The paper's n×n skew matrix W has rank at most 2p. Split a direction M into a turn within the
span of X and a part across it,

    A = XᴴSM      Ω = (A − Aᴴ)/2      V⊥ = M − XA      K = V⊥ᴴSV⊥,

so that its tangent projection is V = V⊥ + XΩ. Then (I − α/2·WS)⁻¹(I + α/2·WS)X equals

    Y(α) = (2X + αV⊥)(I − α/2·Ω + α²/4·K)⁻¹ − X.

With that inverse written I + C, and the midpoint Z = X + α/2·V⊥, this is X + αV⊥ + 2ZC. A short
step has a small C, so the product adds little rounding error.

The formulas assume XᴴSX = I, and a steady normal part in the direction multiplies any error in
that at every step: unchecked, float32 leaves the manifold within a thousand steps. So every step
ends with `restore`.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gen_stiefel.geometry.chunks import row_chunks, row_panels
from gen_stiefel.geometry.feasibility import restore
from gen_stiefel.geometry.overlap import Overlap
from gen_stiefel.geometry.per_point import PerPoint, add_scaled, largest, per_point
from gen_stiefel.geometry.precision import needs_grad
from gen_stiefel.geometry.products import (
    add_product,
    adjoint_product,
    identity_like,
    is_column_major,
    matmul,
)

_RATIO_FROM_COLUMNS = 256
_SERIES_RADIUS = 0.5


def project(x: Tensor, m: Tensor, overlap: Overlap, *, subspace: bool = False) -> Tensor:
    """Return the part of `m` that is tangent at `x`. A subspace has no turns within its span."""
    along = overlap.cross(x, m)
    return add_product(m, x, along, -1) if subspace else _remove_normal(x, m, along)


def _remove_normal(x: Tensor, m: Tensor, along: Tensor) -> Tensor:
    return add_product(m, x, along + along.mH, -0.5)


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
        across = add_product(m, x, along, -1, overwrite=overwrite)
        turn = torch.zeros_like(along) if subspace else (along - along.mH).mul_(0.5)
        return cls(x, along, across, turn, overlap.gram(across))

    def tangent(self, overwrite: bool = False) -> Tensor:
        """Return V, built over V⊥ if `overwrite`."""
        return add_product(self.across, self.x, self.turn, overwrite=overwrite)

    def midpoint(self, alpha: PerPoint) -> Tensor:
        """Return Z."""
        return add_scaled(self.x, self.across, alpha / 2)

    def bands(self) -> list["Direction"]:
        """Cut X and V⊥ into views of a few rows each, which share the p×p matrices."""
        return [
            Direction(x, self.along, across, self.turn, self.spread)
            for x, across in row_panels(self.x, self.across)
        ]

    def longest_step(self, q: float) -> PerPoint:
        """Return the α at which α·‖W‖_F = 2q, given that ‖W‖² = 2·tr K + ‖Ω‖²."""
        trace = per_point(self.spread.diagonal(0, -2, -1).sum(-1).abs())  # real, for any dtype
        turning = per_point(_norms(self.turn))
        limit: PerPoint = 2 * q / ((2 * trace + turning * turning) ** 0.5 + 1e-8)
        return limit

    def correction(self, alpha: PerPoint) -> Tensor:
        """Return C."""
        half = alpha / 2
        return _geometric_series(add_scaled(self.turn, self.spread, -half).mul_(half))

    def fixed_point(self, alpha: PerPoint, iterations: int) -> Tensor:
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
    y, c = _retract(direction, overlap)
    if needs_grad(x) or (ratio := _ratio(v, u)) is None:
        return y, project(y, v, overlap)
    # geoopt's optimizers step along their momentum, and then YᴴSv follows from p×p matrices.
    a, k = direction.along, direction.spread
    along = adjoint_product(c, k.add(a, alpha=2)).add_(a).add_(k).mul_(ratio)
    return y, _remove_normal(y, v, along)


def _retract(direction: Direction, overlap: Overlap) -> tuple[Tensor, Tensor]:
    """Return Y(1) and its C, using V⊥ up."""
    if needs_grad(direction.across):
        direction = replace(direction, across=direction.across.clone())
    c = direction.correction(1.0)
    for band in direction.bands():
        midpoint = band.midpoint(1.0)
        arrive_(band.across.add_(band.x), midpoint, c)
    return restore(direction.across, overlap), c


def arrive_(straight: Tensor, midpoint: Tensor, c: Tensor) -> None:
    """Turn X + αV⊥, which lies twice as far from X as the midpoint, into Y(α)."""
    add_product(straight, midpoint, c, 2, overwrite=True)


def _ratio(v: Tensor, u: Tensor) -> float | None:
    """Return c if v = cu to rounding, and if finding out costs less than the product it saves."""
    if not u.is_cpu or u.dim() > 2 or u.shape[-1] < _RATIO_FROM_COLUMNS or needs_grad(u, v):
        return None
    pivot = u[:, 0].abs().argmax()
    ratio = (v[pivot, 0] / u[pivot, 0]).real.item()
    tolerance = 4 * torch.finfo(u.dtype).eps
    for u_part, v_part in row_chunks(u.mT, v.mT) if is_column_major(u) else row_chunks(u, v):
        if not _norms(v_part.sub(u_part, alpha=ratio)) <= tolerance * _norms(v_part):
            return None
    return ratio


def _geometric_series(e: Tensor) -> Tensor:
    """Return (I − E)⁻¹ − I = E + E² + ..., to rounding."""
    if not (e.is_cpu and e.numel() and not needs_grad(e) and largest(_norms(e)) < _SERIES_RADIUS):
        solution: Tensor = torch.linalg.solve_ex(identity_like(e) - e, e).result
        return solution
    # (E + E²)(I + E²)(I + E⁴)... doubles its terms with two products, far cheaper than a solve.
    power = matmul(e, e)
    total = power + e
    while True:
        terms = matmul(total, power)
        total.add_(terms)
        if largest(_norms(terms)) * largest(_norms(power)) <= torch.finfo(e.dtype).eps:
            return total  # the remainder is about terms·power
        power = matmul(power, power)


def _norms(matrices: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(matrices, dim=(-2, -1))
    return norms
