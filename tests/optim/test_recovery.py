"""Points put far from the manifold, gradients beyond reason, and writes behind our back."""

import copy
import warnings

import pytest
import torch
from torch import nn

import gen_stiefel as gs
from tests.support import (
    LEARNABLE,
    OURS,
    STOCK,
    assert_same_state,
    constrained_cnn,
    factor_of,
    gram_error,
    loss_at,
    manifold_for,
    matrix,
    optimizer_for,
    snapshot,
    spd,
    train,
)

import geoopt

pytestmark = [
    pytest.mark.usefixtures("either_switch"),
    pytest.mark.filterwarnings("ignore:a step strayed"),
]


def _dead(weight):
    weight.normal_(0, 0.03)[3] = 0


def _duplicate(weight):
    weight.normal_(0, 0.03)[3] = weight[4]


SPOILERS = {
    "reset": lambda weight: nn.init.kaiming_uniform_(weight, 5**0.5),
    "zeros": torch.Tensor.zero_,
    "dead": _dead,
    "duplicate": _duplicate,
    "large": lambda weight: weight.mul_(50),
    "huge": lambda weight: weight.mul_(1e12),
    "nudged": lambda weight: weight.mul_(1.02),
}


def _error(layer, kind):
    filters = matrix(layer.weight)
    return gram_error(filters if manifold_for(kind) == "stiefel" else filters.T.unsqueeze(-1))


def _step(layer, optimizer, starve=False):
    layer.weight.grad = torch.randn_like(layer.weight) / 100
    if starve:  # as a dead filter is, behind a ReLU
        layer.weight.grad[3] = 0
    optimizer.step()
    assert layer.weight.isfinite().all()


@pytest.mark.parametrize("kind", [*OURS, STOCK[0]])
@pytest.mark.parametrize("spoil", SPOILERS)
@pytest.mark.parametrize("shape", [(16, 64, 3), (64, 64, 1)])
def test_the_next_step_brings_a_point_back(kind, spoil, shape):
    if kind in STOCK and spoil == "huge":
        pytest.skip("geoopt's own momentum overflows")
    layer = nn.Conv2d(*shape if manifold_for(kind) == "stiefel" else (16, 64, 3), bias=False)
    gs.constrain(layer, manifold_for(kind))
    optimizer = optimizer_for(layer, kind)
    _step(layer, optimizer)
    with torch.no_grad():
        SPOILERS[spoil](layer.weight)
    for _ in range(2):
        _step(layer, optimizer, starve=True)
        assert _error(layer, kind) < 1e-5


@pytest.mark.parametrize("kind", OURS)
@pytest.mark.parametrize("spoil", SPOILERS)
def test_a_write_that_leaves_no_trace_is_mended_within_two_steps(kind, spoil):
    layer = nn.Conv2d(16, 64, 3, bias=False)
    gs.constrain(layer, manifold_for(kind))
    optimizer, is_frame = optimizer_for(layer, kind), manifold_for(kind) == "stiefel"
    _step(layer, optimizer)
    SPOILERS[spoil](layer.weight.data)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(2):
            _step(layer, optimizer, starve=is_frame)
    assert _error(layer, kind) < 1e-5
    assert any("strayed" in str(w.message) for w in caught) == (is_frame and spoil != "nudged")


@pytest.mark.parametrize("kind", OURS)
@pytest.mark.parametrize("size", [1e18, 1e30, 5e37])
@pytest.mark.parametrize("form", ["identity", "kronecker"])
def test_a_huge_gradient_gives_the_step_of_a_large_one(kind, size, form):
    layer = nn.Conv2d(16, 32, 3, bias=False)
    is_frame = manifold_for(kind) == "stiefel"
    gs.constrain(layer, manifold_for(kind), overlap=form if is_frame else "identity")
    twin, gradient = copy.deepcopy(layer), torch.randn_like(layer.weight)
    for model, scale in ((layer, size), (twin, 1e6)):
        optimizer = optimizer_for(model, kind, 1e-3 if is_frame and form != "identity" else None)
        model.weight.grad = scale * gradient
        optimizer.step()
        assert all(
            t.isfinite().all()
            for s in optimizer.state.values()
            for t in s.values()
            if torch.is_tensor(t)
        )
    assert_same_state(layer, twin, atol=1e-5)


@pytest.mark.parametrize("manifold", [gs.GeneralizedStiefel(), gs.Sphere()])
def test_a_huge_gradient_under_geoopt(manifold):
    x = geoopt.ManifoldParameter(manifold.random(40, 4))
    optimizer = geoopt.optim.RiemannianSGD([x], 0.1, momentum=0.9)
    for _ in range(3):
        x.grad = 1e20 * torch.randn_like(x)
        optimizer.step()
        assert manifold.check_point_on_manifold(x)


@pytest.mark.parametrize("kind", OURS[:2])
@pytest.mark.parametrize("size", [1e3, 1e6, 1e18])
@pytest.mark.parametrize("shape", [(200, 40), (40, 40), (40, 4)])
def test_a_huge_gradient_that_is_all_normal(kind, size, shape):
    x = geoopt.ManifoldParameter(gs.GeneralizedStiefel().random(shape))
    optimizer, symmetric = kind([x]), spd(shape[1], dtype=torch.float32)
    for _ in range(20):
        x.grad = size * x.detach() @ symmetric
        optimizer.step()
        assert gram_error(x) < 1e-5


@pytest.mark.parametrize("form", LEARNABLE)
def test_a_bad_batch_fails_one_step_and_changes_nothing(form):
    model = constrained_cnn(overlap=form)
    twin = copy.deepcopy(model)
    optimizer, twins = (optimizer_for(m, gs.optim.CayleyAdam, 0.01) for m in (model, twin))
    train(model, optimizer, 2)
    before, state = snapshot(model), copy.deepcopy(optimizer.state_dict())
    (loss_at(model, 0) * torch.nan).backward()
    with pytest.raises(FloatingPointError, match="Nothing was changed"):
        optimizer.step()
    assert_same_state(model, before)
    torch.testing.assert_close(optimizer.state_dict()["state"], state["state"], atol=0, rtol=0)
    train(model, optimizer, [2, 3])
    train(twin, twins, 4)
    assert_same_state(model, twin)


@pytest.mark.parametrize("form", LEARNABLE)
@pytest.mark.parametrize("overlap_lr", [None, 0.01])
def test_a_write_through_data_leaves_no_stale_factor(form, overlap_lr):
    model = constrained_cnn(overlap=form)
    saved = copy.deepcopy(model)
    train(model, optimizer_for(model, overlap_lr=0.05), 5)
    optimizer = gs.optim.CayleySGD(gs.param_groups(model, 0.1, overlap_lr=overlap_lr), momentum=0)
    train(model, optimizer, 1)
    for mine, theirs in zip(model.parameters(), saved.parameters(), strict=True):
        mine.data.copy_(theirs)
    train(model, optimizer, 1)
    r = factor_of(model[3])
    assert gram_error(matrix(model[3].weight), r.T @ r) < 1e-5
    if overlap_lr is None:
        train(saved, gs.optim.CayleySGD(gs.param_groups(saved, 0.1), momentum=0), 1)
        assert_same_state(model, saved, atol=1e-6)


def test_a_write_that_keeps_every_sum_is_seen():
    ring = 3 * torch.eye(5) + torch.eye(5).roll(1, 0) + torch.eye(5).roll(-1, 0)
    star = 3 * torch.eye(5) + torch.eye(5).roll(2, 0) + torch.eye(5).roll(-2, 0)
    x = geoopt.ManifoldParameter(gs.GeneralizedStiefel(ring).random(5, 2))
    optimizer, x.grad = gs.optim.CayleySGD([x]), torch.randn(5, 2)
    optimizer.step()
    assert x.manifold.constraint_error(x) < 1e-5
    x.manifold.state_dict(keep_vars=True)["overlap.fixed_dense_matrix"].data.copy_(star)
    assert x.manifold.constraint_error(x).item() == pytest.approx(gram_error(x, star.double()))
    optimizer.step()
    assert gram_error(x, star.double()) < 1e-5
