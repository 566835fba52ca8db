"""The two processes of test_distributed.py. Each saves what every scenario gave it."""

import copy
import os
import sys
from functools import partial
from itertools import pairwise
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import gen_stiefel as gs
from benchmarks.price import Products
from gen_stiefel.backend.device import as_accelerator
from gen_stiefel.backend.sharding import whole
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
    "learning": (gs.optim.CayleyMuon, {"weights": "[035].weight", "overlap": "kronecker"}),
    "gains": (
        gs.optim.GrassmannMuon,
        {"manifold": "sphere", "weights": "*", "gains": True},
    ),
    "radius": (gs.optim.CayleyMuon, {"weights": "*", "gains": True, "radius": 0.5}),
    "afterwards": (gs.optim.CayleySGD, {"weights": "*"}),
}

OWNED = {
    **{
        way: (way, gs.optim.CayleyMuon, {})
        for way in ("sharded", "hybrid", "parallel", "parallel first", "replicated")
    },
    "spheres": ("parallel", gs.optim.GrassmannMuon, {"manifold": "sphere"}),
    "sharded, learning": ("sharded", gs.optim.CayleyAdam, {"overlap": "dense"}),
    "replicated, learning": ("replicated", gs.optim.CayleySGD, {"overlap": "diagonal"}),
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
    except (TypeError, ValueError, RuntimeError, FloatingPointError) as error:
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
        form = options.get("overlap")
        fixed = {"overlap": overlap(form, 36)} if form in ("dense", "sparse") else {}
        gs.constrain(model, **options | fixed)
        model = _shard(model, mesh) if shard and not shards_first else model
        overlap_lr = 0.01 if form == "kronecker" else None
        return model, kind(gs.param_groups(model, 0.1, overlap_lr=overlap_lr))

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


def _mlp(dtype=torch.float64):
    torch.manual_seed(0)
    sizes = [12, 24, 12, 24, 12, 15, 12]
    return nn.Sequential(
        *(nn.Linear(*pair, dtype=dtype) for pair in pairwise(sizes)), nn.LayerNorm(12, dtype=dtype)
    )


def _fit(model, optimizer, steps=3):
    """Train on batches that all ranks share, and count the products of the last step."""
    for step in range(steps):
        optimizer.zero_grad()
        inputs = torch.arange(48.0, dtype=torch.float64).add(step).sin().view(4, 12)
        (model(inputs) - inputs).square().mean().backward()
        with Products() as products, as_accelerator():
            optimizer.step()
    return products.flops.total()


def _owned(mesh, way, kind, **options):
    """Share out a step in one of the ways; and take it alone."""
    constrain = partial(gs.constrain, weights="*.weight", init="project", **options)
    model, alone, group = _mlp(), _mlp(), None
    plan = {str(index): (ColwiseParallel, RowwiseParallel)[index % 2]() for index in range(4)}
    if way == "parallel first":
        parallelize_module(model, mesh, plan)
    constrain(model), constrain(alone)
    if way == "parallel":
        parallelize_module(model, mesh, plan)
    if way == "sharded":
        fully_shard(model, mesh=mesh)
    if way == "hybrid":
        fully_shard(model, mesh=init_device_mesh("cpu", (2, 1), mesh_dim_names=("copy", "shard")))
    if way == "replicated" or "parallel" in way:  # which leaves the last layers replicated
        group = dist.group.WORLD
    rates = {"lr": 0.05, "overlap_lr": 0.01 if "overlap" in options else None}
    products = _fit(model, kind(gs.param_groups(model, **rates), process_group=group))
    share = products / _fit(alone, kind(gs.param_groups(alone, **rates)))
    state = {key: whole(value) for key, value in model.state_dict().items()}
    return {"state": state, "alone": snapshot(alone), "share": share}


def _written(mesh, write):
    """Write to kept, sharded weights behind the version counter, and step on."""
    model = _mlp()
    gs.constrain(model, weights="*.weight", init="keep")
    fully_shard(model, mesh=mesh)
    optimizer = gs.optim.CayleyMuon(model.parameters(), 0.2)
    early = [param.to_local().clone() for param in model.parameters()]
    _fit(model, optimizer, 5)
    with torch.no_grad():
        for param, values in zip(model.parameters(), early, strict=True):
            write(param).copy_(values)
    optimizer.param_groups[0]["lr"] = 1e-4
    _fit(model, optimizer, 2)
    gaps = [p.to_local() - values for p, values in zip(model.parameters(), early, strict=True)]
    return max(float(gap.detach().abs().max()) for gap in gaps), gs.constraint_error(model)


def _bad_batch(mesh):
    model = _mlp()
    gs.constrain(model, weights="0.weight", init="project", overlap="diagonal")
    fully_shard(model, mesh=mesh)
    optimizer = gs.optim.CayleySGD(gs.param_groups(model, 0.1, overlap_lr=0.01))
    (model(torch.ones(1, 12, dtype=torch.float64)).sum() * torch.nan).backward()
    return _refusal(optimizer.step)


def _plain_rate_of_a_shard(groups):
    model = _mlp()
    gs.constrain(model, weights="0.weight", init="project")
    before = model[5].weight.detach().clone(), model[3].weight.detach().clone()
    _fit(model, ZeroRedundancyOptimizer(groups(model), gs.optim.CayleyMuon, lr=0.06), 1)
    after = model[5].weight.detach(), model[3].weight.detach()
    return [float((a - b).abs().max()) for a, b in zip(after, before, strict=True)]


def _two_groups(model):
    return [{"params": list(model[:4].parameters())}, {"params": list(model[4:].parameters())}]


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
    for name, (way, kind, options) in OWNED.items():
        yield f"owned {name}", _owned(mesh, way, kind, **options)
    yield (
        "written",
        [_written(mesh, write) for write in (lambda p: p.to_local(), lambda p: p.data.to_local())],
    )
    yield "bad batch", _bad_batch(mesh)
    ways = nn.Module.parameters, lambda model: gs.param_groups(model, 0.06), _two_groups
    yield "plain rates", [rate for groups in ways for rate in _plain_rate_of_a_shard(groups)]
    for name, form, optimizer in [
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
