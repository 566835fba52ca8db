"""The geometry that the solver needs of each kind of point, and no more.

A step is a vector, and a gradient is kept as a covector: their product is a plain sum, with no S
in it. A small problem's time is its number of torch calls, so those are kept few.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from gen_stiefel.backend.precision import is_double
from gen_stiefel.backend.products import adjoint_product
from gen_stiefel.geometry.metric import EUCLIDEAN, Factored, Metric
from gen_stiefel.manifolds.sphere import Sphere
from gen_stiefel.manifolds.stiefel import FrameManifold


class Position(NamedTuple):
    x: Tensor
    sx: Tensor  # SX, whose columns span the normal covectors
    xh: Tensor  # and their adjoints
    sxh: Tensor


class FlatSpace:
    """Unconstrained numbers. The solver's coordinates are the user's own."""

    metric: Metric = EUCLIDEAN

    def __init__(self) -> None:
        self._size = 0.0

    def vector_in(self, x: Tensor, /) -> Tensor:
        """Take a point or a step from the user's coordinates to the solver's."""
        return x

    vector_out = covector_in = covector_out = vector_in

    def has_changed(self, point: Tensor) -> bool:
        """Whether the point's S is no longer the one that this space was made with."""
        return False

    def retract(self, y: Tensor) -> Position:
        """Return the feasible point that stands for y = x + u, with a tangent u."""
        return Position(y, y, y, y)

    def tangent(self, at: Position, u: Tensor) -> Tensor:
        return u

    def split(self, at: Position, g: Tensor, unit: float) -> tuple[Tensor, Tensor]:
        """Return the tangent part of g/unit, and XᴴG, which gives the rest."""
        return g / unit, g.new_zeros(1, 1)

    def reach(self, at: Position, u: Tensor) -> float:
        """Return the length of a step, over the size of the point that it moves furthest."""
        self._size = max(self._size, norm(at.x))  # one that passes zero keeps its scale
        return norm(u) / (self._size or 1.0)


class FrameSpace(FlatSpace):
    """Points with XᴴSX = I, as one matrix or one batch. A unit vector is a frame of one column.

    If it `whitens`, and S = RᴴR, the solver moves RX and never meets S.
    """

    def __init__(self, manifold: FrameManifold | Sphere, point: Tensor, whitens: bool) -> None:
        self._manifold, points = manifold, manifold.to_points(point)
        self._users_shape = points.shape
        self._first_metric = metric = self._present_metric(point)
        if isinstance(manifold, Sphere):
            self.subspace, points = True, points.unsqueeze(-1)
        else:
            self.subspace = manifold.subspace
        self._shape = points.shape if points.dim() == 2 else points.flatten(0, -3).shape
        self._is_everything = self.subspace and self._shape[-2] == self._shape[-1]
        self._add_product = torch.addmm if points.dim() == 2 else torch.baddbmm
        self._is_double = is_double(point.dtype)
        whitens = whitens and isinstance(metric, Factored)
        self._factor, self.metric = (metric, EUCLIDEAN) if whitens else (EUCLIDEAN, metric)

    def vector_in(self, x: Tensor) -> Tensor:
        return self._factor.whiten(self._frames(x))

    def vector_out(self, x: Tensor) -> Tensor:
        return self._users(self._factor.unwhiten(x))

    def covector_in(self, g: Tensor) -> Tensor:
        return self._factor.whiten_gradient(self._frames(g))

    def covector_out(self, g: Tensor) -> Tensor:
        return self._users(self.unwhitened(g))

    def unwhitened(self, g: Tensor) -> Tensor:
        """Return a covector with the user's rows, in the solver's shape."""
        return self._factor.apply(self._factor.unwhiten(g))

    def has_changed(self, point: Tensor) -> bool:
        return self._present_metric(point) is not self._first_metric

    def retract(self, y: Tensor) -> Position:
        # Cholesky QR takes the fewest products, and gathers no error. A short tangent step has a
        # Gram matrix close to I, so it needs none of the care of `feasibility.q_factor`.
        yh, sy = y.mH, self.metric.apply(y)
        gram = yh @ sy if self._is_double else adjoint_product(y, sy, precise=True)
        lower, _ = torch.linalg.cholesky_ex(gram)
        xh = torch.linalg.solve_triangular(lower, yh, upper=False)
        if sy is y:
            return Position(x := xh.mH, x, xh, xh)
        sxh = torch.linalg.solve_triangular(lower, sy.mH, upper=False)
        return Position(xh.mH, sxh.mH, xh, sxh)

    def tangent(self, at: Position, u: Tensor) -> Tensor:
        return self._project(u, at.x, at.sxh @ u, 1)

    def split(self, at: Position, g: Tensor, unit: float) -> tuple[Tensor, Tensor]:
        along = at.xh @ g
        return self._project(g, at.sx, along, 1 / unit), along

    def reach(self, at: Position, u: Tensor) -> float:
        if self.metric is EUCLIDEAN and u.dim() == 2:
            return norm(u)
        return float(self.metric.inner(u, u).abs().max().sqrt())

    def _present_metric(self, point: Tensor) -> Metric:
        if isinstance(self._manifold, Sphere):
            return EUCLIDEAN
        return self._manifold.overlap.metric(point)

    def _project(self, u: Tensor, normals: Tensor, along: Tensor, scale: float) -> Tensor:
        if self._is_everything:
            return torch.zeros_like(u)
        if self.subspace:
            return self._add_product(u, normals, along, beta=scale, alpha=-scale)
        return self._add_product(u, normals, along + along.mH, beta=scale, alpha=-scale / 2)

    def _frames(self, x: Tensor) -> Tensor:
        points = self._manifold.to_points(x)
        return points if len(self._shape) == 2 == points.dim() else points.reshape(self._shape)

    def _users(self, frames: Tensor) -> Tensor:
        is_matrix = len(self._shape) == 2 == len(self._users_shape)
        return self._manifold.from_points(
            frames if is_matrix else frames.reshape(self._users_shape)
        )


def norm(values: Tensor) -> float:
    size: float = torch.linalg.vector_norm(values).item()
    return size
