"""The overlaps that have a factor: S = RᴴR with R diagonal, dense or a Kronecker product."""

import math
from abc import abstractmethod
from functools import cached_property

import torch
from torch import Tensor

from gen_stiefel.geometry.overlap import IDENTITY, Factored
from gen_stiefel.geometry.precision import widen
from gen_stiefel.geometry.products import identity_like, matmul, minus_identity, trace_inner

_CHUNK_ENTRIES = 2**19


class Learnable(Factored):
    """A form whose R is made of free tensors."""

    def __init__(self, *factors: Tensor) -> None:
        self.factors = factors

    def while_learning(self) -> "Learnable":
        """The same R, arranged for a few solves before it changes again."""
        return self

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
    """R = R_channels ⊗ R_space, which acts on each column as on a (channels, space) image."""

    def __init__(self, channels: Tensor, space: Tensor) -> None:
        super().__init__(channels, space)
        self.channels = Dense(channels)
        self.space = Dense(space)

    def _images(self, x: Tensor) -> Tensor:
        return x.mT.reshape(-1, len(self.factors[0]), len(self.factors[1]))

    def _map(self, channels: Tensor, space: Tensor, x: Tensor, adjoint: bool) -> Tensor:
        if adjoint:
            channels, space = channels.mH, space.mH
        images = self._images(x)
        result = images.new_empty(images.shape)
        for part in _chunks(images):
            # The small product also puts channels last, which makes the large one one matmul.
            mixed = space.expand(len(images[part]), -1, -1) @ images[part].mT
            result[part] = matmul(mixed.flatten(0, 1), channels.mT).reshape(mixed.shape).mT
        return result.view(x.mT.shape).mT

    def whiten(self, x: Tensor, adjoint: bool = False) -> Tensor:
        return self._map(self.factors[0], self.factors[1], x, adjoint)

    def unwhiten(self, q: Tensor, adjoint: bool = False) -> Tensor:
        return self._map(self.channels._inverse, self.space._inverse, q, adjoint)

    def factor_gradients(self, x: Tensor, g: Tensor) -> list[Tensor]:
        # Each factor sees the partial trace of GXᴴ over the other's index.
        x, g = self._images(x), self._images(g)
        over_space, over_channels = map(torch.zeros_like, self.factors)
        for part in _chunks(x):
            x_rows, g_rows = (t[part].transpose(0, 1).flatten(1) for t in (x, g))
            over_space += matmul(g_rows, x_rows.mH)
            over_channels += (g[part].mT @ x[part].conj()).sum(0)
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


def _chunks(images: Tensor) -> list[slice]:
    """Cut the first dimension so that, on the CPU, each part's temporaries stay in cache."""
    size = _CHUNK_ENTRIES // math.prod(images.shape[1:]) if images.is_cpu else len(images)
    return [slice(start, start + max(1, size)) for start in range(0, len(images), max(1, size))]


def _side_by_side(x: Tensor) -> Tensor:
    """Lay a batch of (n, p) matrices out as one (n, batch·p) matrix."""
    return x.mT.flatten(0, -2).mT
