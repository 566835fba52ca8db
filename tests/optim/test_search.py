"""Learning the overlap, against autograd through the paper's equation 4."""

import copy

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler as schedules

import gen_stiefel as gs
from benchmarks.workloads import workloads
from tests import reference
from tests.support import (
    LEARNABLE,
    Operations,
    assert_same_state,
    constrained_cnn,
    factor_of,
    gram_error,
    loss_at,
    matrix,
    optimizer_for,
    snapshot,
    spd,
    train,
)

import geoopt

pytestmark = pytest.mark.usefixtures("either_switch")
every_form = pytest.mark.parametrize("form", LEARNABLE)
RULES = {gs.optim.CayleySGD: reference.cayley_sgd, gs.optim.CayleyAdam: reference.cayley_adam}
RULES[gs.optim.CayleyMuon] = reference.cayley_muon


def _follow(form, kind, search_steps=None, dtype=torch.float64, layout=None, size=2, **penalty):
    channels = 12 // size**2
    layer = nn.Conv2d(channels, 4, size, bias=False, dtype=dtype).to(memory_format=layout)
    gs.constrain(layer, overlap=form)
    a, target = spd(12, dtype=dtype), torch.randn(12, 4, dtype=dtype)

    def loss_of(x):
        return ((x - target).conj() * (a @ x)).real.sum() / 10

    options = {f"overlap_{name}": value for name, value in penalty.items()}
    optimizer = kind(gs.param_groups(layer, 0.1, overlap_lr=0.01, **options))
    scheduler = search_steps and gs.optim.SearchThenTrain(optimizer, search_steps)
    start = matrix(layer.weight).detach().clone()
    oracle = reference.Search(start, form, channels, RULES[kind], 0.1, **penalty)
    for step in range(20):
        optimizer.zero_grad()
        loss_of(matrix(layer.weight)).backward()
        optimizer.step()
        if scheduler:
            scheduler.step()
            oracle.step(loss_of, 0.01 * (step < search_steps), moves_kernels=step >= search_steps)
        else:
            oracle.step(loss_of, 0.01, moves_kernels=True)
        torch.testing.assert_close(factor_of(layer), oracle.r(), atol=1e-8, rtol=0)
        torch.testing.assert_close(matrix(layer.weight), oracle.x(), atol=1e-8, rtol=0)
    assert (factor_of(layer) - torch.eye(12)).abs().max() > 0.01


@every_form
@pytest.mark.parametrize("kind", RULES)
@pytest.mark.parametrize("search_steps", [None, 8])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_both_schedules_follow_autograd(form, kind, search_steps, layout):
    _follow(form, kind, search_steps, layout=layout)


@every_form
@pytest.mark.parametrize("power", [2.0, 3.5])
def test_the_regulariser_follows_autograd(form, power):
    _follow(form, gs.optim.CayleySGD, penalty=0.5, power=power)


@every_form
def test_complex_kernels_follow_autograd(form):
    _follow(form, gs.optim.CayleySGD, dtype=torch.complex128, penalty=0.5)


@pytest.mark.parametrize("search_steps", [None, 8])
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_a_pointwise_convolution_follows_autograd(search_steps, dtype):
    _follow("kronecker", gs.optim.CayleySGD, search_steps, dtype, size=1, penalty=0.5)


@every_form
@pytest.mark.parametrize("lr", [0, 0.05])
def test_the_constraint_holds_through_thousands_of_search_steps(form, lr):
    layer = nn.Conv2d(4, 6, 3, bias=False)
    gs.constrain(layer, overlap=form)
    optimizer = gs.optim.CayleySGD(gs.param_groups(layer, lr, overlap_lr=2e-3))
    target = layer.weight.detach() * torch.linspace(0.4, 1.6, 4).view(4, 1, 1)
    conditions = []
    for _ in range(200):
        for _ in range(10):
            layer.weight.grad = layer.weight.detach() - target + torch.randn_like(target) / 100
            optimizer.step()
        r = factor_of(layer)
        assert gram_error(matrix(layer.weight), r.T @ r) < 1e-5
        conditions.append(torch.linalg.cond(r) ** 2)
    assert 3 < max(conditions) <= 100


@every_form
def test_after_the_search_moments_are_freed_and_nothing_is_factored_again(form):
    model = constrained_cnn(overlap=form)
    optimizer = optimizer_for(model, overlap_lr=1e-2)
    scheduler = gs.optim.SearchThenTrain(optimizer, 3)
    states = [optimizer.state[model[index].weight] for index in (0, 3, 5)]
    train(model, optimizer, 3, scheduler)
    assert all(state["search"]["exp_avg_0"].any() for state in states)
    learned = factor_of(model[3])
    train(model, optimizer, 1, scheduler)
    with Operations() as operations:
        train(model, optimizer, 2, scheduler)
    assert not any(state["search"] for state in states)
    assert not [name for name in operations.names if "linalg_inv" in name or "lu_factor" in name]

    before = loss_at(model, 0)
    train(model, optimizer_for(model, geoopt.optim.RiemannianAdam), [0] * 10)
    assert loss_at(model, 0) < before
    assert torch.equal(factor_of(model[3]), learned)
    assert gram_error(matrix(model[3].weight), learned.T @ learned) < 1e-5


@pytest.mark.parametrize("search_steps", [0, 2, 3, 5])
@pytest.mark.parametrize(
    "decay",
    [
        lambda o: schedules.MultiStepLR(o, [3, 6], 0.2),
        lambda o: schedules.CosineAnnealingLR(o, 9),
        lambda o: schedules.CosineAnnealingLR(o, 9, eta_min=5e-3),
        lambda o: schedules.CosineAnnealingWarmRestarts(o, 4, eta_min=5e-4),
        lambda o: schedules.LinearLR(o, 0.1, total_iters=4),
        lambda o: schedules.LambdaLR(o, lambda step: step / 9),
    ],
)
def test_the_schedule_composes_with_decay(search_steps, decay):
    model = constrained_cnn(overlap="diagonal")
    optimizer, plain = (optimizer_for(model, overlap_lr=1e-3) for _ in range(2))
    chain = [decay(optimizer), gs.optim.SearchThenTrain(optimizer, search_steps)]
    schedulers = [schedules.ChainedScheduler(chain), decay(plain)]
    for step in range(9):
        expected = {group["name"]: group["lr"] for group in plain.param_groups}
        expected["manifold" if step < search_steps else "overlap"] = 0
        assert {g["name"]: g["lr"] for g in optimizer.param_groups} == pytest.approx(expected)
        for stepped in (optimizer, plain, *schedulers):
            stepped.step()


@every_form
@pytest.mark.parametrize("cause", ["non-finite", "singular"])
def test_a_broken_overlap_is_named_before_any_weight_changes(form, cause):
    model = constrained_cnn(overlap=form, dtype=torch.float64)
    optimizer = optimizer_for(model, overlap_lr=1.0 if cause == "singular" else 1e-3)
    for param in model.parameters():
        param.grad = torch.zeros_like(param) if param.requires_grad else None
    model[7].weight.grad.fill_(1)
    # Adam's first step is ±lr, so this gradient takes one diagonal entry of R from 1 to 0.
    with torch.no_grad():
        model[5].weight.copy_(torch.eye(4, 36).view(4, 4, 3, 3))
    model[5].weight.grad[0, 0, 0, 0] = -1e12 if cause == "singular" else torch.nan
    before = snapshot(model)
    with pytest.raises(FloatingPointError, match="layer '5'"):
        optimizer.step()
    assert_same_state(model, before)


@every_form
def test_condition_and_matrix_of_a_learned_overlap(form):
    model = constrained_cnn(overlap=form, dtype=torch.float64)
    assert gs.overlap_condition(model) == pytest.approx({"0": 1, "3": 1, "5": 1})
    train(model, optimizer_for(model, overlap_lr=0.02), 10)
    r = factor_of(model[3])
    torch.testing.assert_close(gs.overlap_matrix(model[3]), r.T @ r)
    assert gs.overlap_condition(model)["3"] == pytest.approx(torch.linalg.cond(r.T @ r).item())


@pytest.mark.parametrize(("n", "tolerance"), [(40, 1e-9), (1100, 0.05)])
def test_the_condition_of_a_given_overlap(n, tolerance):
    layer = nn.Linear(n, 2, dtype=torch.float64)
    gs.constrain(layer, overlap=spd(n, 50))
    assert 50 * (1 - tolerance) < gs.overlap_condition(layer)[""] < 50 * (1 + 1e-9)


def test_kronecker_overlaps_of_wrn_28_10_take_under_50_mb_with_their_moments(monkeypatch):
    monkeypatch.setattr(gs.GeneralizedStiefel, "projx", lambda self, x: x)  # which takes seconds
    model = workloads()["WRN-28-10"].plain_model("cpu")
    gs.constrain(model, overlap="kronecker")
    optimizer = gs.optim.CayleySGD(gs.param_groups(model, 0, overlap_lr=0))
    for layer in model:
        layer.weight.grad = torch.empty_like(layer.weight)
    optimizer.step()
    moments = [own["search"].values() for own in optimizer.state_dict()["state"].values()]
    size = sum(factor.nbytes for factor in optimizer.param_groups[1]["params"])
    assert 3 * size <= size + sum(moment.nbytes for own in moments for moment in own) < 50e6


@every_form
def test_a_layer_without_a_gradient_keeps_its_overlap(form):
    model = constrained_cnn(overlap=form)
    optimizer, frozen = optimizer_for(model, overlap_lr=0.01), copy.deepcopy(model[3])
    model[3].requires_grad_(False)
    train(model, optimizer, 3)
    assert_same_state(model[3], frozen)


def test_an_overlap_that_would_not_be_learned_is_refused():
    model = constrained_cnn(overlap="kronecker")
    groups = gs.param_groups(model, 0.1, overlap_lr=1e-3)
    with pytest.raises(ValueError, match="kernels are in the same"):
        gs.optim.CayleySGD(groups[1:]).step()
    with pytest.raises(TypeError, match="cannot learn an overlap"):
        geoopt.optim.RiemannianAdam(groups).step()
    with pytest.raises(ValueError, match="no learnable overlap"):
        gs.param_groups(constrained_cnn(), 0.1, overlap_lr=1e-3)
    with pytest.raises(ValueError, match="overlap_lr"):
        gs.optim.SearchThenTrain(optimizer_for(model), 5)
