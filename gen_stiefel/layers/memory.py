"""What an overlap costs, and whether that can fit."""

import math
import os
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor

from gen_stiefel.manifolds.overlap import factor_shapes

# R, its factorisation and two Adam moments; during a step, also the next R and its factorisation.
COPIES_WHILE_LEARNED = 4
_COPIES_AT_PEAK = 6
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def format_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"


def require_room(kind: str, weights: Iterable[Tensor]) -> None:
    """Refuse learnable overlaps for these weights if learning them would exhaust a device."""
    needs: dict[torch.device, int] = {}
    for weight in weights:
        entries = sum(map(math.prod, factor_shapes(kind, weight)))
        needs[weight.device] = needs.get(weight.device, 0) + entries * weight.element_size()
    for device, need in needs.items():
        if need * _COPIES_AT_PEAK > (capacity := _capacity(device)):
            cheaper = "kronecker" if kind == "dense" else "diagonal"
            raise MemoryError(
                f"overlap={kind!r} needs {format_bytes(need)}, and up to "
                f"{format_bytes(need * _COPIES_AT_PEAK)} while it is learned, but {device} has "
                f'{format_bytes(capacity)} of memory. Use overlap="{cheaper}", or take fewer '
                "layers with include."
            )


def _capacity(device: torch.device) -> float:
    if device.type == "cuda":
        return float(torch.cuda.get_device_properties(device).total_memory)
    if not hasattr(os, "sysconf"):  # Windows
        return math.inf
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.exists() else "max"
    return installed if limit == "max" else min(installed, int(limit))
