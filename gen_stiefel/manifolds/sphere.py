"""Unit vectors, as directions (the sphere) or as the lines that they span (G(1,n))."""

from collections.abc import Sequence

from torch import Tensor

from gen_stiefel.geometry import sphere
from gen_stiefel.geometry.kernel import KernelLayout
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
        _, u, v = self._vectors(x, u, u if v is None else v)
        return self._per_point(sphere.dot(u, v).squeeze(-1), keepdim)

    def projx(self, x: Tensor) -> Tensor:
        (x,) = self._vectors(x)
        if x.is_cpu and not x.isfinite().all():
            raise ValueError("cannot project a tensor with non-finite entries")
        return self._result(sphere.nearest(x))

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        return self._result(sphere.project(*self._vectors(x, u)))

    def egrad2rgrad(self, x: Tensor, u: Tensor) -> Tensor:
        return self.proju(x, u)

    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        return self._result(self._rotation(x, u, cayley=True).point())

    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        return self._result(self._rotation(x, u, cayley=False).point())

    def retr_transp(self, x: Tensor, u: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        return self._carry(self._rotation(x, u, cayley=True), v)

    def expmap_transp(self, x: Tensor, u: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        return self._carry(self._rotation(x, u, cayley=False), v)

    def transp_follow_retr(self, x: Tensor, u: Tensor, v: Tensor) -> Tensor:
        return self.retr_transp(x, u, v)[1]

    def transp_follow_expmap(self, x: Tensor, u: Tensor, v: Tensor) -> Tensor:
        return self.expmap_transp(x, u, v)[1]

    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        """Carry the tangent part of `v` along the shortest geodesic from `x` to `y`."""
        x, y, v = self._vectors(x, y, v)
        sign = self._side(x, y)
        return self._result(sign * sphere.transport(x, sign * y, v))

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        x, y = self._vectors(x, y)
        return self._result(sphere.logarithm(x, self._side(x, y) * y))

    def dist(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        x, y = self._vectors(x, y)
        return self._per_point(sphere.distance(x, self._side(x, y) * y).squeeze(-1), keepdim)

    def constraint_error(self, x: Tensor) -> Tensor:
        """Return |yᵀy − 1| for each point, measured in double precision."""
        return sphere.error(widen(*self._vectors(x))).squeeze(-1)

    def _side(self, x: Tensor, y: Tensor) -> Tensor | float:
        """Return the sign with which `y` stands for its point, as seen from `x`."""
        return 1.0

    def _rotation(self, x: Tensor, u: Tensor, *, cayley: bool) -> sphere.Rotation:
        x, u = self._vectors(x, u)
        return sphere.Rotation(x, sphere.project(x, u), cayley=cayley)

    def _carry(self, rotation: sphere.Rotation, v: Tensor) -> tuple[Tensor, Tensor]:
        carried = rotation.transport(*self._vectors(v))
        return self._result(rotation.point()), self._result(carried)

    def _vectors(self, *tensors: Tensor) -> Sequence[Tensor]:
        checked = self._checked(*tensors)
        if checked[0].is_complex():
            raise TypeError(f"{self.name} is real: use GeneralizedStiefel with p = 1 for complex")
        return [self.kernel.to_filters(t) for t in checked] if self.kernel else checked

    def _result(self, vectors: Tensor) -> Tensor:
        return (self.kernel.from_filters(vectors) if self.kernel else vectors).contiguous()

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

    def _side(self, x: Tensor, y: Tensor) -> Tensor | float:
        return 1 - 2 * (sphere.dot(x, y) < 0).to(x.dtype)
