"""The dtypes that can hold a constraint, and a shield against settings that would round it away."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

REAL_DTYPES = (torch.float32, torch.float64)
DTYPES = (*REAL_DTYPES, torch.complex64, torch.complex128)

_MATMUL_SETTINGS: tuple[Any, ...] = (
    torch.backends.cuda.matmul,
    torch.backends.mkldnn.matmul,  # type: ignore[attr-defined]
)


def require_precision(dtype: torch.dtype, what: str) -> None:
    """Refuse integers and half precision."""
    if dtype in DTYPES:
        return
    hint = (
        "half precision cannot hold the constraint, so keep it in float32 and use torch.autocast"
        if dtype.is_floating_point or dtype.is_complex
        else "it must be floating point (float32 or float64), not integer"
    )
    raise TypeError(f"{what} has dtype {dtype}: {hint}")


def widen(x: Tensor) -> Tensor:
    """Return `x` in double precision, real or complex as it was."""
    return x.to(torch.promote_types(x.dtype, torch.float64))


def needs_grad(*tensors: Tensor) -> bool:
    """Whether a derivative, backward or forward, is being taken through any of the tensors."""
    is_enabled = torch.is_grad_enabled()
    return any(
        (is_enabled and tensor.requires_grad) or unpack_dual(tensor).tangent is not None
        for tensor in tensors
    )


def full_precision(device: torch.device) -> AbstractContextManager[None]:
    """Suspend autocast, TF32 and bfloat16 matrix products."""
    lowered = [
        (setting, precision)
        for setting in _MATMUL_SETTINGS
        if (precision := setting.fp32_precision) not in ("none", "ieee")
    ]
    kind = device.type
    casting = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return _suspended(lowered, kind, casting) if lowered or casting else nullcontext()


@contextmanager
def _suspended(lowered: list[tuple[Any, str]], kind: str, casting: bool) -> Iterator[None]:
    for setting, _ in lowered:
        setting.fp32_precision = "ieee"
    try:
        with torch.autocast(kind, enabled=False) if casting else nullcontext():
            yield
    finally:
        for setting, precision in lowered:
            # "none" inherits the global setting; pin a value only if that is not what it was.
            setting.fp32_precision = "none"
            if setting.fp32_precision != precision:
                setting.fp32_precision = precision
