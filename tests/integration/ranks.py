"""The two processes of test_distributed.py. Each saves what every scenario gave it."""

import copy
import os
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import geoopt
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import gen_stiefel as gs
from tests.support import (
    LEARNABLE,
    cnn,
    constrained_cnn,
    loss_at,
    optimizer_for,
    overlap,
    snapshot,
    train,
)


def _model(form):
    if form in LEARNABLE:
        return constrained_cnn(overlap=form, dtype=torch.float64)
    return constrained_cnn(
        overlap=overlap(form.split()[1], 36), include="[35]", dtype=torch.float64
    )


def _together(form, make_optimizer):
    """Train on different batches, from different seeds; and alone, on both batches."""
    model = _model(form)
    parallel = DistributedDataParallel(model)
    alone = copy.deepcopy(model)
    with mock.patch.object(dist, "_broadcast_coalesced", wraps=dist._broadcast_coalesced) as sends:
        train(parallel, make_optimizer(model), range(dist.get_rank(), 8, 2))
    optimizer = _optimizer(alone, form)
    for step in range(0, 8, 2):
        optimizer.zero_grad()
        ((loss_at(alone, step) + loss_at(alone, step + 1)) / 2).backward()
        optimizer.step()
    return {"state": snapshot(model), "alone": snapshot(alone), "broadcasts": sends.call_count}


def _optimizer(model, form):
    return optimizer_for(model, overlap_lr=0.01 if form in LEARNABLE else None)


def _zero(model, overlap_lr=None):
    groups = gs.param_groups(model, 0.1, euclidean_lr=0.02, overlap_lr=overlap_lr)
    return ZeroRedundancyOptimizer(groups, gs.optim.CayleySGD, lr=0.1)


def _refusal(attempt):
    try:
        attempt()
    except (TypeError, ValueError, RuntimeError) as error:
        return str(error)
    return "accepted"


def _train_sharded(shard, kind):
    model = shard(constrained_cnn())
    train(model, kind(model.parameters(), lr=0.1), 1)


def _scenarios():
    mesh, cpu = init_device_mesh("cpu", (2,)), torch.device("cpu")
    for form in [*LEARNABLE, "given dense", "given sparse"]:
        yield form, _together(form, lambda model, form=form: _optimizer(model, form))
    yield "zero", _together("given dense", _zero)
    yield "zero, learning", _refusal(lambda: _together("dense", lambda m: _zero(m, 0.01)))
    shards = {
        "fsdp2": lambda model: fully_shard(model, mesh=mesh),
        "fsdp1": lambda model: FullyShardedDataParallel(model, device_id=cpu),
        "fsdp1, original": lambda m: FullyShardedDataParallel(
            m, device_id=cpu, use_orig_params=True
        ),
    }
    for name, shard in shards.items():
        for kind in (gs.optim.CayleySGD, geoopt.optim.RiemannianSGD):
            yield f"{name}, {kind.__name__}", _refusal(partial(_train_sharded, shard, kind))
    yield "fsdp2, then constrain", _refusal(lambda: gs.constrain(shards["fsdp2"](cnn())))


if __name__ == "__main__":
    folder, rank = Path(sys.argv[1]), int(sys.argv[2])
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    dist.init_process_group(
        "gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=2
    )
    torch.save(dict(_scenarios()), folder / f"{rank}.pt")
    dist.barrier()
    os._exit(0)  # the refused wrappers pin gloo's threads, which can abort an orderly exit
