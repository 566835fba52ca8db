"""Cutting work on the CPU into parts that stay in cache from one pass to the next."""

from collections.abc import Iterable, Sequence

from torch import Tensor

from gen_stiefel.geometry.precision import needs_grad

_CHUNK_ENTRIES = 2**19
_PART_ENTRIES = 2**18  # of a Cayley step, which holds several temporaries at once
_WHOLE_UP_TO = 2**20  # entries; a smaller matrix gains nothing from being cut
_PANEL_ROWS = 384  # fewer would slow a product down


def row_chunks(*tensors: Tensor) -> Iterable[Sequence[Tensor]]:
    """Cut tensors alike along their first dimension. A GPU takes them whole."""
    first = tensors[0]
    count = -(-first.numel() // _CHUNK_ENTRIES) if first.is_cpu else 1
    return zip(*(t.chunk(count) for t in tensors), strict=True) if count > 1 else [tensors]


def batch_slices(points: Tensor) -> list[slice]:
    """Cut a batch of matrices along its first dimension."""
    count = -(-points.numel() // _PART_ENTRIES) if points.is_cpu else 1
    size = -(-len(points) // count)
    return [slice(start, start + size) for start in range(0, len(points), size)]


def row_panels(*matrices: Tensor) -> Iterable[Sequence[Tensor]]:
    """Cut large (..., n, p) tensors alike into bands of rows, as views that may be overwritten."""
    first = matrices[0]
    if first.numel() <= _WHOLE_UP_TO or not first.is_cpu or needs_grad(*matrices):
        return [matrices]
    rows = _PANEL_ROWS * max(1, _PART_ENTRIES // (_PANEL_ROWS * first[..., 0, :].numel()))
    return zip(*(matrix.split(rows, -2) for matrix in matrices), strict=True)
