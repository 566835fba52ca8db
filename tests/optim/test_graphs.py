"""A step under torch.compile, and one that a CUDA graph could capture."""

import copy
import shutil

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR, OneCycleLR
from torch.utils._pytree import tree_leaves

import gen_stiefel as gs
from gen_stiefel.backend.device import as_accelerator
from tests.support import (
    OURS,
    Operations,
    assert_same_state,
    constrained_cnn,
    loss_at,
    manifold_for,
    optimizer_for,
    train,
)

every_optimizer = pytest.mark.parametrize("kind", OURS)
SCHEDULES = {
    "one cycle": lambda optimizer: OneCycleLR(optimizer, 0.05, total_steps=8),
    "warm-up from 0": lambda optimizer: LambdaLR(optimizer, lambda step: step / 5),
}


@pytest.fixture(autouse=True)
def _nothing_compiled():
    torch.compiler.reset()


def _train_compiled(model, optimizer, steps, scheduler=None, **options):
    compiled = torch.compile(optimizer.step, **{"backend": "aot_eager"} | options)
    for step in range(steps):
        optimizer.zero_grad()
        loss_at(model, step).backward()
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            compiled()
        if scheduler:
            scheduler.step()
    return compiled


def _pair(kind, dtype=torch.float32, lr=lambda: 0.05, **options):
    model = constrained_cnn(manifold_for(kind), dtype, **options)
    return [(m, kind(m.parameters(), lr())) for m in (model, copy.deepcopy(model))]


@pytest.mark.parametrize(
    ("kind", "schedule"),
    [*[(kind, "one cycle") for kind in OURS], (OURS[1], "warm-up from 0")],
)
def test_a_compiled_step_is_one_graph_that_follows_a_scheduler(kind, schedule):
    compiled, eager = _pair(kind, torch.float64)
    _train_compiled(*compiled, 6, SCHEDULES[schedule](compiled[1]), fullgraph=True)
    train(*eager, 6, SCHEDULES[schedule](eager[1]))
    assert_same_state(compiled[0], eager[0], atol=1e-7)  # torch's Adam counts in float32
    assert (compiled[0][3].weight - constrained_cnn()[3].weight).abs().max() > 0.01


def test_gains_can_be_compiled_and_captured():
    gs.constrain(layer := nn.Linear(6, 9, bias=False).double(), "sphere", weights="*", gains=True)
    layers, kind = [layer, copy.deepcopy(layer), copy.deepcopy(layer)], gs.optim.GrassmannMuon
    eager, capturable, traced = (
        kind(each.parameters(), capturable=each is layers[1]) for each in layers
    )
    compiled = torch.compile(traced.step, backend="aot_eager", fullgraph=True)
    for gradient in torch.randn(4, 9, 6, dtype=torch.float64):
        for each in layers:
            each.weight.grad = gradient
        with as_accelerator(), Operations() as operations:
            capturable.step()
        eager.step(), compiled()
    assert not [name for name in operations.names if "local_scalar" in name]
    for each in layers[1:]:
        assert_same_state(each, layer, atol=1e-10)


@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
def test_inductor_keeps_a_gram_matrix_exact_among_rough_products():
    layer = nn.Linear(256, 64, bias=False)
    gs.constrain(layer, init="keep")
    layers = [layer, copy.deepcopy(layer), copy.deepcopy(layer).double()]
    steps = [gs.optim.CayleyMuon(m.parameters(), torch.tensor(0.05)).step for m in layers]
    steps[0], start = torch.compile(steps[0], fullgraph=True), layer.weight.detach().clone()
    try:
        torch.set_float32_matmul_precision("medium")
        for gradient in torch.randn(10, *start.shape):
            for each, step in zip(layers, steps, strict=True):
                each.weight.grad = gradient.to(each.weight)
                step()
    finally:
        torch.set_float32_matmul_precision("highest")
    assert gs.constraint_error(layer) < 1e-5
    # The two round bfloat16 in different places, so each is held to the exact path.
    compiled, eager, exact = (each.weight.detach() - start for each in layers)
    assert (compiled - exact).norm() < 1.1 * (eager - exact).norm() + 1e-4 < 0.1 * exact.norm()


@pytest.mark.parametrize("init", [None, "keep"])
def test_a_compiled_step_notices_a_write(init, either_switch):
    (model, optimizer), _ = _pair(OURS[0], init=init, lr=lambda: 1e-4)
    compiled = _train_compiled(model, optimizer, 2, fullgraph=True)
    model[3].weight.data.copy_(written := -3 * model[3].weight.detach())
    with pytest.warns(RuntimeWarning, match="strayed"):
        compiled(), compiled()
    assert gs.constraint_error(model) < 1e-5
    torch.testing.assert_close(model[3].weight.detach(), written / 3, atol=1e-2, rtol=0)


def test_a_missing_private_name_costs_only_speed(monkeypatch):
    monkeypatch.delattr("torch._dynamo.mark_static_address")
    compiled, eager = _pair(OURS[0])
    _train_compiled(*compiled, 2), train(*eager, 2)
    assert_same_state(compiled[0], eager[0])


def test_a_step_with_an_overlap_runs_outside_the_graph():
    model = constrained_cnn(overlap="kronecker")
    compiled, eager = (
        (m, optimizer_for(m, overlap_lr=0.01)) for m in (model, copy.deepcopy(model))
    )
    _train_compiled(*compiled, 3)
    train(*eager, 3)
    assert_same_state(model, eager[0])


@every_optimizer
@pytest.mark.parametrize(("dtype", "init"), [(torch.float64, None), (torch.bfloat16, "keep")])
def test_a_capturable_step_reads_nothing_and_keeps_its_addresses(kind, dtype, init):
    model = constrained_cnn(manifold_for(kind), dtype, init=init)
    twin = copy.deepcopy(model)
    optimizer = kind(model.parameters(), torch.tensor(0.05, dtype=torch.float64), capturable=True)
    twins = kind(twin.parameters(), 0.05)
    addresses, names = [], []
    with as_accelerator():
        for step in range(4):
            for pair in zip(model.parameters(), twin.parameters(), strict=True):
                pair[0].grad = pair[1].grad = torch.randn_like(pair[0]) / 10
            optimizer.param_groups[0]["lr"].fill_(lr := [0.05, 0.0, 0.02, 0.01][step])
            twins.param_groups[0]["lr"] = lr
            with Operations() as operations:
                optimizer.step()
            twins.step()
            tensors = [*model.parameters(), *tree_leaves(list(optimizer.state.values()))]
            addresses.append([tensor.data_ptr() for tensor in tensors])
            names.append(operations.names)
    assert addresses[0] == addresses[-1]
    assert names[1] == names[2] == names[3]  # as a replay would have it
    assert not [name for name in names[1] if "local_scalar" in name or "aten.equal" in name]
    assert_same_state(model, twin, atol=1e-7 if dtype == torch.float64 else 4e-3)


@pytest.mark.parametrize("options", [{"q": None}, {"iterations": 3}, {"overlap_lr": 0.01}])
def test_what_cannot_be_captured_is_refused(options):
    model = constrained_cnn(overlap="diagonal")
    groups = gs.param_groups(model, 0.1, overlap_lr=options.pop("overlap_lr", 0))
    with pytest.raises(ValueError, match="capturable"):
        train(model, gs.optim.CayleySGD(groups, capturable=True, **options), 1)
