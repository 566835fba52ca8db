"""Fusing an update of many small operations into one kernel, where torch.compile can."""

import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

FUSE_FROM_ENTRIES = 2**21  # compiling takes seconds, which only this many weights earn back
# Without dynamic threads, the first layer decides for all, and a small one gets a single thread.
_OPTIONS: dict[str, Any] = {"cpp.dynamic_threads": True}
_can_fuse = True


def run_fused(update_: Callable[..., object], *arguments: Any) -> None:
    global _can_fuse
    if _can_fuse:
        try:
            _compiled(update_)(*arguments)
            return
        except Exception as error:  # raised while compiling, before anything is written
            _can_fuse = False
            message = f"torch.compile failed, so steps will be slower: {error!r:.200}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
    update_(*arguments)


@cache
def _compiled(update_: Callable[..., object]) -> Callable[..., object]:
    compiled: Callable[..., object] = torch.compile(update_, dynamic=True, options=_OPTIONS)
    return compiled
