"""Numbers of which each point of a batch has its own, such as the length of its step.

They are tensors shaped (..., 1, 1). For a single point on the CPU they are floats, because each
torch call on one number costs as much as one on a small matrix.
"""

import torch
from torch import Tensor

PerPoint = Tensor | float


def per_point(values: Tensor) -> PerPoint:
    """Take one value a point, shaped (...)."""
    return values.item() if values.is_cpu and values.numel() == 1 else values[..., None, None]


def clamped(value: PerPoint, limit: PerPoint) -> PerPoint:
    """Return `value`, brought within ±limit."""
    if isinstance(value, Tensor):
        return value.clamp_max(limit).clamp_min(-limit)
    if isinstance(limit, Tensor):
        return limit.clamp_max(value).clamp_min(-limit)
    return max(min(value, limit), -limit)


def add_scaled(base: Tensor, addend: Tensor, scale: PerPoint) -> Tensor:
    """Return base + scale·addend."""
    if isinstance(scale, Tensor):
        return torch.addcmul(base, addend, scale)
    return torch.add(base, addend, alpha=scale)


def largest(values: Tensor) -> float:
    """Return the largest over a batch. This waits for a GPU."""
    return (values if values.numel() == 1 else values.max()).item()
