"""Matrices with XᴴSX = I, as frames (Stiefel) or as the subspaces that they span (Grassmann)."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal, get_args

from torch import Tensor

from gen_stiefel.geometry import cayley, feasibility, geodesics
from gen_stiefel.geometry.kernel import KernelLayout
from gen_stiefel.geometry.overlap import Overlap
from gen_stiefel.geometry.precision import full_precision, widen
from gen_stiefel.manifolds.base import ConstraintManifold
from gen_stiefel.manifolds.overlap import StoredOverlap

Retraction = Literal["cayley", "polar", "qr"]


class FrameManifold(ConstraintManifold):
    """The points (..., n, p) with XᴴSX = I, under the metric ⟨U, V⟩ = Re tr(UᴴSV)."""

    ndim = 2
    equation = "XᵀSX = I"
    subspace: bool

    def __init__(
        self,
        S: Any = None,
        *,
        retraction: Retraction = "cayley",
        kernel: KernelLayout | None = None,
    ) -> None:
        if retraction not in get_args(Retraction):
            raise ValueError(f"retraction must be in {get_args(Retraction)}, not {retraction!r}")
        super().__init__(kernel)
        self.overlap = StoredOverlap.fixed(S)
        self.retraction = retraction
        if kernel:
            self.ndim = len(kernel.shape)

    def to_matrix(self, x: Tensor) -> Tensor:
        """View a point or a vector as (..., n, p), whether or not it is a kernel."""
        return self.kernel.to_matrix(x) if self.kernel else x

    def from_matrix(self, matrix: Tensor) -> Tensor:
        return self.kernel.from_matrix(matrix) if self.kernel else matrix

    def inner(
        self, x: Tensor, u: Tensor, v: Tensor | None = None, *, keepdim: bool = False
    ) -> Tensor:
        with self._matrices(x, u, u if v is None else v) as (overlap, (x, u, v)):
            return self._per_point(self._by_point(overlap.inner(u, v)).sum(-1), keepdim)

    def projx(self, x: Tensor) -> Tensor:
        """Return the nearest point, X(XᴴSX)^(−1/2)."""
        with self._matrices(x) as (overlap, (x,)):
            return self._result(feasibility.nearest(x, overlap))

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        with self._matrices(x, u) as (overlap, (x, u)):
            return self._result(cayley.project(x, u, overlap, subspace=self.subspace))

    def egrad2rgrad(self, x: Tensor, u: Tensor) -> Tensor:
        """Return the tangent part of S⁻¹u."""
        with self._matrices(x, u) as (overlap, (x, u)):
            gradient = cayley.project(x, overlap.solve(u), overlap, subspace=self.subspace)
            return self._result(gradient)

    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        """Move along the tangent part of `u`, by this manifold's retraction."""
        with self._matrices(x, u) as (overlap, (x, u)):
            if self.retraction == "cayley":
                return self._result(cayley.retract(x, u, overlap, subspace=self.subspace))
            y = x + cayley.project(x, u, overlap, subspace=self.subspace)
            factor = feasibility.nearest if self.retraction == "polar" else feasibility.q_factor
            return self._result(factor(y, overlap))

    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        """Follow the geodesic along the tangent part of `u`."""
        with self._matrices(x, u) as (overlap, (x, u)):
            return self._result(geodesics.exponential(x, u, overlap, subspace=self.subspace))

    def constraint_error(self, x: Tensor) -> Tensor:
        """Return max|XᴴSX − I| for each point, measured in double precision."""
        (x,) = self._checked(x)
        # A user's operator may accept only the points' own dtype.
        with self._matrices(x if self.overlap.operator else widen(x)) as (overlap, (x,)):
            return self._by_point(feasibility.error(x, overlap)).amax(-1)

    def extra_repr(self) -> str:
        retraction = "" if self.retraction == "cayley" else f", retraction={self.retraction}"
        return f"S={self.overlap.extra_repr()}{retraction}"

    @contextmanager
    def _matrices(self, *tensors: Tensor) -> Iterator[tuple[Overlap, list[Tensor]]]:
        matrices = [self.to_matrix(tensor) for tensor in self._checked(*tensors)]
        with full_precision(matrices[0].device):
            yield self.overlap.form(matrices[0]), matrices

    def _result(self, matrix: Tensor) -> Tensor:
        return self.from_matrix(matrix).contiguous()

    def _by_point(self, values: Tensor) -> Tensor:
        """Gather (..., 1, 1) values on a last axis, which runs over a kernel's groups."""
        return values.flatten(-3 if self.kernel and self.kernel.groups > 1 else -2)

    def _normal_part(self, x: Tensor, u: Tensor) -> Tensor:
        with self._matrices(x, u) as (overlap, (x, u)):
            along = overlap.cross(x, u)
            normal = along if self.subspace else along + along.mH
            return self._by_point(normal.abs()).amax(-1)

    def _shape_fault(self, shape: Sequence[int]) -> str | None:
        n, p = (self.kernel.n, self.kernel.p) if self.kernel else shape[-2:]
        if not n >= p >= 1:
            return f"{self.name} needs n >= p >= 1, and here n = {n} and p = {p}"
        if self.overlap.n not in (None, n):
            return f"S is the wrong size: it is {self.overlap.n}×{self.overlap.n}, and n = {n}"
        return None

    def _sample(self, noise: Tensor) -> Tensor:
        with self._matrices(noise) as (overlap, (noise,)):
            return self._result(feasibility.nearest(overlap.isotropic(noise), overlap))

    def _first_axes(self, zeros: Tensor) -> Tensor:
        self.to_matrix(zeros).diagonal(0, -2, -1).fill_(1)
        return self.projx(zeros)


class GeneralizedStiefel(FrameManifold):
    """The matrices X of shape (..., n, p), real or complex, with XᴴSX = I.

    The metric is ⟨U, V⟩ = Re tr(UᴴSV), vectors are transported by projection, and `expmap` is
    the geodesic of Edelman, Arias and Smith (1998).

    Args:
        S: None (the identity), a 1-D diagonal, a dense or sparse matrix (torch, NumPy or SciPy),
            `Kronecker(A, B)` or `Operator(n, apply, solve)`. It is copied, and gets no gradient.
        retraction: "cayley", "polar" or "qr" (Cholesky QR).
        kernel: set by `constrain`, to take points shaped as a layer's weight.

    Example:
        >>> manifold = GeneralizedStiefel(torch.tensor([1.0, 2.0, 4.0]))
        >>> x = manifold.random(3, 2)
        >>> manifold.check_point_on_manifold(manifold.retr(x, torch.randn(3, 2)))
        True
    """

    name = "GeneralizedStiefel"
    subspace = False

    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        """Project `v` onto the tangent space at `y`."""
        _, y, v = self._checked(x, y, v)
        return self.proju(y, v)

    def retr_transp(self, x: Tensor, u: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        if self.retraction != "cayley":
            y = self.retr(x, u)
            return y, self.proju(y, v)
        with self._matrices(x, u, v) as (overlap, (x, u, v)):
            y, v = cayley.retract_and_project(x, u, v, overlap)
            return self._result(y), self._result(v)

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        """Invert `expmap` by shooting; raise RuntimeError where that does not converge."""
        with self._matrices(x, y) as (overlap, (x, y)):
            return self._result(geodesics.stiefel_logarithm(x, y, overlap))


class GeneralizedGrassmann(FrameManifold):
    """The p-dimensional subspaces, each given by any basis X of shape (..., n, p) with XᴴSX = I.

    Tangents satisfy XᴴSU = 0, the metric is Re tr(UᴴSV), and transport is the parallel one
    (Edelman, Arias and Smith, 1998). The arguments are those of `GeneralizedStiefel`.
    """

    name = "GeneralizedGrassmann"
    subspace = True

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        """Return the shortest tangent at `x` whose geodesic ends at the span of `y`."""
        with self._matrices(x, y) as (overlap, (x, y)):
            return self._result(geodesics.subspace_logarithm(x, y, overlap))

    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        """Carry the tangent part of `v` along the shortest geodesic, into the basis `y`."""
        with self._matrices(x, y, self.proju(x, v)) as (overlap, (x, y, v)):
            return self._result(geodesics.subspace_transport(x, y, v, overlap))

    def transp_follow_expmap(self, x: Tensor, u: Tensor, v: Tensor) -> Tensor:
        with self._matrices(x, u, self.proju(x, v)) as (overlap, (x, u, v)):
            return self._result(geodesics.subspace_transport_along(x, u, v, overlap))

    def expmap_transp(self, x: Tensor, u: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        return self.expmap(x, u), self.transp_follow_expmap(x, u, v)
