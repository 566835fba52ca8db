"""The processes that share a run: one, or those that torchrun started."""

import atexit
import gc
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, cast

import torch
import torch.distributed as dist
import torch.distributed.nn  # imported later, it would pin the process group in default arguments
from torch import Tensor, nn

from gen_stiefel.experiments.console import console
from gen_stiefel.experiments.errors import ExperimentError, reason


@dataclass(frozen=True)
class World:
    """This process's place among them. Only the first touches the run folder or the terminal."""

    device: torch.device
    rank: int = 0
    size: int = 1

    @classmethod
    def join(cls, device_name: str) -> World:
        """Take a device and, under torchrun, join the process group."""
        device = take_device(device_name)
        if int(os.environ.get("WORLD_SIZE", 1)) == 1:
            return cls(device)
        if not dist.is_initialized():
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
            atexit.register(_leave)
        console.quiet = dist.get_rank() > 0
        return cls(device, dist.get_rank(), dist.get_world_size())

    @property
    def share(self) -> slice:
        """This process's part of a sequence."""
        return slice(self.rank, None, self.size)

    def on_first[T](self, action: Callable[[], T]) -> T:
        """Run `action` in the first process. Every process gets its result, or its error."""
        if self.size == 1:
            return action()
        outcome: list[Any] = [None]
        if self.rank == 0:
            try:
                outcome[0] = action()
            except (ExperimentError, OSError) as error:
                outcome[0] = error
        dist.broadcast_object_list(outcome)
        if isinstance(outcome[0], Exception):
            raise outcome[0]
        return cast("T", outcome[0])

    def sum(self, values: Tensor) -> Tensor:
        """Add `values` over all processes, in place."""
        if self.size > 1:
            dist.all_reduce(values)
        return values

    def wrap(self, model: nn.Module) -> nn.Module:
        """`model`, with its gradients averaged over all processes."""
        return nn.parallel.DistributedDataParallel(model) if self.size > 1 else model

    def share_first(self, tensors: Iterable[Tensor]) -> None:
        """Give every process the first one's values, which are the ones saved."""
        if self.size > 1:
            for tensor in tensors:
                dist.broadcast(tensor, 0)


def _leave() -> None:
    # The group's threads end with its last reference. One that outlives Python aborts the process.
    gc.collect()
    dist.destroy_process_group()


def take_device(name: str) -> torch.device:
    """The device that `--device` names, once it has been seen to work."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name.startswith("cuda:") and int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > 1:
        raise ExperimentError(
            f"--device {name} would put every process on one GPU. Use --device cuda, and choose "
            "the GPUs with CUDA_VISIBLE_DEVICES."
        )
    if name == "cuda":
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ExperimentError(f"Cannot use --device {name}: {reason(error)}.") from error
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cudnn.deterministic = True  # so that a resumed run ends the same
    return device
