"""Stacking tensors of one shape, which spreads the cost of each torch call."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gen_stiefel.backend.device import reads_freely

_CACHED_ENTRIES = 2**19
_ACCELERATOR_ENTRIES = 2**25  # of a stack, only to bound memory
_ALONE_FROM = 40_000  # entries at which a CPU's copy into a stack costs more than it saves


def stack_size(like: Tensor) -> int:
    """Return how many tensors like this one are worth stacking."""
    if not reads_freely(like):
        return max(1, _ACCELERATOR_ENTRIES // like.numel())
    return _CACHED_ENTRIES // like.numel() if like.numel() < _ALONE_FROM else 1


def stacked(tensors: Sequence[Tensor]) -> Tensor:
    """Stack on a new first dimension. A single tensor is returned as it is, with no copy."""
    return tensors[0] if len(tensors) == 1 else torch.stack(list(tensors))


def unstack_into(targets: Sequence[Tensor], values: Tensor) -> None:
    """Undo `stacked`."""
    first = targets[0]
    if len(targets) == 1:
        first.copy_(values.reshape(first.shape))
    else:
        torch.foreach.copy_(list(targets), values.reshape(len(targets), *first.shape).unbind())


def memory_order(tensor: Tensor) -> tuple[int, ...] | None:
    """Return the permutation of all but the first dimension that flattens a tensor for free."""
    if tensor.is_contiguous():
        return None
    return (0, *sorted(range(1, tensor.dim()), key=tensor.stride().__getitem__, reverse=True))
