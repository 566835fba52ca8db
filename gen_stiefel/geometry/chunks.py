"""Cutting work on the CPU into parts that stay in cache from one pass to the next."""

from collections.abc import Iterable, Sequence

from torch import Tensor

_CHUNK_ENTRIES = 2**19


def row_chunks(*tensors: Tensor) -> Iterable[Sequence[Tensor]]:
    """Cut tensors alike along their first dimension. A GPU takes them whole."""
    first = tensors[0]
    count = -(-first.numel() // _CHUNK_ENTRIES) if first.is_cpu else 1
    return zip(*(t.chunk(count) for t in tensors), strict=True) if count > 1 else [tensors]
