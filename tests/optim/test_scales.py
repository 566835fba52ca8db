"""A fixed radius and learned gains."""

import copy

import numpy as np
import pytest
import torch
from scipy.optimize import nnls
from torch import nn

import gen_stiefel as gs
from gen_stiefel.optim import CayleyAdam, CayleyMuon, CayleySGD

SHAPES = {"wide": (12, 5), "square": (6, 6), "tall": (8, 20)}
each_shape = pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
each_manifold = pytest.mark.parametrize("manifold", ["sphere", "stiefel"])


def constrained(shape, manifold, dtype=torch.float64, **options):
    torch.manual_seed(0)
    layer = nn.Linear(*shape, bias=False, dtype=dtype)
    gs.constrain(layer, manifold, weights="*", **options)
    return layer


def train(layer, optimizer, steps, first=0):
    for step in range(first, first + steps):
        noise = torch.randn(layer.weight.shape, generator=torch.Generator().manual_seed(step))
        layer.weight.grad = noise.to(layer.weight)
        optimizer.step()


def distance_from_scaled_frames(weight):
    """The least ‖Wᵀ·diag(h)·W − I‖ over h ≥ 0 if W is tall, and else its filters' worst cosine."""
    w = weight.detach().double().numpy()
    if len(w) > w.shape[1]:
        outer = np.einsum("ki,kj->ijk", w, w).reshape(-1, len(w))
        return nnls(outer, np.eye(w.shape[1]).ravel())[1]
    w = w / np.linalg.norm(w, axis=1, keepdims=True)
    return np.abs(w @ w.T - np.eye(len(w))).max()


@each_shape
@each_manifold
@pytest.mark.parametrize("make", [CayleyMuon, CayleySGD, CayleyAdam])
def test_a_radius_trains_as_a_unit_point_times_that_radius(shape, manifold, make):
    scaled, unit = constrained(shape, manifold, radius=0.3), constrained(shape, manifold)
    x = torch.randn(7, shape[0], dtype=torch.float64)
    for layer, factor in ((scaled, 1), (unit, 0.3)):
        optimizer = make(layer.parameters())
        for _ in range(10):
            optimizer.zero_grad()
            (factor * layer(x)).sin().sum().backward()
            optimizer.step()
    torch.testing.assert_close(scaled.weight, 0.3 * unit.weight, rtol=0, atol=1e-10)
    assert gs.constraint_error(scaled) < 1e-12


@each_shape
@each_manifold
def test_gains_train_as_explicit_ones_under_adam(shape, manifold):
    layer, unit = constrained(shape, manifold, gains=True, radius=0.5), constrained(shape, manifold)
    gains = nn.Parameter(torch.full((shape[1], 1), 0.5, dtype=torch.float64))
    ours = CayleyMuon([{"params": layer.parameters(), "gain_scale": 2.0}], 0.05)
    theirs = [CayleyMuon(unit.parameters(), 0.05), torch.optim.Adam([gains], 0.1)]
    target = torch.randn(shape[::-1], dtype=torch.float64)
    for _ in range(15):
        for optimizers, weight in (([ours], layer.weight), (theirs, gains * unit.weight)):
            (weight - target).sin().sum().backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    torch.testing.assert_close(layer.weight, gains * unit.weight, rtol=0, atol=1e-8)


@each_shape
def test_the_error_is_that_of_the_filters_over_their_gains(shape):
    layer = constrained(shape, "stiefel", torch.float32, gains=True)
    train(layer, CayleyMuon(layer.parameters()), 100)
    assert distance_from_scaled_frames(layer.weight) < 1e-5
    assert gs.constraint_error(layer) < 1e-5
    with torch.no_grad():
        layer.weight += 0.05 * torch.randn_like(layer.weight)
    assert gs.constraint_error(layer) > 0.01
    assert distance_from_scaled_frames(gs.project_(layer).weight) < 1e-5


@each_shape
@each_manifold
def test_gains_start_at_the_scale_of_the_weight(shape, manifold):
    torch.manual_seed(0)
    before = nn.Linear(*shape, bias=False, dtype=torch.float64).weight
    after = constrained(shape, manifold, gains=True).weight
    assert after.norm().item() == pytest.approx(before.norm().item())
    assert torch.equal(after, before) == (manifold == "sphere")


@each_shape
@each_manifold
def test_a_layer_that_starts_at_zero_reaches_a_target(shape, manifold):
    layer = constrained(shape, manifold, torch.float32, gains=True, radius=0)
    assert not layer.weight.any()
    assert gs.constraint_error(layer) == 0
    target = torch.rand(shape[1], 1).add(0.5) * nn.init.orthogonal_(torch.empty(shape[::-1]))
    optimizer, state = CayleyMuon(layer.parameters(), 0.1), torch.get_rng_state()
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 600)
    for _ in range(600):
        layer.weight.grad = layer.weight.detach() - target
        optimizer.step()
        schedule.step()
    assert (layer.weight - target).norm() < 0.02 * target.norm()
    assert torch.equal(state, torch.get_rng_state())


@each_shape
@each_manifold
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("through_data", [False, True])
def test_no_step_undoes_the_scaling_of_filters(shape, manifold, dtype, through_data):
    layer = constrained(shape, manifold, dtype, gains=True)
    optimizer = CayleyMuon(layer.parameters())
    train(layer, optimizer, 5)
    with torch.no_grad():
        (layer.weight.data if through_data else layer.weight)[:2] *= 0.3  # as QK-clip does
    clipped = layer.weight.detach().clone()
    optimizer.param_groups[0]["lr"] = 1e-7
    train(layer, optimizer, 2)
    torch.testing.assert_close(layer.weight, clipped, rtol=0, atol=torch.finfo(dtype).eps + 1e-5)


@each_shape
@each_manifold
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("options", [{"gains": True}, {"radius": 0.3}], ids=str)
def test_a_scaled_run_resumes_exactly(shape, manifold, dtype, options):
    layers = [constrained(shape, manifold, dtype, **options) for _ in range(2)]
    first, second = (CayleyMuon(one.parameters(), momentum_dtype=torch.bfloat16) for one in layers)
    train(layers[0], first, 5)
    assert list(layers[0].state_dict()) == ["weight"]
    layers[1].load_state_dict(layers[0].state_dict())
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    train(layers[0], first, 5, first=5)
    train(layers[1], second, 5, first=5)
    assert torch.equal(layers[0].weight, layers[1].weight)
    assert second.state[layers[1].weight]["momentum_buffer"].dtype == torch.bfloat16


@each_shape
@each_manifold
def test_released_weights_hold_their_gains_and_can_be_constrained_again(shape, manifold):
    layer = constrained(shape, manifold, gains=True)
    train(layer, CayleyMuon(layer.parameters()), 30)
    trained = layer.weight.detach().clone()
    assert torch.equal(gs.release(layer).weight, trained)
    gs.constrain(layer, manifold, weights="*", gains=True, init="keep")
    train(layer, CayleyMuon(layer.parameters(), 1e-12), 1)
    torch.testing.assert_close(layer.weight, trained, rtol=0, atol=1e-10)


@each_manifold
def test_steps_below_the_resolution_of_bfloat16_add_up(manifold):
    half = constrained((12, 5), manifold, torch.bfloat16, gains=True)
    full = copy.deepcopy(half).float()
    start, gradient = full.weight.detach().clone(), torch.randn(5, 12).bfloat16()
    for layer in (half, full):
        optimizer = CayleyMuon(layer.parameters(), 5e-4)
        for _ in range(200):
            layer.weight.grad = gradient.to(layer.weight)
            optimizer.step()
    assert (half.weight - full.weight).norm() < 0.05 * (start - full.weight).norm()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"radius": 0}, "radius must be positive"),
        ({"radius": float("nan"), "gains": True}, "radius must be positive"),
        ({"radius": 2, "init": "keep"}, "takes no radius"),
        ({"gains": True, "init": "keep"}, "gains would change the Gram matrix"),
        ({"gains": True, "overlap": "diagonal"}, "gains allow no overlap"),
    ],
)
def test_what_a_scale_cannot_do_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        constrained(SHAPES["tall"], "stiefel", **options)


def test_gains_are_not_lost_to_an_optimizer_that_cannot_keep_them():
    layer, unit = constrained((12, 5), "sphere", gains=True), constrained((12, 5), "sphere")
    with pytest.raises(TypeError, match="has gains"):
        layer.weight.manifold.projx(layer.weight)
    train(layer, optimizer := CayleyMuon(layer.parameters()), 1)
    with pytest.raises(ValueError, match="gains=True"):
        CayleyMuon(unit.parameters()).load_state_dict(optimizer.state_dict())
