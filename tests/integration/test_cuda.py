"""The same results on a GPU, with no waiting and with TF32 on.

They skip without one. With --device=cpu they run a GPU's arithmetic on the CPU.
"""

import copy
from contextlib import contextmanager

import pytest
import torch
from torch import nn

import gen_stiefel as gs
from gen_stiefel import testing
from gen_stiefel.backend.device import as_accelerator
from gen_stiefel.testing import sampling
from tests.support import (
    LEARNABLE,
    OURS,
    STOCK,
    assert_same_state,
    gram_error,
    manifold_for,
    matrix,
    optimizer_for,
    spd,
)

import geoopt

SETUPS = [*[(kind, "identity") for kind in OURS], *[(OURS[0], form) for form in LEARNABLE]]


@pytest.fixture
def device(request):
    device = torch.device(request.config.getoption("--device"))
    if device.type == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    return device


def _model(kind, form, dtype=torch.float32):
    model = nn.Sequential(
        *(nn.Conv2d(32, 64, 3, dtype=dtype) for _ in range(3))
    )  # large enough for bfloat16
    gs.constrain(model, manifold_for(kind), overlap=form)
    return model


def _pull(model):
    """Set gradients with a steady normal part."""
    for param in model.parameters():
        param.grad = param.detach() + param.detach().cos() / 10 if param.requires_grad else None


def _train(model, kind, form, steps):
    optimizer = optimizer_for(model, kind, None if form == "identity" else 1e-3)
    for _ in range(steps):
        _pull(model)
        optimizer.step()
    return optimizer


@contextmanager
def _never_waiting(device):
    with as_accelerator():
        if device.type == "cuda":
            torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            if device.type == "cuda":
                torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize(("kind", "form"), SETUPS)
def test_a_gpu_follows_the_cpu(kind, form, device):
    cpu = _model(kind, form, torch.float64)
    gpu = copy.deepcopy(cpu).to(device)
    _train(cpu, kind, form, 10)
    with as_accelerator():
        _train(gpu, kind, form, 10)
    assert_same_state(gpu.cpu(), cpu, atol=1e-8)


@pytest.mark.parametrize(("kind", "form"), [*SETUPS, *[(kind, "identity") for kind in STOCK]])
def test_the_constraint_holds_under_tf32(kind, form, device, request):
    model = _model(kind, form).to(device)
    try:
        torch.set_float32_matmul_precision("high")
        with as_accelerator():
            optimizer = optimizer_for(model, kind)
            for _ in range(request.config.getoption("--steps")):
                _pull(model)
                optimizer.step()
    finally:
        torch.set_float32_matmul_precision("highest")
    testing.assert_feasible(model)


@pytest.mark.parametrize("kind", OURS)
def test_a_step_never_waits(kind, device):
    model = _model(kind, "identity").to(device)
    optimizer = _train(model, kind, "identity", 2)
    with _never_waiting(device):
        optimizer.step()
    testing.assert_feasible(model)


@pytest.mark.filterwarnings("ignore:a step strayed")
@pytest.mark.parametrize("kind", [OURS[0], STOCK[0]])
def test_a_dead_filter_is_brought_back(kind, device):
    model = _model(kind, "identity").to(device)
    optimizer = _train(model, kind, "identity", 1)
    with torch.no_grad(), as_accelerator():
        model[1].weight[3] = 0
        optimizer.step()
    assert gram_error(matrix(model[1].weight.cpu())) < 1e-5


@pytest.mark.parametrize(("n", "p"), [(2000, 4), (100_000, 8), (5760, 640)])
def test_long_smooth_columns(n, p, device):
    waves = torch.cos(torch.pi * (torch.arange(n)[:, None] + 0.5) * torch.arange(p) / n).double()
    start = (waves / waves.norm(dim=0)).float().to(device)
    x = geoopt.ManifoldParameter(start.clone(), manifold=gs.GeneralizedStiefel())
    optimizer, x.grad = gs.optim.CayleySGD([x]), -start
    for _ in range(3):
        with as_accelerator():
            optimizer.step()
        assert gram_error(x.cpu()) < 1e-5


def test_a_graph_capture_is_refused(device):
    if device.type != "cuda":
        pytest.skip("only CUDA has graphs")
    optimizer = _train(_model(OURS[1], "identity").to(device), OURS[1], "identity", 1)
    with (
        pytest.raises(RuntimeError, match="not capturable"),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
    ):
        optimizer.step()


@pytest.mark.parametrize("kind", OURS)
def test_a_captured_step_replays_under_a_scheduler(kind, device):
    if device.type != "cuda":
        pytest.skip("only CUDA has graphs")
    model = _model(kind, "identity").to(device)
    twin, lr = copy.deepcopy(model), torch.tensor(0.05, device=device)
    optimizer, twins = kind(model.parameters(), lr, capturable=True), kind(twin.parameters(), 0.05)
    for pair in zip(model.parameters(), twin.parameters(), strict=True):
        pair[0].grad = pair[1].grad = torch.randn_like(pair[0]) / 100
    start = copy.deepcopy(model)
    optimizer.step(), twins.step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        optimizer.step()
    for rate in (0.04, 0.0, 0.01):
        lr.fill_(rate)
        twins.param_groups[0]["lr"] = rate
        graph.replay(), twins.step()
    testing.assert_feasible(model)
    for ours, eager, first in zip(*(m.parameters() for m in (model, twin, start)), strict=True):
        assert (ours - eager).norm() < 0.05 * (eager - first).norm()


@pytest.mark.parametrize("kind", [gs.GeneralizedStiefel, gs.GeneralizedGrassmann])
def test_the_axioms_on_seeded_points(kind, device):
    manifold = kind(spd(12)).to(device)
    testing.check_manifold(manifold, (2, 12, 4), steps=30)
    first, second = (sampling.point(manifold, (12, 4), torch.float64, 7) for _ in range(2))
    assert torch.equal(first, second)
