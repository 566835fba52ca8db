"""The dtypes that can hold a constraint, and a shield against settings that would round it away."""

import math
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from gen_stiefel.backend.device import is_autocasting, largest, reads_freely

DTYPES = (torch.float32, torch.float64, torch.complex64, torch.complex128)

_BFLOAT16_FROM = 2**14  # entries; on a smaller matrix converting costs what it saves
_ROUNDOFF = {"tf32": 2.0**-11, "bf16": 2.0**-8}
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


def fastest_dtype(dtype: torch.dtype, device: torch.device, entries: int) -> torch.dtype:
    """Return bfloat16 for a large float32 matrix, where its products are the faster."""
    is_large = dtype == torch.float32 and entries >= _BFLOAT16_FROM
    return torch.bfloat16 if is_large and has_fast_bfloat16(device) else dtype


@cache
def has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    features = torch.cpu.get_capabilities()
    return device.type == "cpu" and any(map(features.get, ("avx512_bf16", "amx_bf16")))


def roundoff(dtype: torch.dtype, device: torch.device) -> float:
    """Return the relative error with which a product takes its factors, under torch's settings."""
    exact = torch.finfo(dtype).eps / 2
    if is_double(dtype) or is_half(dtype):
        return exact
    if _ONEDNN.allow_tf32:  # which only a build for Intel's GPUs has
        return _ROUNDOFF["tf32"]
    return _ROUNDOFF.get(_MATMUL_SETTINGS[device.type != "cuda"].fp32_precision, exact)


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


def within_range(vectors: Tensor, dims: tuple[int, ...]) -> Tensor:
    """Scale down those vectors whose squares could overflow: in float32, at a norm of 4e15."""
    longest = math.sqrt(torch.finfo(vectors.dtype).max) / 2**12
    limit = longest / math.sqrt(math.prod([vectors.shape[dim] for dim in dims]))
    if reads_freely(vectors) and largest(torch.linalg.vector_norm(vectors.detach())) <= limit:
        return vectors
    peak = torch.linalg.vector_norm(vectors.detach(), math.inf, dims, keepdim=True)
    scaled: Tensor = vectors * (limit / peak).clamp_max(1)
    return scaled


def needs_grad(*tensors: Tensor) -> bool:
    """Whether a derivative or a `torch.func` transform may be passing through the tensors."""
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return True
    return not torch.compiler.is_compiling() and any(map(_is_transformed, tensors))


def _is_transformed(tensor: Tensor) -> bool:
    is_wrapped = torch.func.debug_unwrap(tensor, recurse=False) is not tensor
    return is_wrapped or forward_ad.unpack_dual(tensor).tangent is not None


@contextmanager
def for_caching() -> Iterator[None]:
    """Make tensors that outlive any inference mode or `torch.func` transform around the call."""
    # Without torch's private switch they keep a dead transform's wrapper, which only slows them.
    with torch.inference_mode(False), getattr(torch._C, "_DisableFuncTorch", nullcontext)():
        yield


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, enabled=False) if is_autocasting(device) else nullcontext()


def full_precision(device: torch.device) -> AbstractContextManager[None]:
    """Suspend autocast, TF32 and bfloat16 matrix products."""
    is_lowered = any(setting.fp32_precision in _ROUNDOFF for setting in _MATMUL_SETTINGS)
    if is_lowered or _ONEDNN.allow_tf32 or _SHIELD.holders:
        return _SHIELD.held(device)
    return without_autocast(device)


class _Shield:
    """torch has no precision setting for one product or one thread, only for the process.

    So the first thread to come raises it, and the last to leave puts it back. Other threads'
    products are exact meanwhile, which costs them speed only.
    """

    def __init__(self) -> None:
        self.holders, self._lock, self._undo = 0, threading.Lock(), ExitStack()

    @contextmanager
    def held(self, device: torch.device) -> Iterator[None]:
        with self._lock:
            self.holders += 1
            if self.holders == 1:
                self._raise()
        try:
            with without_autocast(device):
                yield
        finally:
            with self._lock:
                if self.holders == 1:
                    self._undo.close()
                self.holders -= 1

    def _raise(self) -> None:
        for setting in _MATMUL_SETTINGS:
            self._undo.callback(_put_back, setting, setting.fp32_precision)
        # torch has an older flag for the same thing, and raises where it finds the two at odds.
        if (older := _older_setting()) != "highest":
            self._undo.callback(torch.set_float32_matmul_precision, older)
            torch.set_float32_matmul_precision("highest")
        for setting in _MATMUL_SETTINGS:
            setting.fp32_precision = "ieee"
        if _ONEDNN.allow_tf32:
            self._undo.callback(setattr, _ONEDNN, "allow_tf32", True)
            _ONEDNN.allow_tf32 = False


_SHIELD = _Shield()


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
