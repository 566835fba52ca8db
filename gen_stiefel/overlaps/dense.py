"""An unstructured S: a given matrix by its Cholesky factor, or a learned one by any R."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from gen_stiefel.backend.precision import convert_like, for_caching, widen
from gen_stiefel.backend.products import matmul, minus_identity, trace_inner
from gen_stiefel.backend.sharding import whole
from gen_stiefel.geometry.metric import EUCLIDEAN
from gen_stiefel.overlaps.learned import Learnable, LearnedOverlap
from gen_stiefel.overlaps.stored import EXACT_CONDITION_UP_TO, Overlap, condition_of
from gen_stiefel.overlaps.validation import checked_dense


class Inverted(Learnable):
    """Any invertible R that serves many columns: inverted once, so that a solve is a product."""

    def __init__(self, factor: Tensor) -> None:
        self.factor, self.stack_shape = factor, factor.shape[:-2]

    @cached_property
    def inverse(self) -> Tensor:
        with for_caching():
            inverse: Tensor = torch.linalg.inv_ex(self.factor).inverse
        return inverse

    def whiten(self, x: Tensor, adjoint: bool = False) -> Tensor:
        return self._multiply(self.factor, x, adjoint)

    def unwhiten(self, q: Tensor, adjoint: bool = False) -> Tensor:
        return self._multiply(self.inverse, q, adjoint)

    def factor_gradients(self, x: Tensor, g: Tensor) -> list[Tensor]:
        pulled = self.whiten_gradient(self.columns(g).mT)
        return [matmul(-pulled.contiguous(), self.columns(x).conj())]

    def distance_from_identity(self) -> tuple[Tensor, list[Tensor]]:
        excess = minus_identity(EUCLIDEAN.gram(self.factor))
        return trace_inner(excess, excess), [matmul(self.factor, excess)]

    def condition(self) -> float:
        if len(self.factor) <= EXACT_CONDITION_UP_TO:
            return float(torch.linalg.cond(widen(self.factor))) ** 2
        return condition_of(self, len(self.factor), self.factor)

    def _multiply(self, matrix: Tensor, x: Tensor, adjoint: bool) -> Tensor:
        rows = matmul(self.columns(x).contiguous(), matrix.conj() if adjoint else matrix.mT)
        return rows.reshape(x.mT.shape).mT


class Pivoted(Inverted):
    """An R that changes at every step: its LU factors cost a quarter of its inverse."""

    @cached_property
    def _lu(self) -> tuple[Tensor, Tensor]:
        # LAPACK wants columns contiguous, which Rᵀ has for free.
        lu, pivots, _ = torch.linalg.lu_factor_ex(self.factor.mH)
        return lu, pivots

    def unwhiten(self, q: Tensor, adjoint: bool = False) -> Tensor:
        solution: Tensor = torch.linalg.lu_solve(*self._lu, self.columns(q).mT, adjoint=not adjoint)
        return solution.mT.reshape(q.mT.shape).mT


class Triangular(Inverted):
    """An upper triangular R."""

    def unwhiten(self, q: Tensor, adjoint: bool = False) -> Tensor:
        factor = self.factor.mH if adjoint else self.factor
        solution: Tensor = torch.linalg.solve_triangular(
            factor, self.columns(q).mT, upper=not adjoint
        )
        return solution.mT.reshape(q.mT.shape).mT


class FixedDense(Overlap):
    kind, parts = "fixed_dense", ("matrix",)

    def __init__(self, S: Any) -> None:
        matrix = checked_dense(S)
        super().__init__(len(matrix), matrix)
        self.follow(S, S)

    @staticmethod
    def accepts(S: Any) -> bool:
        return True

    def build(self, tensors: list[Tensor], like: Tensor, is_learning: bool) -> Triangular:
        return Triangular(cholesky_factor(tensors[0], like))

    def as_given(self) -> Tensor:
        return whole(self.tensors[0]).detach().clone()

    def multiply(self, S: Tensor, x: Tensor) -> Tensor:
        return hermitian_part(S, x) @ x


class LearnedDense(LearnedOverlap):
    kind, parts = "dense", ("factor",)

    @staticmethod
    def factor_shapes(n: int, channels: int) -> list[tuple[int, ...]]:
        return [(n, n)]

    def build(self, tensors: list[Tensor], like: Tensor, is_learning: bool) -> Inverted:
        return (Pivoted if is_learning else Inverted)(convert_like(tensors[0], like))

    def condition(self, like: Tensor) -> float:
        return self.build(self.tensors, like, is_learning=False).condition()


def hermitian_part(matrix: Tensor, like: Tensor) -> Tensor:
    return convert_like(matrix + matrix.mH, like) / 2


def cholesky_factor(matrix: Tensor, like: Tensor) -> Tensor:
    """Return the upper R with RᴴR = matrix. Rounding R, not S, costs only √cond(S) in accuracy."""
    return convert_like(torch.linalg.cholesky(widen(matrix), upper=True), like)
