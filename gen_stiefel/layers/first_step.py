"""Refusing to start training where a library's sharding has made the constraint impossible."""

import sys
import traceback
import weakref
from typing import Any

import torch
from torch.optim import Optimizer

from gen_stiefel.backend.sharding import is_sharded, whole
from gen_stiefel.layers.binding import is_constrained, manifolds_of, require_fit

_STARTED: weakref.WeakSet[Optimizer] = weakref.WeakSet()


def check_first_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if torch.compiler.is_compiling() or optimizer in _STARTED:
        return
    points = list(filter(is_constrained, params_of(optimizer)))
    if engine_type := getattr(sys.modules.get("deepspeed"), "DeepSpeedEngine", None):
        _refuse_flat_copies(engine_type, set(points))
    for point in points:
        require_fit(point, point.manifold)
    if shards := list(filter(is_sharded, points)):
        _require_agreement(shards)
    _STARTED.add(optimizer)


def params_of(optimizer: Optimizer) -> list[Any]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def _refuse_flat_copies(engine_type: type, points: set[Any]) -> None:
    """The optimizer that DeepSpeed steps holds nothing that leads to the model. Its caller does."""
    callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None))
    engine: Any = next((caller for caller in callers if isinstance(caller, engine_type)), None)
    for layer in engine.module.modules() if engine is not None else ():
        for name, manifold in manifolds_of(layer).items():
            if (weight := getattr(layer, name)).requires_grad and weight not in points:
                raise RuntimeError(
                    f"DeepSpeed steps a flat copy of constrained layer {manifold.layer_name!r}, on "
                    "which no constraint can be kept. Shard with FSDP2 (fully_shard) instead, or "
                    "call gen_stiefel.release first."
                )


def _require_agreement(shards: list[Any]) -> None:
    """A process that had no values cannot have passed over zeros or a fresh head."""
    from torch.distributed.tensor import DTensor, Partial  # slow to import

    mesh, count = shards[0].device_mesh, torch.tensor([len(shards), -len(shards)])
    most, minus_least = whole(DTensor.from_local(count, mesh, [Partial("max")] * mesh.ndim))
    if most != -minus_least:
        raise RuntimeError(
            "constrain took different weights in different processes, since only some had values. "
            "Pass as exclude whatever rank 0's report skips for being all zeros or a fresh head."
        )
