"""S = A ⊗ B, which mixes a filter's channels and its positions separately."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gen_stiefel.backend.precision import convert_like
from gen_stiefel.backend.products import matmul, minus_identity, trace_inner
from gen_stiefel.backend.sharding import whole
from gen_stiefel.geometry.metric import EUCLIDEAN
from gen_stiefel.overlaps.dense import Inverted, Pivoted, cholesky_factor, hermitian_part
from gen_stiefel.overlaps.learned import Learnable, LearnedOverlap
from gen_stiefel.overlaps.stored import Overlap
from gen_stiefel.overlaps.validation import checked_dense


@dataclass(frozen=True, eq=False)
class Kronecker:
    """S = A ⊗ B, as `torch.kron` would form it. For a kernel, A is c_in×c_in and B is hw×hw."""

    A: Any
    B: Any


class Product(Learnable):
    """R = R_channels ⊗ R_space, which acts on each column as on a (channels, space) image.

    Whitened columns are (space, channels) images. Reordering the rows of R leaves S as it is, and
    in this order the large product is one matmul whose result needs no transposing.
    """

    def __init__(self, channels: Inverted, space: Inverted) -> None:
        self.channels, self.space, self.stack_shape = channels, space, channels.stack_shape
        self._image = channels.factor.shape[-1], space.factor.shape[-1]

    def whiten(self, x: Tensor, adjoint: bool = False) -> Tensor:
        channels, space = partial(self.channels.whiten, adjoint=adjoint), self.space.factor
        if adjoint:
            return self._out_of_whitened(channels, space.mH, x)
        return self._into_whitened(channels, space, x)

    def unwhiten(self, q: Tensor, adjoint: bool = False) -> Tensor:
        channels, space = partial(self.channels.unwhiten, adjoint=adjoint), self.space.inverse
        if adjoint:
            return self._into_whitened(channels, space.mH, q)
        return self._out_of_whitened(channels, space, q)

    def factor_gradients(self, x: Tensor, g: Tensor) -> list[Tensor]:
        # Each factor sees the partial trace of GXᴴ over the other's index.
        over_space, over_channels = self._partial_traces(self.columns(x), self.columns(g))
        return [
            -self.channels.whiten_gradient(over_space),
            -self.space.whiten_gradient(over_channels),
        ]

    def distance_from_identity(self) -> tuple[Tensor, list[Tensor]]:
        # A ⊗ B − I = (A − I) ⊗ B + I ⊗ (B − I), a sum that does not cancel near the identity.
        factors = self.channels.factor, self.space.factor
        grams = [EUCLIDEAN.gram(factor) for factor in factors]
        excesses = a_excess, b_excess = [minus_identity(gram) for gram in grams]
        sizes = [trace_inner(gram, gram) for gram in grams]
        shifts = [trace_inner(*pair) for pair in zip(grams, excesses, strict=True)]
        a_distance = trace_inner(a_excess, a_excess)
        distance = torch.addcmul(a_distance * sizes[1], shifts[0] - a_distance, shifts[1], value=2)
        slopes = [
            torch.addcmul(factor * shift, matmul(factor, excess), size)
            for factor, excess, size, shift in zip(
                factors, excesses, sizes[::-1], shifts[::-1], strict=True
            )
        ]
        return distance.add(trace_inner(b_excess, b_excess), alpha=self._image[0]), slopes

    def condition(self) -> float:
        return self.channels.condition() * self.space.condition()

    def _partial_traces(self, x_rows: Tensor, g_rows: Tensor) -> tuple[Tensor, Tensor]:
        x_adjoint = torch.unflatten(x_rows, -1, self._image).mH.contiguous()
        g = torch.unflatten(g_rows, -1, self._image)
        over_space = matmul(g.transpose(-3, -2).flatten(-2), x_adjoint.flatten(-3, -2))
        return over_space, (x_adjoint @ g).sum(-3).mT

    def _into_whitened(
        self, channels: Callable[[Tensor], Tensor], space: Tensor, x: Tensor
    ) -> Tensor:
        images = torch.unflatten(self.columns(x), -1, self._image)
        mixed = _mix(space.unsqueeze(-3).expand(*images.shape[:-2], -1, -1), images.mT)
        return channels(mixed.mT).mT.reshape(x.mT.shape).mT

    def _out_of_whitened(
        self, channels: Callable[[Tensor], Tensor], space: Tensor, q: Tensor
    ) -> Tensor:
        images = channels(torch.unflatten(self.columns(q), -1, self._image[::-1]).mT)
        mixed = _mix(images, space.mT.unsqueeze(-3).expand(*images.shape[:-2], -1, -1))
        return mixed.reshape(q.mT.shape).mT


class FixedKronecker(Overlap):
    kind, parts = "fixed_kronecker", ("left", "right")

    def __init__(self, S: Kronecker) -> None:
        parts = checked_dense(S.A, "Kronecker's A"), checked_dense(S.B, "Kronecker's B")
        a, b = (part.diag() if part.dim() == 1 else part for part in parts)
        super().__init__(len(a) * len(b), a, b)
        self.follow(S, S.A, S.B)

    @staticmethod
    def accepts(S: Any) -> bool:
        return isinstance(S, Kronecker)

    def build(self, tensors: list[Tensor], like: Tensor, is_learning: bool) -> Product:
        return Product(*(Inverted(cholesky_factor(tensor, like)) for tensor in tensors))

    def as_given(self) -> Kronecker:
        return Kronecker(*(whole(tensor).detach().clone() for tensor in self.tensors))

    def multiply(self, S: Kronecker, x: Tensor) -> Tensor:
        parts = torch.as_tensor(S.A), torch.as_tensor(S.B)
        a, b = (hermitian_part(part.diag() if part.dim() == 1 else part, x) for part in parts)
        images = torch.unflatten(x.mT, -1, (len(a), len(b)))
        return (a @ images @ b.mT).flatten(-2).mT

    def condition(self, like: Tensor) -> float:
        return self.build(self.tensors, like, is_learning=False).condition()


class LearnedKronecker(LearnedOverlap):
    kind, parts = "kronecker", ("channels", "space")

    @staticmethod
    def factor_shapes(n: int, channels: int) -> list[tuple[int, ...]]:
        return [(channels, channels), (n // channels, n // channels)]

    def build(self, tensors: list[Tensor], like: Tensor, is_learning: bool) -> Product:
        channels, space = (convert_like(tensor, like) for tensor in tensors)
        # With one position, as in a 1×1 convolution, R is dense and serves few columns.
        form = Pivoted if is_learning and space.shape[-1] == 1 else Inverted
        return Product(form(channels), Inverted(space))

    def condition(self, like: Tensor) -> float:
        return self.build(self.tensors, like, is_learning=False).condition()


def _mix(a: Tensor, b: Tensor) -> Tensor:
    return a * b if a.shape[-1] == 1 else a @ b
