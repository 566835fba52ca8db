"""Plain parameters beside the points: their rate and their decay. And points of both kinds."""

import copy

import pytest
import torch
from torch.optim.lr_scheduler import ExponentialLR, OneCycleLR, ReduceLROnPlateau

import gen_stiefel as gs
from tests.support import OURS, assert_same_state, cnn, constrained_cnn, manifold_for, train

ADAMS = [kind for kind in OURS if "SGD" not in kind.__name__]


def _own_group(model):
    plain = [param for param in model.parameters() if not hasattr(param, "manifold")]
    points = [param for param in model.parameters() if hasattr(param, "manifold")]
    return [{"params": points}, {"params": plain, "lr": 0.03}]


@pytest.mark.parametrize("kind", ADAMS)
@pytest.mark.parametrize(
    ("params", "options", "rate"),
    [
        (torch.nn.Module.parameters, {}, 1e-3),
        (torch.nn.Module.parameters, {"lr": 0.3}, 1e-3),
        (torch.nn.Module.parameters, {"lr": 1e-4}, 1e-4),
        (torch.nn.Module.parameters, {"euclidean_lr": 0.02}, 0.02),
        (lambda model: [{"params": [param]} for param in model.parameters()], {"lr": 0.3}, 1e-3),
        (lambda model: gs.param_groups(model, 0.3), {}, 1e-3),
        (lambda model: gs.param_groups(model, 0.3, euclidean_lr=0.3), {}, 0.3),
        (_own_group, {}, 0.03),
    ],
)
def test_plain_parameters_get_a_rate_that_suits_adamw_and_follows_a_scheduler(
    kind, params, options, rate
):
    model = constrained_cnn(manifold_for(kind))
    twin = copy.deepcopy(model[7])
    shared = {"betas": (0.8, 0.9), "weight_decay": 0.1}
    ours = kind(params(model), **options, **shared, decoupled_weight_decay=True)
    theirs = torch.optim.AdamW([twin.weight], rate, **shared)
    for optimizer, layer in ((ours, model[7]), (theirs, twin)):
        scheduler = ExponentialLR(optimizer, 0.5)
        for step in range(3):
            layer.weight.grad = torch.linspace(-1, step, 108).view(3, 36)
            optimizer.step()
            scheduler.step()
    torch.testing.assert_close(model[7].weight, twin.weight, atol=1e-8, rtol=0)


@pytest.mark.parametrize("version", [1, 2])
def test_a_loaded_state_keeps_its_rates(version):
    model = constrained_cnn()
    twin = copy.deepcopy(model)
    saved = gs.optim.CayleyAdam(twin.parameters(), euclidean_lr=0.1)
    state, loaded = saved.state_dict(), gs.optim.CayleyAdam(model.parameters())
    if version == 1:  # which moved every parameter of a group at the group's rate
        (group,) = state["param_groups"]
        del group["euclidean_scale"], group["decoupled_weight_decay"]
        group["format_version"] = 1
    loaded.load_state_dict(state)
    train(model, loaded, 2)
    train(twin, saved, 2)
    assert_same_state(model, twin)


def test_sgd_decouples_its_decay_when_a_group_says_so():
    model = constrained_cnn()
    group = {"params": model.parameters(), "weight_decay": 0.5, "decoupled_weight_decay": True}
    optimizer, before = gs.optim.CayleySGD([group], 0.1), model[7].weight.detach().clone()
    model[7].weight.grad = torch.zeros_like(before)
    for _ in range(2):
        optimizer.step()
    torch.testing.assert_close(model[7].weight, 0.95**2 * before)


@pytest.mark.parametrize("rule", ["SGD", "Adam", "Muon"])
@pytest.mark.parametrize("name", ["Cayley", "Grassmann"])
def test_one_optimizer_moves_both_kinds_of_point_as_two_would(rule, name):
    model = cnn()
    gs.constrain(model, weights="[03].*", overlap="kronecker")
    gs.constrain(model, "sphere", weights="[57].*")
    twin, rates = copy.deepcopy(model), {"lr": 0.1, "sphere_lr": 0.3, "overlap_lr": 0.01}
    one = getattr(gs.optim, name + rule)(gs.param_groups(model, **rates)[:3])
    frames, spheres, overlaps, _ = gs.param_groups(twin, **rates)
    two = [
        getattr(gs.optim, "Cayley" + rule)([frames, overlaps]),
        getattr(gs.optim, "Grassmann" + rule)([spheres]),
    ]
    for _ in range(3):
        for mine, theirs in zip(model.parameters(), twin.parameters(), strict=True):
            mine.grad = theirs.grad = torch.randn_like(mine) if mine.requires_grad else None
        for optimizer in (one, *two):
            optimizer.step()
    assert_same_state(model, twin)
    assert gs.constraint_error(model) < 1e-5


@pytest.mark.parametrize("groups", [torch.nn.Module.parameters, lambda m: gs.param_groups(m, 0.06)])
@pytest.mark.parametrize("story", ["built before constrain", "one cycle", "warm-up by hand"])
def test_both_rates_are_right_however_the_optimizer_came_by_them(groups, story):
    model = cnn() if story == "built before constrain" else constrained_cnn()
    optimizer = gs.optim.CayleyMuon(groups(model), lr=0 if story == "warm-up by hand" else 0.06)
    if story == "built before constrain":
        gs.constrain(model)
    if story == "one cycle":
        OneCycleLR(
            optimizer,
            [group["lr"] for group in optimizer.param_groups],
            total_steps=9,
            div_factor=1,
        )
    for group in optimizer.param_groups:
        group["lr"] = group["lr"] or 0.06
    before = copy.deepcopy(model)
    train(model, optimizer, 1)
    assert (model[7].bias - before[7].bias).abs().max().item() == pytest.approx(1e-3, rel=1e-3)
    turn = torch.linalg.matrix_norm((model[3].weight - before[3].weight).flatten(1), 2)
    assert 0.04 < turn < 0.08


def test_a_plain_rate_that_could_never_apply_is_refused():
    with pytest.raises(ValueError, match="a group and an lr of their own"):
        gs.optim.CayleyAdam(constrained_cnn().parameters(), lr=0, euclidean_lr=0.1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.filterwarnings("ignore:.*holds no constrained")
def test_plain_parameters_in_half_precision_follow_float32_adamw(dtype):
    half, full = (torch.nn.Parameter(torch.ones(3, dtype=kind)) for kind in (dtype, torch.float32))
    half.grad = torch.tensor([1e-4, 0, -1], dtype=dtype)
    full.grad = half.grad.float()
    for optimizer in (gs.optim.CayleyMuon([half], 1e-4), torch.optim.Adam([full], 1e-4)):
        for _ in range(200):  # each step is below the resolution
            optimizer.step()
    assert torch.equal(half, full.to(dtype))


def test_adam_takes_a_plain_parameters_sparse_gradient():
    model = torch.nn.Sequential(torch.nn.Embedding(5, 4, sparse=True), torch.nn.Linear(4, 2))
    gs.constrain(model[1])
    before = model[0].weight.detach().clone()
    model(torch.tensor([3])).sum().backward()
    gs.optim.CayleyMuon(model.parameters()).step()
    assert (model[0].weight != before).any(1).tolist() == [False, False, False, True, False]


def _first_step(model, optimizer):
    """Adam's first step moves each entry by its rate."""
    before = model[7].weight.detach().clone()
    train(model, optimizer, 1)
    return (model[7].weight - before).abs().max().item()


@pytest.mark.parametrize("kind", ADAMS)
@pytest.mark.parametrize("groups", [_own_group, lambda model: gs.param_groups(model, 0.06)])
@pytest.mark.parametrize("setter", ["hand", "one cycle"])
def test_a_plain_group_moves_at_its_own_lr(kind, groups, setter):
    model = constrained_cnn(manifold_for(kind))
    optimizer = kind(groups(model))
    rates = [0.06] + [0.004] * (len(optimizer.param_groups) - 1)
    if setter == "one cycle":
        OneCycleLR(optimizer, rates, total_steps=9, div_factor=1)
    for group, rate in zip(optimizer.param_groups, rates, strict=True):
        group["lr"] = rate if setter == "hand" else group["lr"]
    assert _first_step(model, optimizer) == pytest.approx(0.004, rel=1e-3)


@pytest.mark.parametrize("euclidean_lr", [None, 0.005])
def test_a_warm_up_from_a_tiny_rate_ends_at_the_plain_rate_and_decays_from_there(euclidean_lr):
    model = constrained_cnn()
    optimizer = gs.optim.CayleyMuon(model.parameters(), 1e-6, euclidean_lr=euclidean_lr)
    for lr in (0.06, 0.03):
        optimizer.param_groups[0]["lr"] = lr
        optimizer.state.clear()
        expected = (euclidean_lr or 1e-3) * lr / 0.06
        assert _first_step(model, optimizer) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("kind", ADAMS)
def test_an_optimizer_without_points_still_gives_the_plain_rate(kind):
    model = constrained_cnn()
    with pytest.warns(UserWarning, match="holds no constrained"):
        rate = _first_step(model, kind(model[7].parameters(), 0.06))
    assert rate == pytest.approx(1e-3, rel=1e-3)


def test_a_tensor_rate_is_halved_once():
    optimizer = gs.optim.CayleySGD(gs.param_groups(constrained_cnn(), torch.tensor(0.06)))
    scheduler = ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
    scheduler.step(1.0), scheduler.step(1.0)
    assert [float(group["lr"]) for group in optimizer.param_groups] == pytest.approx([0.03] * 3)


def test_one_cycle_moves_the_points_momentum_and_the_plain_beta():
    model = constrained_cnn()
    twin = copy.deepcopy(model)
    optimizer, twins = (gs.optim.CayleyMuon(m.parameters()) for m in (model, twin))
    scheduler = OneCycleLR(optimizer, 0.06, total_steps=6)
    for step in range(5):
        (group,) = optimizer.param_groups
        settings = {"lr": group["lr"], "betas": group["betas"], "momentum": group["betas"][0]}
        twins.param_groups[0].update(settings)
        train(model, optimizer, [step], scheduler)
        train(twin, twins, [step])
    assert_same_state(model, twin)
