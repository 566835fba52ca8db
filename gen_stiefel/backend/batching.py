"""How much is done in one call. Small tensors are stacked, and a CPU cuts large ones into bands.

A stack spreads the cost of each torch call. A band stays in cache from one pass to the next, and
spares the page faults of a large temporary.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from gen_stiefel.backend.device import may_ask
from gen_stiefel.backend.precision import needs_grad

_CACHED_ENTRIES = 2**19
_ACCELERATOR_ENTRIES = 2**25  # of a stack, only to bound memory
_ALONE_FROM = 40_000  # entries at which a CPU's copy into a stack costs more than it saves
_BAND_ROWS = 384  # fewer would slow a product down


def stacks[Key: Hashable](
    tensors: Iterable[Tensor], keys: Iterable[Key]
) -> Iterator[tuple[Key, list[Tensor]]]:
    """Gather the tensors of one shape that share a key into stacks of bounded size."""
    alike: dict[tuple[Key, Any, Any, Any], list[Tensor]] = {}
    for tensor, key in zip(tensors, keys, strict=True):
        alike.setdefault((key, tensor.shape, tensor.dtype, tensor.device), []).append(tensor)
    for (key, *_), members in alike.items():
        entries = members[0].numel()
        if may_ask(members[0]):
            size = max(1, _CACHED_ENTRIES // entries) if entries < _ALONE_FROM else 1
        else:
            size = max(1, _ACCELERATOR_ENTRIES // entries)
        for start in range(0, len(members), size):
            yield key, members[start : start + size]


def stacked(tensors: Sequence[Tensor]) -> Tensor:
    """Stack on a new first dimension. A single tensor is returned as it is, with no copy."""
    return tensors[0] if len(tensors) == 1 else torch.stack(list(tensors))


def unstack_into(targets: Sequence[Tensor], values: Tensor) -> None:
    """Undo `stacked`. Values that were updated in place, through a view, are there already."""
    first = targets[0]
    if len(targets) > 1:
        torch._foreach_copy_(list(targets), values.reshape(len(targets), *first.shape).unbind())
    elif not is_view_of(values, first):
        first.copy_(values.reshape(first.shape))


def is_view_of(view: Tensor, tensor: Tensor) -> bool:
    return view.untyped_storage() is tensor.untyped_storage()


def bands(*matrices: Tensor, for_products: bool = True) -> Iterable[Sequence[Tensor]]:
    """Cut (..., n, p) tensors alike into views of whole rows."""
    first = matrices[0]
    is_small = first.numel() <= 2 * _CACHED_ENTRIES or first.dim() < 2
    if is_small or not may_ask(first) or needs_grad(*matrices):
        return [matrices]
    # Products hold more temporaries at once.
    rows, entries = (_BAND_ROWS, _CACHED_ENTRIES // 2) if for_products else (1, _CACHED_ENTRIES)
    rows *= max(1, entries * first.shape[-2] // (rows * first.numel()))
    return zip(*(matrix.split(rows, -2) for matrix in matrices), strict=True)


def map_bands(
    formula: Callable[..., Sequence[Tensor]], *matrices: Tensor, for_products: bool = True
) -> Sequence[Tensor]:
    """Apply a formula whose results are shaped like its arguments, and depend on one row each."""
    first, *rest = bands(*matrices, for_products=for_products)
    results = formula(*first)
    if not rest:
        return results
    wholes = [torch.empty_like(matrices[0]) for _ in results]
    for band, targets in zip(
        [first, *rest], bands(*wholes, for_products=for_products), strict=True
    ):
        torch._foreach_copy_(list(targets), list(results if band is first else formula(*band)))
    return wholes


def memory_order(tensor: Tensor) -> tuple[int, ...] | None:
    """Return the permutation of all but the first dimension that flattens a tensor for free."""
    if tensor.is_contiguous():
        return None
    return (0, *sorted(range(1, tensor.dim()), key=tensor.stride().__getitem__, reverse=True))
