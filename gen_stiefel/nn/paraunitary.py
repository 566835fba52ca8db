"""Orthogonal kernels as products of short ones (Li et al., 2019).

For a projector P, the two taps [I − P, P] shift P's subspace by a pixel and leave the rest where it
is. That is orthogonal, and so is any composition of such convolutions. Its taps sum to I, so the
first follows from the others, and costs no product.

Kernels here are shaped (groups, outputs, height, width, inputs).
"""

from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor
from torch.nn import functional as F

_HEIGHT, _WIDTH = -3, -2


def grow(kernel: Tensor, bases: Tensor, rows: int) -> Tensor:
    """Give a kernel a row of taps for each of the first `rows` bases, and a column for the others.

    `bases` is (count, groups, inputs, rank), with orthonormal columns.
    """
    projectors = (bases @ bases.mT).unbind()
    for own, axis in (projectors[:rows], _HEIGHT), (projectors[rows:], _WIDTH):
        if own:
            later = [times(kernel, tap) for tap in _later_taps(own)]
            kernel = _overlap_add([kernel - reduce(torch.add, later), *later], axis)
    return kernel


def times(kernel: Tensor, matrices: Tensor) -> Tensor:
    """Multiply each tap on the right by its group's matrix."""
    return torch.unflatten(kernel.flatten(1, -2) @ matrices, 1, kernel.shape[1:-1])


def _later_taps(projectors: Sequence[Tensor]) -> list[Tensor]:
    """Compose the shifts along one axis, and return all taps but the first."""
    taps = [projectors[0]]
    for projector in projectors[1:]:
        moved = [tap @ projector for tap in taps]
        *arriving, last = projector - reduce(torch.add, moved), *moved
        taps = [*(t - m + a for t, m, a in zip(taps, moved, arriving, strict=True)), last]
    return taps


def _overlap_add(kernels: Sequence[Tensor], axis: int) -> Tensor:
    """Sum kernels, each shifted by one tap more than the last."""
    if kernels[0].shape[axis] == 1:
        return torch.cat(list(kernels), axis)
    inner, last = (0, 0) * (-1 - axis), len(kernels) - 1
    return reduce(torch.add, (F.pad(k, (*inner, i, last - i)) for i, k in enumerate(kernels)))
