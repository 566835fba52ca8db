"""The two processes of test_distributed.py. Each saves what every scenario gave it."""

import copy
import os
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_state_dict,
)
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

import geoopt

SHARDED = {
    "stiefel": (gs.optim.CayleyAdam, {"weights": "*"}),
    "sphere": (gs.optim.GrassmannAdam, {"manifold": "sphere", "weights": "*"}),
    "kept": (gs.optim.CayleyMuon, {"weights": "*", "init": "keep"}),
    "dense": (gs.optim.CayleySGD, {"include": "[35]", "overlap": "dense"}),
    "sparse": (gs.optim.CayleySGD, {"include": "[35]", "overlap": "sparse"}),
    "afterwards": (gs.optim.CayleySGD, {"weights": "*"}),
}


def _model(form):
    if form in LEARNABLE:
        return constrained_cnn(overlap=form, dtype=torch.float64)
    return constrained_cnn(
        overlap=overlap(form.split()[1], 36), include="[35]", dtype=torch.float64
    )


def _together(form, make_optimizer, kind=gs.optim.CayleySGD):
    """Train on different batches, from different seeds; and alone, on both batches."""
    model = _model(form)
    parallel = DistributedDataParallel(model)
    alone = copy.deepcopy(model)
    with mock.patch.object(dist, "_broadcast_coalesced", wraps=dist._broadcast_coalesced) as sends:
        train(parallel, make_optimizer(model), range(dist.get_rank(), 8, 2))
    _train_on_both(alone, _optimizer(alone, form, kind))
    return {"state": snapshot(model), "alone": snapshot(alone), "broadcasts": sends.call_count}


def _train_on_both(model, optimizer):
    for step in range(0, 8, 2):
        optimizer.zero_grad()
        ((loss_at(model, step) + loss_at(model, step + 1)) / 2).backward()
        optimizer.step()


def _optimizer(model, form, kind=gs.optim.CayleySGD):
    return optimizer_for(model, kind, overlap_lr=0.01 if form in LEARNABLE else None)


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


def _shard(model, mesh):
    for part in (model[3], model[5], model):
        fully_shard(part, mesh=mesh)
    return model


def _sharded(mesh, kind, options, folder, shards_first):
    """Train under FSDP2, with a stop and a resumption half way; and alone, on both batches."""

    def build(seed, shard):
        torch.manual_seed(seed)
        model = cnn(torch.float64)
        model = _shard(model, mesh) if shard and shards_first else model
        fixed = {"overlap": overlap(options["overlap"], 36)} if "overlap" in options else {}
        gs.constrain(model, **options | fixed)
        model = _shard(model, mesh) if shard and not shards_first else model
        return model, kind(model.parameters(), 0.1)

    first, second, alone = build(0, shard=True), build(1, shard=True), build(0, shard=False)
    train(*first, range(dist.get_rank(), 4, 2))
    dcp.save(dict(zip("mo", get_state_dict(*first), strict=True)), checkpoint_id=folder)
    dcp.load(states := dict(zip("mo", get_state_dict(*second), strict=True)), checkpoint_id=folder)
    set_state_dict(*second, model_state_dict=states["m"], optim_state_dict=states["o"])
    for run in (first, second):
        train(*run, range(4 + dist.get_rank(), 8, 2))
    _train_on_both(*alone)
    whole = StateDictOptions(full_state_dict=True)
    return {
        "state": get_model_state_dict(first[0], options=whole),
        "resumed": get_model_state_dict(second[0], options=whole),
        "alone": snapshot(alone[0]),
        "error": gs.constraint_error(second[0]),
    }


def _scenarios(folder):
    mesh, cpu = init_device_mesh("cpu", (2,)), torch.device("cpu")
    for form in [*LEARNABLE, "given dense", "given sparse"]:
        yield form, _together(form, lambda model, form=form: _optimizer(model, form))
    muon = gs.optim.CayleyMuon
    yield "muon", _together("kronecker", lambda m: _optimizer(m, "kronecker", muon), muon)
    yield "zero", _together("given dense", _zero)
    yield "zero, learning", _refusal(lambda: _together("dense", lambda m: _zero(m, 0.01)))
    shards = {
        "fsdp1": lambda model: FullyShardedDataParallel(model, device_id=cpu),
        "fsdp1, original": lambda m: FullyShardedDataParallel(
            m, device_id=cpu, use_orig_params=True
        ),
    }
    for name, shard in shards.items():
        for kind in (gs.optim.CayleySGD, geoopt.optim.RiemannianSGD):
            yield f"{name}, {kind.__name__}", _refusal(partial(_train_sharded, shard, kind))
    for name, (kind, options) in SHARDED.items():
        yield f"sharded {name}", _sharded(mesh, kind, options, folder / name, name == "afterwards")
    for name, form, optimizer in [
        ("learning", "dense", partial(optimizer_for, overlap_lr=0.01)),
        ("AdamW", "identity", lambda model: torch.optim.AdamW(model.parameters())),
        ("geoopt", "identity", partial(optimizer_for, kind=geoopt.optim.RiemannianSGD)),
    ]:
        model = _shard(constrained_cnn(overlap=form), mesh)
        yield f"sharded, {name}", _refusal(partial(train, model, optimizer(model), 2))


if __name__ == "__main__":
    folder, rank = Path(sys.argv[1]), int(sys.argv[2])
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    dist.init_process_group(
        "gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=2
    )
    torch.save(dict(_scenarios(folder)), folder / f"{rank}.pt")
    dist.barrier()
    os._exit(0)  # the refused wrappers pin gloo's threads, which can abort an orderly exit
