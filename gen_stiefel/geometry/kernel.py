"""Kernels as points: a kernel (c_out, c_in, h, w) is the n×p matrix weight.reshape(p, n).T."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

Order = tuple[int, ...] | None  # of a kernel's dimensions, as `memory_order` gives it


@dataclass(frozen=True)
class KernelLayout:
    """The shape of a layer's weight. A grouped convolution is one point for each group."""

    shape: tuple[int, ...]
    groups: int = 1

    @property
    def n(self) -> int:
        return math.prod(self.shape[1:])

    @property
    def p(self) -> int:
        return self.shape[0] // self.groups

    def to_filters(self, kernel: Tensor, order: Order = None) -> Tensor:
        """Return (..., c_out, n)."""
        return (kernel.permute(order) if order else kernel).flatten(1 - len(self.shape))

    def from_filters(self, filters: Tensor, order: Order = None) -> Tensor:
        if not order:
            return torch.unflatten(filters, -1, self.shape[1:])
        reordered = filters.reshape([self.shape[dim] for dim in order])
        return reordered.movedim(tuple(range(len(order))), order)

    def to_matrix(self, kernel: Tensor, order: Order = None) -> Tensor:
        """Return (..., n, p), or (..., groups, n, p)."""
        filters = self.to_filters(kernel, order)
        return (filters if self.groups == 1 else filters.unflatten(-2, (self.groups, -1))).mT

    def from_matrix(self, matrix: Tensor, order: Order = None) -> Tensor:
        filters = matrix.mT if self.groups == 1 else matrix.mT.flatten(-3, -2)
        return self.from_filters(filters.contiguous(), order)


def memory_order(kernel: Tensor) -> Order:
    """Return the permutation of its inputs that flattens a kernel for free, if it needs one."""
    if kernel.is_contiguous():
        return None
    return (0, *sorted(range(1, kernel.dim()), key=kernel.stride().__getitem__, reverse=True))
