"""Running a row-by-row update in place, fused by torch.compile where that is worth it."""

import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from gen_stiefel.geometry.chunks import row_chunks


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
                self._fused = self._fused or torch.compile(self._rule, dynamic=True)
                # Detached, so that one kernel serves parameters and views alike.
                self._fused(*(tensor.detach() for tensor in tensors), options)
                return
            except Exception as error:  # raised while compiling, before anything is written
                self._can_fuse = False
                message = f"torch.compile failed, so steps will be slower: {error!r:.200}"
                warnings.warn(message, RuntimeWarning, stacklevel=2)
        self._rule(*tensors, options)
