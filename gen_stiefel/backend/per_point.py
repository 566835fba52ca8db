"""Numbers of which each point of a batch has its own, such as the length of its step.

They are tensors shaped (..., 1, 1). For a single point that may be asked they are floats, because
a torch call on one number costs as much as one on a small matrix.
"""

import math
from typing import Any

import torch
from torch import Tensor

from gen_stiefel.backend.device import largest, may_ask

type PerPoint = Any  # a Tensor or a float, on which the formulas do the same arithmetic


def per_point(values: Tensor) -> PerPoint:
    return values.item() if values.numel() == 1 and may_ask(values) else values


def frobenius_norm(matrices: Tensor) -> PerPoint:
    return per_point(torch.linalg.vector_norm(matrices, dim=(-2, -1), keepdim=True))


def trace(hermitian: Tensor) -> PerPoint:
    if hermitian.dim() == 2 and may_ask(hermitian):
        return hermitian.trace().item().real
    return hermitian.diagonal(0, -2, -1).real.sum(-1)[..., None, None]


def at_least(value: PerPoint, floor: PerPoint) -> PerPoint:
    if isinstance(value, Tensor):
        return value.clamp_min(floor)
    return floor.clamp_min(value) if isinstance(floor, Tensor) else max(value, floor)


def add_scaled(base: Tensor, addend: Tensor, scale: PerPoint, out: Tensor | None = None) -> Tensor:
    """Return base + scale·addend."""
    if isinstance(scale, Tensor):
        return torch.addcmul(base, addend, scale, out=out)
    return torch.add(base, addend, alpha=scale, out=out)


def within_range(vectors: Tensor, dims: tuple[int, ...]) -> Tensor:
    """Scale down those vectors whose squares could overflow: in float32, at a norm of 4e15."""
    longest = math.sqrt(torch.finfo(vectors.dtype).max) / 2**12
    limit = longest / math.sqrt(math.prod(vectors.shape[dim] for dim in dims))
    if may_ask(vectors) and largest(torch.linalg.vector_norm(vectors.detach())) <= limit:
        return vectors
    peak = torch.linalg.vector_norm(vectors.detach(), math.inf, dims, keepdim=True)
    scaled: Tensor = vectors / (peak / limit).clamp_min(1)
    return scaled


def clamp_entries_(tensor: Tensor, limit: float) -> Tensor:
    (torch.view_as_real(tensor) if tensor.is_complex() else tensor).clamp_(-limit, limit)
    return tensor
