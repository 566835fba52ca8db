"""Matrices with XᴴSX = I, as frames (Stiefel) or as the subspaces that they span (Grassmann)."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from gen_stiefel.backend.precision import convert_like, full_precision, needs_grad, widen
from gen_stiefel.backend.products import adjoint_product, matmul
from gen_stiefel.geometry import cayley, feasibility, geodesics
from gen_stiefel.geometry.metric import Metric
from gen_stiefel.manifolds.base import Order
from gen_stiefel.manifolds.layout import Layout
from gen_stiefel.manifolds.weights import WeightManifold
from gen_stiefel.overlaps import as_overlap
from gen_stiefel.overlaps.learned import LearnedOverlap
from gen_stiefel.overlaps.live import Live
from gen_stiefel.overlaps.stored import Overlap

Retraction = Literal["cayley", "polar", "qr"]
_UNUSED_GRADIENT = (
    "the last S required a gradient and received none, since no method of the manifold was part of "
    "a loss. Compute with manifold.projx(weight), use gen_stiefel.nn.WhiteningLinear, or detach S."
)


class FrameManifold(WeightManifold):
    """The points (..., n, p) with XᴴSX = I, under the metric ⟨U, V⟩ = Re tr(UᴴSV)."""

    ndim = 2
    is_frame = True
    equation = "XᵀSX = I"
    subspace: bool
    was_given_new_s = False  # which may leave its points far away, through no fault
    _owes_gradient = False  # to an S that was assigned, and that no method has yet used

    def __init__(
        self,
        S: Any = None,
        *,
        retraction: Retraction = "cayley",
        layout: Layout | None = None,
    ) -> None:
        if retraction not in get_args(Retraction):
            raise ValueError(f"retraction must be in {get_args(Retraction)}, not {retraction!r}")
        super().__init__(layout)
        self.overlap = as_overlap(S)
        self.retraction = retraction

    @property
    def S(self) -> Any:
        """A copy of a fixed S, in the form that it was given in, and with no gradient.

        Assign any fixed S to replace it: the next step moves the points to it. So a running
        average is `manifold.S = 0.9 * manifold.S + 0.1 * new`.
        """
        self.overlap.catch_up()
        return self.overlap.as_given()

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "S":
            replacement = self._replacement(value)
            if self._owes_gradient:
                warnings.warn(_UNUSED_GRADIENT, RuntimeWarning, stacklevel=2)
            self._owes_gradient, self.was_given_new_s = replacement.requires_grad, True
            name, value = "overlap", replacement
        super().__setattr__(name, value)

    def _replacement(self, S: Any) -> Overlap:
        if isinstance(self.overlap, LearnedOverlap):
            raise TypeError(f"the {self.overlap.kind} overlap is learned, and cannot be replaced")
        overlap, n = as_overlap(S), self.layout.n if self.layout else self.overlap.n
        if None not in (n, overlap.n) and overlap.n != n:
            raise ValueError(f"S is the wrong size: it is {overlap.n}×{overlap.n}, and n = {n}")
        return overlap.to(next((tensor.device for tensor in self.overlap.tensors), None))

    def to_points(self, x: Tensor) -> Tensor:
        """Return (..., n, p)."""
        return self.layout.to_matrix(x) if self.layout else x

    def from_points(self, points: Tensor) -> Tensor:
        return self.layout.from_matrix(points) if self.layout else points

    def free_order(self, x: Tensor) -> Order:
        order = super().free_order(x)
        return order if order and self.overlap.kind == "identity" else None

    def inner(
        self, x: Tensor, u: Tensor, v: Tensor | None = None, *, keepdim: bool = False
    ) -> Tensor:
        if v is None:
            products = self._entries(lambda _, u, metric: metric.inner(u, u), x, u).sum(-1)
        else:
            products = self._entries(lambda _, u, v, metric: metric.inner(u, v), x, u, v).sum(-1)
        return products.reshape(products.shape + (1,) * self.ndim) if keepdim else products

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
        wide = x if self.overlap.kind == "operator" else widen(x)
        return self._entries(feasibility.error, wide).amax(-1)

    def gram(self, x: Tensor) -> Tensor:
        return self._measure(lambda x, metric: metric.gram(x, precise=True), x)

    def times(self, points: Tensor, factor: Tensor, adjoint: bool = False) -> Tensor:
        return matmul(points, factor.mH if adjoint else factor)

    def _root(self, gram: Tensor) -> Tensor:
        values, vectors = torch.linalg.eigh(widen(gram))
        return convert_like((vectors * values.clamp_min(0).sqrt().unsqueeze(-2)) @ vectors.mH, gram)

    def _polar(self, x: Tensor) -> tuple[Tensor, Tensor]:
        def polar(x: Tensor, metric: Metric) -> tuple[Tensor, Tensor]:
            q = feasibility.nearest(x, metric)
            return q, adjoint_product(q, metric.apply(x), precise=True).contiguous()

        parts: tuple[Tensor, Tensor] = self._evaluate(polar, self.to_points(x))
        return parts

    def extra_repr(self) -> str:
        retraction = "" if self.retraction == "cayley" else f", retraction={self.retraction}"
        return f"S={self.overlap.extra_repr()}{retraction}"

    def _gradient(self, x: Tensor, g: Tensor, metric: Metric) -> Tensor:
        return cayley.project(x, metric.solve(g), metric, subspace=self.subspace)

    def _retract(self, x: Tensor, u: Tensor, metric: Metric) -> Tensor:
        if self.retraction == "cayley":
            return cayley.retract(x, u, metric, subspace=self.subspace)
        factor = feasibility.nearest if self.retraction == "polar" else feasibility.q_factor
        return factor(x + cayley.project(x, u, metric, subspace=self.subspace), metric)

    def _evaluate(self, formula: Callable[..., Any], *points: Tensor) -> Any:
        with full_precision(points[0].device):
            metric = self.overlap.differentiable_metric(points[0])
            if isinstance(metric, Live):
                self._owes_gradient = False
                # The formulas look at their points to see whether derivatives are wanted.
                points = tuple(x if needs_grad(x) else x.detach().requires_grad_() for x in points)
            return formula(*points, metric)

    def _entries(self, formula: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        """Gather a formula's (..., i, j) values on a last axis, over all of a weight's blocks."""
        values = self._measure(formula, *tensors)
        return values.flatten(-3 if self.layout and self.layout.blocks > 1 else -2)

    def _normal_part(self, x: Tensor, u: Tensor) -> Tensor:
        def normal(x: Tensor, u: Tensor, metric: Metric) -> Tensor:
            along = metric.cross(x, u)
            return along if self.subspace else along + along.mH

        return self._entries(normal, x, u).abs().amax(-1)

    def _shape_fault(self, shape: Sequence[int]) -> str | None:
        n, p = (self.layout.n, self.layout.p) if self.layout else shape[-2:]
        if not n >= p >= 1:
            return f"{self.name} needs n >= p >= 1, and here n = {n} and p = {p}"
        if self.overlap.n not in (None, n):
            return f"S is the wrong size: it is {self.overlap.n}×{self.overlap.n}, and n = {n}"
        return None

    def _sample(self, noise: Tensor) -> Tensor:
        return self._map(lambda z, s: feasibility.nearest(s.isotropic(z), s), noise)

    def _first_axes(self, zeros: Tensor) -> Tensor:
        axes = self.to_points(zeros)
        axes.diagonal(0, -2, -1).fill_(1)
        return self.projx(self.from_points(axes))


class GeneralizedStiefel(FrameManifold):
    """The matrices X of shape (..., n, p), real or complex, with XᴴSX = I.

    The metric is ⟨U, V⟩ = Re tr(UᴴSV), vectors are transported by projection, and `expmap` is
    the geodesic of Edelman, Arias and Smith (1998).

    Args:
        S: None (the identity), a 1-D diagonal, a dense or sparse matrix (torch, NumPy or SciPy),
            `Kronecker(A, B)` or `Operator(n, apply, solve)`. It is copied. If it requires a
            gradient, every method gives it one, and the copy follows any write to it.
        retraction: "cayley", "polar" or "qr" (Cholesky QR).
        layout: set by `constrain`, to take points shaped as a layer's weight.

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
        def move(x: Tensor, u: Tensor, v: Tensor, metric: Metric) -> tuple[Tensor, Tensor]:
            y = self._retract(x, u, metric)
            return y, cayley.project(y, v, metric)

        y, v = self._map_to_many(move, x, u, v)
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
