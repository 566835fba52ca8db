"""The overlaps that have a factor: S = RᴴR with R diagonal, dense or a Kronecker product."""

from abc import abstractmethod
from functools import cached_property, partial

import torch
from torch import Tensor

from gen_stiefel.geometry.chunks import row_chunks
from gen_stiefel.geometry.overlap import IDENTITY, Factored, LinearMap
from gen_stiefel.geometry.precision import widen
from gen_stiefel.geometry.products import identity_like, matmul, minus_identity, trace_inner


class Learnable(Factored):
    """A form whose R is made of free tensors."""

    def __init__(self, *factors: Tensor) -> None:
        self.factors = factors

    def while_learning(self) -> "Learnable":
        """The same R, arranged for a few solves before it changes again."""
        return self

    def hold(self, *factors: Tensor) -> None:
        """Use these copies of the factors from now on, and keep any factorisation."""
        self.factors = factors

    @abstractmethod
    def factor_gradients(self, x: Tensor, g: Tensor) -> list[Tensor]:
        """Return ∂L/∂R = −R⁻ᴴGXᴴ, pulled back to each factor and summed over any batch."""

    @abstractmethod
    def squared_distance_from_identity(self) -> Tensor:
        """Return ‖S − I‖²_F, differentiable in the factors."""


class Diagonal(Learnable):
    def _scales(self, adjoint: bool) -> Tensor:
        scales = self.factors[0].unsqueeze(-1)
        return scales.conj() if adjoint else scales

    def whiten(self, x: Tensor, adjoint: bool = False) -> Tensor:
        return x * self._scales(adjoint)

    def unwhiten(self, q: Tensor, adjoint: bool = False) -> Tensor:
        return q / self._scales(adjoint)

    def factor_gradients(self, x: Tensor, g: Tensor) -> list[Tensor]:
        diagonal = torch.linalg.vecdot(_side_by_side(x), _side_by_side(g))
        return [-self.whiten_gradient(diagonal.unsqueeze(-1)).squeeze(-1)]

    def squared_distance_from_identity(self) -> Tensor:
        return (self.factors[0].abs().square() - 1).square().sum()


class Dense(Learnable):
    """Any invertible R that serves many columns: inverted once, so that a solve is a product."""

    @cached_property
    def _inverse(self) -> Tensor:
        with torch.inference_mode(False):
            inverse: Tensor = torch.linalg.inv_ex(self.factors[0]).inverse
        return inverse

    def whiten(self, x: Tensor, adjoint: bool = False) -> Tensor:
        return _multiply(self.factors[0], x, adjoint)

    def unwhiten(self, q: Tensor, adjoint: bool = False) -> Tensor:
        return _multiply(self._inverse, q, adjoint)

    def while_learning(self) -> Learnable:
        return Pivoted(*self.factors)

    def factor_gradients(self, x: Tensor, g: Tensor) -> list[Tensor]:
        return [matmul(-self.whiten_gradient(_side_by_side(g)).contiguous(), _side_by_side(x).mH)]

    def squared_distance_from_identity(self) -> Tensor:
        excess = minus_identity(IDENTITY.gram(self.factors[0]))
        return trace_inner(excess, excess).squeeze()


class Pivoted(Dense):
    """A dense R that changes at every step: its LU factors cost a quarter of its inverse."""

    @cached_property
    def _lu(self) -> tuple[Tensor, Tensor]:
        # LAPACK wants columns contiguous, which Rᵀ has for free.
        with torch.inference_mode(False):
            lu, pivots, _ = torch.linalg.lu_factor_ex(self.factors[0].mH)
        return lu, pivots

    def unwhiten(self, q: Tensor, adjoint: bool = False) -> Tensor:
        solution: Tensor = torch.linalg.lu_solve(*self._lu, q, adjoint=not adjoint)
        return solution

    def while_learning(self) -> Learnable:
        return self


class Triangular(Factored):
    """A given dense S, by its Cholesky factor."""

    def __init__(self, upper: Tensor) -> None:
        self._upper = upper

    def whiten(self, x: Tensor, adjoint: bool = False) -> Tensor:
        return _multiply(self._upper, x, adjoint)

    def unwhiten(self, q: Tensor, adjoint: bool = False) -> Tensor:
        factor = self._upper.mH if adjoint else self._upper
        solution: Tensor = torch.linalg.solve_triangular(factor, q, upper=not adjoint)
        return solution


class KroneckerProduct(Learnable):
    """R = R_channels ⊗ R_space, which acts on each column as on a (channels, space) image.

    Whitened columns are (space, channels) images. Reordering the rows of R leaves S as it is, and
    in this order the large product is one matmul whose result needs no transposing.
    """

    def __init__(self, channels: Tensor, space: Tensor, *, form: type[Dense] = Dense) -> None:
        super().__init__(channels, space)
        self.channels = form(channels)
        self.space = Dense(space)
        self._is_pointwise = len(space) == 1  # as for a 1×1 convolution, where R is simply dense

    def while_learning(self) -> Learnable:
        channels, space = self.factors
        return KroneckerProduct(channels, space, form=Pivoted) if self._is_pointwise else self

    def hold(self, *factors: Tensor) -> None:
        super().hold(*factors)
        self.channels.hold(factors[0])
        self.space.hold(factors[1])

    def _images(self, x: Tensor) -> Tensor:
        return x.mT.reshape(-1, len(self.factors[0]), len(self.factors[1]))

    def _into_whitened(self, channels: LinearMap, space: Tensor, x: Tensor) -> Tensor:
        images = self._images(x)
        mixed = space.expand(len(images), -1, -1) @ images.mT
        return channels(mixed.flatten(0, 1).mT).mT.reshape(x.mT.shape).mT

    def _out_of_whitened(self, channels: LinearMap, space: Tensor, q: Tensor) -> Tensor:
        mixed = channels(q.mT.reshape(-1, len(self.factors[0])).mT).mT
        images = torch.unflatten(mixed, 0, (-1, len(space))).mT
        return (images @ space.mT.expand(len(images), -1, -1)).reshape(q.mT.shape).mT

    def whiten(self, x: Tensor, adjoint: bool = False) -> Tensor:
        channels, space = partial(self.channels.whiten, adjoint=adjoint), self.factors[1]
        if adjoint:
            return self._out_of_whitened(channels, space.mH, x)
        return self._into_whitened(channels, space, x)

    def unwhiten(self, q: Tensor, adjoint: bool = False) -> Tensor:
        channels, space = partial(self.channels.unwhiten, adjoint=adjoint), self.space._inverse
        if adjoint:
            return self._into_whitened(channels, space.mH, q)
        return self._out_of_whitened(channels, space, q)

    def factor_gradients(self, x: Tensor, g: Tensor) -> list[Tensor]:
        if self._is_pointwise:
            total = (g * x.conj()).sum().view(1, 1)
            return [*self.channels.factor_gradients(x, g), -self.space.whiten_gradient(total)]
        # Each factor sees the partial trace of GXᴴ over the other's index.
        over_space, over_channels = map(torch.zeros_like, self.factors)
        for x_part, g_part in row_chunks(self._images(x), self._images(g)):
            x_adjoint = x_part.mH.contiguous()
            over_space += matmul(g_part.transpose(0, 1).flatten(1), x_adjoint.flatten(0, 1))
            over_channels += (x_adjoint @ g_part).sum(0).mT
        return [
            -self.channels.whiten_gradient(over_space),
            -self.space.whiten_gradient(over_channels),
        ]

    def squared_distance_from_identity(self) -> Tensor:
        # A ⊗ B − I = (A − I) ⊗ B + I ⊗ (B − I), a sum that does not cancel near the identity.
        a, b = (IDENTITY.gram(factor) for factor in self.factors)
        a_excess, b_excess = minus_identity(a), minus_identity(b)
        return (
            trace_inner(a_excess, a_excess) * trace_inner(b, b)
            + 2 * trace_inner(a_excess, identity_like(a)) * trace_inner(b, b_excess)
            + len(a) * trace_inner(b_excess, b_excess)
        ).squeeze()


def cholesky_factor(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the upper R with RᴴR = matrix. Rounding R, not S, costs only √cond(S) in accuracy."""
    upper: Tensor = torch.linalg.cholesky(widen(matrix), upper=True)
    return upper.to(dtype)


def _multiply(matrix: Tensor, x: Tensor, adjoint: bool) -> Tensor:
    return matmul(x.mT.contiguous(), matrix.conj() if adjoint else matrix.mT).mT


def _side_by_side(x: Tensor) -> Tensor:
    """Lay a batch of (n, p) matrices out as one (n, batch·p) matrix."""
    return x.mT.flatten(0, -2).mT
