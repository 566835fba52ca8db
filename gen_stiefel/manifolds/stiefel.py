"""Matrices with XᴴSX = I, as frames (Stiefel) or as the subspaces that they span (Grassmann)."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, TypeVar, get_args

from torch import Tensor

from gen_stiefel.geometry import cayley, feasibility, geodesics
from gen_stiefel.geometry.kernel import KernelLayout, Order
from gen_stiefel.geometry.overlap import Overlap
from gen_stiefel.geometry.precision import full_precision, widen
from gen_stiefel.manifolds.base import ConstraintManifold
from gen_stiefel.manifolds.overlap import StoredOverlap

Retraction = Literal["cayley", "polar", "qr"]
Result = TypeVar("Result")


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

    def to_matrix(self, x: Tensor, order: Order = None) -> Tensor:
        """View a point or a vector as (..., n, p), whether or not it is a kernel."""
        return self.kernel.to_matrix(x, order) if self.kernel else x

    def from_matrix(self, matrix: Tensor, order: Order = None) -> Tensor:
        return self.kernel.from_matrix(matrix, order) if self.kernel else matrix.contiguous()

    def inner(
        self, x: Tensor, u: Tensor, v: Tensor | None = None, *, keepdim: bool = False
    ) -> Tensor:
        if v is None:
            products = self._measure(lambda _, u, overlap: overlap.inner(u, u), x, u)
        else:
            products = self._measure(lambda _, u, v, overlap: overlap.inner(u, v), x, u, v)
        return self._per_point(products.sum(-1), keepdim)

    def projx(self, x: Tensor) -> Tensor:
        """Return the nearest point, X(XᴴSX)^(−1/2)."""
        return self._map(feasibility.nearest, x)

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        return self._map(partial(cayley.project, subspace=self.subspace), x, u)

    def egrad2rgrad(self, x: Tensor, u: Tensor) -> Tensor:
        """Return the tangent part of S⁻¹u."""
        return self._map(self._gradient, x, u)

    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        """Move along the tangent part of `u`, by this manifold's retraction."""
        return self._map(self._retract, x, u)

    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        """Follow the geodesic along the tangent part of `u`."""
        return self._map(partial(geodesics.exponential, subspace=self.subspace), x, u)

    def constraint_error(self, x: Tensor) -> Tensor:
        """Return max|XᴴSX − I| for each point, measured in double precision."""
        (x,) = self._checked(x)
        # A user's operator may accept only the points' own dtype.
        return self._measure(feasibility.error, x if self.overlap.operator else widen(x)).amax(-1)

    def extra_repr(self) -> str:
        retraction = "" if self.retraction == "cayley" else f", retraction={self.retraction}"
        return f"S={self.overlap.extra_repr()}{retraction}"

    def _gradient(self, x: Tensor, g: Tensor, overlap: Overlap) -> Tensor:
        return cayley.project(x, overlap.solve(g), overlap, subspace=self.subspace)

    def _retract(self, x: Tensor, u: Tensor, overlap: Overlap) -> Tensor:
        if self.retraction == "cayley":
            return cayley.retract(x, u, overlap, subspace=self.subspace)
        factor = feasibility.nearest if self.retraction == "polar" else feasibility.q_factor
        return factor(x + cayley.project(x, u, overlap, subspace=self.subspace), overlap)

    def _order_of(self, x: Tensor) -> Order:
        order = super()._order_of(x)
        return order if order and self.overlap.kind == "identity" else None

    def _map_to_many(
        self, formula: Callable[..., Sequence[Tensor]], *tensors: Tensor
    ) -> Sequence[Tensor]:
        results, order = self._evaluate(formula, *tensors)
        return [self.from_matrix(result, order) for result in results]

    def _measure(self, formula: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        """Gather a formula's (..., i, j) values on a last axis, over all of a kernel's groups."""
        values, _ = self._evaluate(formula, *tensors)
        return values.flatten(-3 if self.kernel and self.kernel.groups > 1 else -2)

    def _evaluate(self, formula: Callable[..., Result], *tensors: Tensor) -> tuple[Result, Order]:
        checked = self._checked(*tensors)
        order = self._order_of(checked[0])
        matrices = [self.to_matrix(tensor, order) for tensor in checked]
        with full_precision(matrices[0].device):
            return formula(*matrices, self.overlap.form(matrices[0])), order

    def _normal_part(self, x: Tensor, u: Tensor) -> Tensor:
        def normal(x: Tensor, u: Tensor, overlap: Overlap) -> Tensor:
            along = overlap.cross(x, u)
            return along if self.subspace else along + along.mH

        return self._measure(normal, x, u).abs().amax(-1)

    def _shape_fault(self, shape: Sequence[int]) -> str | None:
        n, p = (self.kernel.n, self.kernel.p) if self.kernel else shape[-2:]
        if not n >= p >= 1:
            return f"{self.name} needs n >= p >= 1, and here n = {n} and p = {p}"
        if self.overlap.n not in (None, n):
            return f"S is the wrong size: it is {self.overlap.n}×{self.overlap.n}, and n = {n}"
        return None

    def _sample(self, noise: Tensor) -> Tensor:
        return self._map(lambda z, s: feasibility.nearest(s.isotropic(z), s), noise)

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
        y, v = self._map_to_many(cayley.retract_and_project, x, u, v)
        return y, v

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        """Invert `expmap` by shooting; raise RuntimeError where that does not converge."""
        return self._map(geodesics.stiefel_logarithm, x, y)


class GeneralizedGrassmann(FrameManifold):
    """The p-dimensional subspaces, each given by any basis X of shape (..., n, p) with XᴴSX = I.

    Tangents satisfy XᴴSU = 0, the metric is Re tr(UᴴSV), and transport is the parallel one
    (Edelman, Arias and Smith, 1998). The arguments are those of `GeneralizedStiefel`.
    """

    name = "GeneralizedGrassmann"
    subspace = True

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        """Return the shortest tangent at `x` whose geodesic ends at the span of `y`."""
        return self._map(geodesics.subspace_logarithm, x, y)

    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        """Carry the tangent part of `v` along the shortest geodesic, into the basis `y`."""
        return self._map(geodesics.subspace_transport, x, y, self.proju(x, v))

    def transp_follow_expmap(self, x: Tensor, u: Tensor, v: Tensor) -> Tensor:
        return self._map(geodesics.subspace_transport_along, x, u, self.proju(x, v))

    def expmap_transp(self, x: Tensor, u: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        return self.expmap(x, u), self.transp_follow_expmap(x, u, v)
