"""Unit vectors, as directions (the sphere) or as the lines that they span (G(1,n))."""

from collections.abc import Callable, Sequence

from torch import Tensor

from gen_stiefel.geometry import sphere
from gen_stiefel.geometry.kernel import KernelLayout, Order
from gen_stiefel.geometry.precision import widen
from gen_stiefel.manifolds.base import ConstraintManifold


class Sphere(ConstraintManifold):
    """The real vectors of shape (..., n) with unit length, under the Euclidean metric.

    The retraction is Cayley's, and every transport is the parallel one. With `kernel`, which
    `constrain` sets, each filter of a layer's weight is one point.

    Example:
        >>> east, north = torch.eye(2)
        >>> Sphere().dist(east, north)
        tensor(1.5708)
    """

    name = "Sphere"
    ndim = 1
    equation = "‖y‖ = 1"

    def __init__(self, *, kernel: KernelLayout | None = None) -> None:
        super().__init__(kernel)
        if kernel:
            self.ndim = len(kernel.shape) - 1

    def inner(
        self, x: Tensor, u: Tensor, v: Tensor | None = None, *, keepdim: bool = False
    ) -> Tensor:
        products = self._measure(lambda _, u, v: sphere.dot(u, v), x, u, u if v is None else v)
        return self._per_point(products, keepdim)

    def projx(self, x: Tensor) -> Tensor:
        return self._map(sphere.nearest, x)

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        return self._map(sphere.project, x, u)

    def egrad2rgrad(self, x: Tensor, u: Tensor) -> Tensor:
        return self.proju(x, u)

    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        return self._map(lambda x, u: _rotation(x, u, cayley=True).point(), x, u)

    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        return self._map(lambda x, u: _rotation(x, u, cayley=False).point(), x, u)

    def retr_transp(self, x: Tensor, u: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        return self._carry(x, u, v, cayley=True)

    def expmap_transp(self, x: Tensor, u: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        return self._carry(x, u, v, cayley=False)

    def transp_follow_retr(self, x: Tensor, u: Tensor, v: Tensor) -> Tensor:
        return self.retr_transp(x, u, v)[1]

    def transp_follow_expmap(self, x: Tensor, u: Tensor, v: Tensor) -> Tensor:
        return self.expmap_transp(x, u, v)[1]

    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        """Carry the tangent part of `v` along the shortest geodesic from `x` to `y`."""
        return self._map(self._transport, x, y, v)

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        return self._map(lambda x, y: sphere.logarithm(x, self._facing(x, y)), x, y)

    def dist(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        angles = self._measure(lambda x, y: sphere.distance(x, self._facing(x, y)), x, y)
        return self._per_point(angles, keepdim)

    def constraint_error(self, x: Tensor) -> Tensor:
        """Return |yᵀy − 1| for each point, measured in double precision."""
        return self._measure(lambda x: sphere.error(widen(x)), x)

    def _facing(self, x: Tensor, y: Tensor) -> Tensor:
        """Return the vector nearest to `x` that stands for the same point as `y`."""
        return y

    def _transport(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        return sphere.transport(x, y, v)

    def _carry(self, x: Tensor, u: Tensor, v: Tensor, *, cayley: bool) -> tuple[Tensor, Tensor]:
        def move(x: Tensor, u: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
            rotation = _rotation(x, u, cayley=cayley)
            return rotation.point(), rotation.transport(v)

        y, carried = self._map_to_many(move, x, u, v)
        return y, carried

    def _map_to_many(
        self, formula: Callable[..., Sequence[Tensor]], *tensors: Tensor
    ) -> Sequence[Tensor]:
        vectors, order = self._vectors(*tensors)
        results = [result.contiguous() for result in formula(*vectors)]
        return [self.kernel.from_filters(r, order) for r in results] if self.kernel else results

    def _measure(self, formula: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        vectors, _ = self._vectors(*tensors)
        return formula(*vectors).squeeze(-1)

    def _vectors(self, *tensors: Tensor) -> tuple[Sequence[Tensor], Order]:
        checked = self._checked(*tensors)
        if checked[0].is_complex():
            raise TypeError(f"{self.name} is real: use GeneralizedStiefel with p = 1 for complex")
        order = self._order_of(checked[0])
        return [self.kernel.to_filters(t, order) if self.kernel else t for t in checked], order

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
        return sign * sphere.transport(x, sign * y, v)


def _rotation(x: Tensor, u: Tensor, *, cayley: bool) -> sphere.Rotation:
    return sphere.Rotation(x, sphere.project(x, u), cayley=cayley)


def _side(x: Tensor, y: Tensor) -> Tensor:
    return 1 - 2 * (sphere.dot(x, y) < 0).to(x.dtype)
