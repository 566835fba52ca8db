"""Running a row-by-row update in place, fused by torch.compile where that is worth it."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from gen_stiefel.geometry.chunks import row_chunks

# Without dynamic threads, the first layer decides for all, and a small one gets a single thread.
_compile = partial(torch.compile, dynamic=True, options={"cpp.dynamic_threads": True})
_LONGEST_PLAIN_SUM = 4096  # the compiler takes a longer one in a cascade, at twice the cost
_MOST_PARTS = 16


class RowUpdate:
    """Calls `rule(*tensors, options)`, which updates tensors of shape (rows, ...) in place."""

    def __init__(self, rule: Callable[..., object]) -> None:
        self._rule = rule
        self._fused: Callable[..., object] | None = None
        self._can_fuse = True

    def __call__(self, tensors: Sequence[Tensor], options: Tensor, fuse: bool) -> None:
        for chunk in row_chunks(*tensors):
            self._run(chunk, options, fuse)

    def _run(self, tensors: Sequence[Tensor], options: Tensor, fuse: bool) -> None:
        # A size of 1 would cost one more compilation.
        if fuse and self._can_fuse and min(tensors[0].shape) > 1:
            try:
                self._fused = self._fused or _compile(self._rule)
                # Detached, so that one kernel serves parameters and views alike.
                self._fused(*_in_parts([tensor.detach() for tensor in tensors]), options)
                return
            except Exception as error:  # raised while compiling, before anything is written
                self._can_fuse = False
                message = f"torch.compile failed, so steps will be slower: {error!r:.200}"
                warnings.warn(message, RuntimeWarning, stacklevel=2)
        self._rule(*tensors, options)


def _in_parts(tensors: list[Tensor]) -> list[Tensor]:
    """Cut long rows into equal parts that are quick to sum, where their length allows it."""
    rows, n = tensors[0].shape
    counts = range(-(-n // _LONGEST_PLAIN_SUM), _MOST_PARTS + 1)
    parts = next((count for count in counts if n % count == 0), 1)
    if parts == 1:
        return tensors
    # Adam's second moment has one entry a row, and stays whole.
    return [tensor.view(rows, parts if tensor.shape[1] == n else 1, -1) for tensor in tensors]
