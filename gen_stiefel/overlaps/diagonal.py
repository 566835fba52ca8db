"""A diagonal S, which rescales each input."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from gen_stiefel.backend.precision import convert_like, widen
from gen_stiefel.backend.sharding import whole
from gen_stiefel.overlaps.learned import Learnable, LearnedOverlap
from gen_stiefel.overlaps.stored import Overlap
from gen_stiefel.overlaps.validation import checked_dense


class Scales(Learnable):
    """R = diag(scales)."""

    def __init__(self, scales: Tensor) -> None:
        self.scales, self.stack_shape = scales, scales.shape[:-1]

    def _against(self, x: Tensor, adjoint: bool) -> Tensor:
        scales = self.scales.conj() if adjoint else self.scales
        blocks = (1,) * (x.dim() - self.scales.dim() - 1)
        return scales.view(*self.stack_shape, *blocks, -1, 1)

    def whiten(self, x: Tensor, adjoint: bool = False) -> Tensor:
        return x * self._against(x, adjoint)

    def unwhiten(self, q: Tensor, adjoint: bool = False) -> Tensor:
        return q / self._against(q, adjoint)

    def factor_gradients(self, x: Tensor, g: Tensor) -> list[Tensor]:
        diagonal = torch.linalg.vecdot(self.columns(x), self.columns(g), dim=-2)
        return [-diagonal / self.scales.conj()]

    def distance_from_identity(self) -> tuple[Tensor, list[Tensor]]:
        excess = self.scales.abs().square() - 1
        return excess.square().sum(-1, keepdim=True), [self.scales * excess]


class FixedDiagonal(Overlap):
    kind, parts = "fixed_diagonal", ("entries",)

    def __init__(self, S: Any) -> None:
        entries = checked_dense(S)
        super().__init__(len(entries), entries)
        self.follow(S, S)

    @staticmethod
    def accepts(S: Any) -> bool:
        return bool(np.ndim(S) == 1)

    def build(self, tensors: list[Tensor], like: Tensor, is_learning: bool) -> Scales:
        return Scales(convert_like(widen(tensors[0]).sqrt(), like))

    def as_given(self) -> Tensor:
        return whole(self.tensors[0]).detach().clone()

    def multiply(self, S: Tensor, x: Tensor) -> Tensor:
        return convert_like(S.real, x).unsqueeze(-1) * x

    def condition(self, like: Tensor) -> float:
        return _spread(self.tensors[0])


class LearnedDiagonal(LearnedOverlap):
    kind, parts = "diagonal", ("factor",)

    @staticmethod
    def factor_shapes(n: int, channels: int) -> list[tuple[int, ...]]:
        return [(n,)]

    def build(self, tensors: list[Tensor], like: Tensor, is_learning: bool) -> Scales:
        return Scales(convert_like(tensors[0], like))

    def condition(self, like: Tensor) -> float:
        return _spread(self.tensors[0]) ** 2


def _spread(values: Tensor) -> float:
    return float(values.abs().max() / values.abs().min())
