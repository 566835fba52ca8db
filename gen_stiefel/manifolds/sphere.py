"""Unit vectors, as directions (the sphere) or as the lines that they span (G(1,n))."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gen_stiefel.backend.precision import widen, within_range
from gen_stiefel.backend.products import dot
from gen_stiefel.geometry import great_circles
from gen_stiefel.manifolds.layout import Layout
from gen_stiefel.manifolds.weights import WeightManifold


class Sphere(WeightManifold):
    """The real vectors of shape (..., n) with unit length, under the Euclidean metric.

    The retraction is Cayley's, and every transport is the parallel one. With `layout`, which
    `constrain` sets, each filter of a layer's weight is one point.

    Example:
        >>> east, north = torch.eye(2)
        >>> Sphere().dist(east, north)
        tensor(1.5708)
    """

    name = "Sphere"
    ndim = 1
    equation = "‖y‖ = 1"

    def __init__(self, *, layout: Layout | None = None) -> None:
        super().__init__(layout)

    def to_points(self, x: Tensor) -> Tensor:
        """Return (..., n)."""
        return self.layout.to_matrix(x).mT if self.layout else x

    def from_points(self, points: Tensor) -> Tensor:
        return self.layout.from_matrix(points.mT) if self.layout else points

    def inner(
        self, x: Tensor, u: Tensor, v: Tensor | None = None, *, keepdim: bool = False
    ) -> Tensor:
        products = self._measure(lambda _, u, v: dot(u, v), x, u, u if v is None else v)
        return self._per_point(products, keepdim)

    def projx(self, x: Tensor) -> Tensor:
        return self._map(great_circles.nearest, x)

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        return self._map(great_circles.project, x, u)

    def egrad2rgrad(self, x: Tensor, u: Tensor) -> Tensor:
        return self.proju(x, u)

    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        return self._carry(x, u, cayley=True)[0]

    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        return self._carry(x, u, cayley=False)[0]

    def retr_transp(self, x: Tensor, u: Tensor, v: Tensor) -> tuple[Tensor, ...]:
        return self._carry(x, u, v, cayley=True)

    def expmap_transp(self, x: Tensor, u: Tensor, v: Tensor) -> tuple[Tensor, ...]:
        return self._carry(x, u, v, cayley=False)

    def transp_follow_retr(self, x: Tensor, u: Tensor, v: Tensor) -> Tensor:
        return self.retr_transp(x, u, v)[1]

    def transp_follow_expmap(self, x: Tensor, u: Tensor, v: Tensor) -> Tensor:
        return self.expmap_transp(x, u, v)[1]

    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        """Carry the tangent part of `v` along the shortest geodesic from `x` to `y`."""
        return self._map(self._transport, x, y, v)

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        return self._map(lambda x, y: great_circles.logarithm(x, self._facing(x, y)), x, y)

    def dist(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        angles = self._measure(lambda x, y: great_circles.distance(x, self._facing(x, y)), x, y)
        return self._per_point(angles, keepdim)

    def constraint_error(self, x: Tensor) -> Tensor:
        """Return `|yᵀy − 1|` for each point, measured in double precision."""
        return self._per_point(self._measure(lambda x: great_circles.error(widen(x)), x))

    def gram(self, x: Tensor) -> Tensor:
        return self._measure(lambda x: dot(x, x), x)

    def times(self, points: Tensor, factor: Tensor, adjoint: bool = False) -> Tensor:
        return points * factor

    def _root(self, gram: Tensor) -> Tensor:
        return gram.sqrt()

    def _polar(self, x: Tensor) -> tuple[Tensor, Tensor]:
        points = self.to_points(x)
        unit = great_circles.nearest(points)
        return unit, dot(unit, points)

    def _facing(self, x: Tensor, y: Tensor) -> Tensor:
        """Return the vector nearest to `x` that stands for the same point as `y`."""
        return y

    def _transport(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        return great_circles.transport(x, y, v)

    def _carry(self, x: Tensor, u: Tensor, *vectors: Tensor, cayley: bool) -> tuple[Tensor, ...]:
        return tuple(self._map_to_many(partial(_move, cayley=cayley), x, u, *vectors))

    def _evaluate(self, formula: Callable[..., Any], *points: Tensor) -> Any:
        if points[0].is_complex():
            raise TypeError(f"{self.name} is real: use GeneralizedStiefel with p = 1 for complex")
        return formula(*points)

    def _per_point(self, values: Tensor, keepdim: bool = False) -> Tensor:
        """Shape (..., 1) values as one a point or, with `keepdim`, to broadcast against `x`."""
        if not self.layout:
            return values if keepdim else values.squeeze(-1)
        flat = values.flatten(-3 if self.layout.blocks > 1 else -2)
        if not keepdim:
            return flat
        if self.layout.has_filters_as_rows:
            return flat.reshape(flat.shape + (1,) * (self.ndim - 1))
        return self.from_points(values.expand(*values.shape[:-1], self.layout.n)).contiguous()

    def _normal_part(self, x: Tensor, u: Tensor) -> Tensor:
        return self.inner(x, x, u).abs()

    def _shape_fault(self, shape: Sequence[int]) -> str | None:
        return None if shape[-1] else "a unit vector needs at least one entry"

    def _sample(self, noise: Tensor) -> Tensor:
        return self.projx(noise)

    def _first_axes(self, zeros: Tensor) -> Tensor:
        return self.projx(zeros)


class Grassmann(Sphere):
    """G(1,n): the lines through the origin, each given by a unit vector of shape (..., n).

    Steps are those of the sphere, but `dist`, `logmap` and `transp` identify y with −y. No
    method flips a stored sign, because batch normalisation would notice: BN(−z) = −BN(z).
    """

    name = "Grassmann"

    def _facing(self, x: Tensor, y: Tensor) -> Tensor:
        return _side(x, y) * y

    def _transport(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        sign = _side(x, y)
        return sign * great_circles.transport(x, sign * y, v)


def _move(x: Tensor, u: Tensor, *vectors: Tensor, cayley: bool) -> list[Tensor]:
    """Return the point that `u` leads to, and where the vectors end."""
    tangent = great_circles.project(x, within_range(u, (-1,)))
    rotation = great_circles.Rotation(x, tangent, cayley=cayley)
    # With this slack a zero step changes no bit, as a line search needs.
    y = great_circles.normalize(rotation.point(), 4 * torch.finfo(x.dtype).eps)
    return [y, *map(rotation.transport, vectors)]


def _side(x: Tensor, y: Tensor) -> Tensor:
    return 1 - 2 * (dot(x, y) < 0).to(x.dtype)
