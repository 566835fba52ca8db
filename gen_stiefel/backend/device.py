"""The one switch between devices: can a value be read from this one without waiting?

Every device runs the same arithmetic. Reading a value stalls an accelerator, so there a step does
all the work that could be needed. A CPU looks, and skips what it sees to be needless.
"""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

Flag = Tensor | bool
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
_reads_cpu = True


def reads_freely(tensor: Tensor) -> bool:
    return _reads_cpu and tensor.is_cpu and not torch.compiler.is_compiling()


@contextmanager
def as_accelerator() -> Iterator[None]:
    """Treat the CPU as any other device, which is how the tests run a GPU's step without one."""
    global _reads_cpu
    before, _reads_cpu = _reads_cpu, False
    try:
        yield
    finally:
        _reads_cpu = before


def largest(values: Tensor) -> float:
    """Read the largest value, over the batch of any `vmap` too. This waits for the device."""
    values = torch.func.debug_unwrap(values)
    if values.is_meta or not values.numel():  # there are none
        return 0.0
    return (values if values.numel() == 1 else values.max()).item()


def norm_bound(matrices: Tensor, known: float = math.inf) -> float:
    """Bound the spectral norms in a batch: by `known`, or lower if that is free to find out."""
    if known < math.inf and not reads_freely(matrices):
        return known
    return min(known, largest(torch.linalg.vector_norm(matrices, dim=(-2, -1))))


class LateRead:
    """Values on their way to the host. Reading them waits for no work that was queued later."""

    def __init__(self, values: Tensor) -> None:
        self._values, self._arrival = values.to("cpu", non_blocking=True), None
        if values.device.type == getattr(torch.accelerator.current_accelerator(), "type", None):
            self._arrival = torch.accelerator.current_stream(values.device).record_event()

    def tolist(self) -> list[float]:
        if self._arrival is not None:
            self._arrival.synchronize()
        return self._values.tolist()


def same_values(a: Tensor, b: Tensor) -> Flag:
    return torch.equal(a, b) if reads_freely(a) else (a == b).all()


def all_hold(flags: Sequence[Flag]) -> bool:
    """Read any number of flags, waiting once at most."""
    unread = [flag.flatten() for flag in flags if isinstance(flag, Tensor)]
    return all(flag for flag in flags if isinstance(flag, bool)) and (
        not unread or bool(torch.cat([flag.to(unread[0].device) for flag in unread]).all())
    )


def is_autocasting(device: torch.device) -> bool:
    return torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)


def widen_under_autocast(tensor: Tensor) -> Tensor:
    """Take autocast's half precision back to float32, as torch's own factorisations do."""
    is_half = tensor.dtype in (torch.float16, torch.bfloat16)
    return tensor.float() if is_half and is_autocasting(tensor.device) else tensor


def is_capturing() -> bool:
    """Whether a CUDA graph is being recorded."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def memory_of(device: torch.device) -> float:
    """Return the bytes that a device has in all."""
    if device.type == "cuda":
        return float(torch.cuda.get_device_properties(device).total_memory)
    if not hasattr(os, "sysconf"):  # Windows
        return math.inf
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.exists() else "max"
    return installed if limit == "max" else min(installed, int(limit))
