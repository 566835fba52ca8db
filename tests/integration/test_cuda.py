"""The same results on a GPU, with no waiting and with TF32 on. They skip without one."""

import copy

import pytest
import torch
from torch import nn

import gen_stiefel as gs
from gen_stiefel import testing
from tests.support import (
    LEARNABLE,
    OURS,
    STOCK,
    assert_same_state,
    manifold_for,
    optimizer_for,
    spd,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def _model(kind, form, dtype):
    model = nn.Sequential(*(nn.Conv2d(32, 64, 3, dtype=dtype) for _ in range(3)))
    gs.constrain(model, manifold_for(kind), overlap=form)
    return model


def _pull(model):
    """Set gradients with a steady normal part."""
    for param in model.parameters():
        param.grad = param.detach() + param.detach().cos() / 10 if param.requires_grad else None


@pytest.mark.parametrize(
    ("kind", "form"), [*[(k, "identity") for k in OURS], *[(OURS[0], f) for f in LEARNABLE]]
)
def test_a_gpu_follows_the_cpu(kind, form):
    cpu = _model(kind, form, torch.float64)
    gpu = copy.deepcopy(cpu).cuda()
    for model in (cpu, gpu):
        optimizer = optimizer_for(model, kind, None if form == "identity" else 1e-3)
        for _ in range(10):
            _pull(model)
            optimizer.step()
    assert_same_state(gpu.cpu(), cpu, atol=1e-8)


@pytest.mark.parametrize(
    ("kind", "form"), [*[(k, "identity") for k in OURS + STOCK], *[(OURS[0], f) for f in LEARNABLE]]
)
def test_steps_never_wait_and_keep_the_constraint_under_tf32(kind, form):
    model = _model(kind, form, torch.float32).cuda()
    optimizer = optimizer_for(model, kind)
    try:
        torch.set_float32_matmul_precision("high")
        for step in range(1000):
            _pull(model)
            torch.cuda.set_sync_debug_mode("error" if step else "default")
            optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
        torch.set_float32_matmul_precision("highest")
    testing.assert_feasible(model)


@pytest.mark.parametrize("kind", [gs.GeneralizedStiefel, gs.GeneralizedGrassmann])
def test_the_axioms(kind):
    testing.check_manifold(kind(spd(12)).cuda(), (2, 12, 4))
