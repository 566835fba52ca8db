"""Tensors that FSDP2 or tensor parallelism has sharded over processes."""

from typing import Any

from torch import Tensor


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def whole(tensor: Any) -> Tensor:
    """Return all of a tensor. If it is sharded, every process must call this."""
    full: Tensor = tensor.full_tensor() if is_sharded(tensor) else tensor
    return full


def write_(target: Any, values: Tensor) -> None:
    """Copy whole values into a tensor, or this process's part of them into its shard."""
    if is_sharded(target):
        from torch.distributed.tensor import distribute_tensor  # slow to import

        mesh, placements = target.device_mesh, target.placements
        values = distribute_tensor(values, mesh, placements, src_data_rank=None)
    target.copy_(values)
