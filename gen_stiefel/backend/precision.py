"""The dtypes that can hold a constraint, and a shield against settings that would round it away."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

DTYPES = (torch.float32, torch.float64, torch.complex64, torch.complex128)

_ROUGH_FROM = 129  # rows and columns; on a smaller matrix converting costs what it saves
_ONEDNN: Any = torch.backends.mkldnn
_MATMUL_SETTINGS: tuple[Any, ...] = (torch.backends.cuda.matmul, _ONEDNN.matmul)


def require_precision(dtype: torch.dtype, what: str) -> None:
    """Refuse integers and half precision."""
    if dtype in DTYPES:
        return
    hint = (
        "half precision cannot hold the constraint. Convert it to float32, or for a weight use "
        "an optimizer from gen_stiefel.optim, which steps a float32 copy"
        if dtype.is_floating_point or dtype.is_complex
        else "it must be floating point (float32 or float64), not integer"
    )
    raise TypeError(f"{what} has dtype {dtype}: {hint}")


def is_half(dtype: torch.dtype) -> bool:
    return dtype in (torch.float16, torch.bfloat16)


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which a weight of this one is stepped."""
    return torch.float32 if is_half(dtype) else dtype


def roughen(matrices: Tensor) -> Tensor:
    """Return large float32 matrices in bfloat16, where its products are the faster."""
    is_large = matrices.dtype == torch.float32 and min(matrices.shape[-2:]) >= _ROUGH_FROM
    return matrices.bfloat16() if is_large and _has_fast_bfloat16(matrices.device) else matrices


@cache
def _has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()


def is_double(dtype: torch.dtype) -> bool:
    return dtype in (torch.float64, torch.complex128)


@cache
def has_double(device: torch.device) -> bool:
    """Whether a device has float64. Apple's MPS and some of Intel's GPUs do not."""
    try:
        torch.ones((), dtype=torch.float64, device=device).square()
    except TypeError, RuntimeError:
        return False
    return True


def widen(x: Tensor) -> Tensor:
    """Return `x` in double precision: on the host, if its device has none."""
    home = x if x.is_cpu or has_double(x.device) else x.cpu()
    return home.to(torch.promote_types(x.dtype, torch.float64))


def convert_like(x: Tensor, like: Tensor) -> Tensor:
    """Return `x` with the dtype and device of `like`. No double precision stops on the way."""
    return x.to(like.device).to(like.dtype) if is_double(like.dtype) else x.to(like.dtype).to(like)


def needs_grad(*tensors: Tensor) -> bool:
    """Whether a derivative or a `torch.func` transform may be passing through the tensors."""
    if forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
        return True
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def full_precision(device: torch.device) -> AbstractContextManager[None]:
    """Suspend autocast, TF32 and bfloat16 matrix products."""
    precisions = [setting.fp32_precision for setting in _MATMUL_SETTINGS]
    kind = device.type
    casting = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    if casting or kind == "xpu" or not {"none", "ieee"}.issuperset(precisions):
        return _suspended(precisions, kind if casting else None)
    return nullcontext()


@contextmanager
def _suspended(precisions: list[str], casting_on: str | None) -> Iterator[None]:
    with ExitStack() as undo:
        for setting, precision in zip(_MATMUL_SETTINGS, precisions, strict=True):
            undo.callback(_put_back, setting, precision)
        # torch has an older flag for the same thing, and raises where it finds the two at odds.
        if (older := _older_setting()) != "highest":
            undo.callback(torch.set_float32_matmul_precision, older)
            torch.set_float32_matmul_precision("highest")
        for setting in _MATMUL_SETTINGS:
            setting.fp32_precision = "ieee"
        if _ONEDNN.allow_tf32:  # Intel's GPUs
            undo.callback(setattr, _ONEDNN, "allow_tf32", True)
            _ONEDNN.allow_tf32 = False
        if casting_on:
            undo.enter_context(torch.autocast(casting_on, enabled=False))
        yield


def _older_setting() -> str:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # only the newer flags were set
        return "highest"


def _put_back(setting: Any, precision: str) -> None:
    # "none" inherits the global setting; pin a value only if that is not what it was.
    setting.fp32_precision = "none"
    if setting.fp32_precision != precision:
        setting.fp32_precision = precision
