"""What an overlap costs, and whether that can fit."""

import math
from collections import Counter
from collections.abc import Iterable

import torch
from torch import Tensor

from gen_stiefel.backend.device import memory_of
from gen_stiefel.manifolds.layout import Layout
from gen_stiefel.overlaps import LEARNABLE
from gen_stiefel.overlaps.stored import Overlap

# R, two Adam moments, and a factorisation with the copy of R that vouches for it. During a step,
# also the gradient, the next R and its factorisation.
COPIES_WHILE_LEARNED = 5
_COPIES_AT_PEAK = 8


def format_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"


def require_room(overlap: str | Overlap, parts: Iterable[tuple[Tensor, Layout]]) -> None:
    """Refuse a learnable or a fixed overlap for each of these, if that would exhaust a device."""
    needs: Counter[torch.device] = Counter()
    for weight, layout in parts:
        if isinstance(overlap, str):
            shapes = LEARNABLE[overlap].factor_shapes(layout.n, layout.channels)
            needs[weight.device] += sum(map(math.prod, shapes)) * max(4, weight.element_size())
        else:
            needs[weight.device] += sum(tensor.nbytes for tensor in overlap.tensors)
    for device, need in needs.items():
        peak = need * (_COPIES_AT_PEAK if isinstance(overlap, str) else COPIES_WHILE_LEARNED)
        if need and device.type != "meta" and peak > (capacity := memory_of(device)):
            cheaper = "diagonal" if overlap in ("kronecker", "diagonal") else "kronecker"
            raise MemoryError(
                f"overlap={overlap!r} needs {format_bytes(need)}, and up to {format_bytes(peak)} "
                f"in training, but {device} has {format_bytes(capacity)} of memory. Use "
                f'overlap="{cheaper}", or take fewer weights.'
            )
