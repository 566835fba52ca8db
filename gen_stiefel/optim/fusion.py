"""Running a row-by-row update rule in place, fused by torch.compile when that is worth it."""

import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Rule = Callable[..., tuple[Tensor, ...]]

_CHUNK_ENTRIES = 2**18  # the temporaries of an unfused chunk stay in the CPU's cache


class RowUpdate:
    """Applies `rule(y, g, *moments, *options)` to (rows, n) tensors, over y and the moments."""

    def __init__(self, rule: Rule) -> None:
        def update(
            y: Tensor, g: Tensor, moments: Sequence[Tensor], options: Sequence[Tensor]
        ) -> None:
            for target, value in zip((y, *moments), rule(y, g, *moments, *options), strict=True):
                target.copy_(value)

        self._update = update
        self._fused: Callable[..., None] | None = None
        self._can_fuse = True

    def __call__(
        self, y: Tensor, g: Tensor, moments: list[Tensor], options: Sequence[Tensor], fuse: bool
    ) -> None:
        # torch.compile would build another kernel for a size of 1, and inside another compilation
        # there is nothing left to gain.
        if fuse and self._can_fuse and min(y.shape) > 1 and not torch.compiler.is_compiling():
            try:
                self._fused = self._fused or torch.compile(self._update, dynamic=True)
                return self._fused(y, g, moments, options)
            except Exception as error:  # raised while compiling, before anything is written
                self._can_fuse = False
                warnings.warn(
                    f"torch.compile is not available, so steps are slower: {error!r:.200}",
                    RuntimeWarning,
                    stacklevel=2,
                )
        rows = max(1, _CHUNK_ENTRIES // y.shape[1])
        if not y.is_cpu or len(y) <= rows:
            return self._update(y, g, moments, options)
        for y_part, g_part, *parts in zip(*(t.split(rows) for t in (y, g, *moments)), strict=True):
            self._update(y_part, g_part, parts, options)
        return None
