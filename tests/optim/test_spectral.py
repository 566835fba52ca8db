"""What the spectral step promises: no false fixed point, no amplified rounding, and its metric."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import ExponentialLR

import gen_stiefel as gs
from gen_stiefel.geometry.metric import EUCLIDEAN
from gen_stiefel.optim import CayleyMuon
from gen_stiefel.optim.functional import matrix_sign
from tests import reference

each_rule = pytest.mark.parametrize("manifold", ["stiefel", "sphere"])


@pytest.fixture(autouse=True)
def _bfloat16_on_any_cpu(monkeypatch):
    monkeypatch.setattr("gen_stiefel.backend.precision.has_fast_bfloat16", lambda device: True)


def linear(inputs, outputs, manifold="sphere", dtype=torch.float32):
    layer = nn.Linear(inputs, outputs, bias=False, dtype=dtype)
    gs.constrain(layer, manifold, weights="weight")
    return layer


@each_rule
@pytest.mark.parametrize("shape", [(20, 6), (256, 128), (128, 128), (64, 300)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_a_gradient_with_no_tangent_part_moves_nothing(manifold, shape, dtype):
    layer = linear(*shape, manifold, dtype)
    optimizer = CayleyMuon(layer.parameters())
    start = layer.weight.detach().clone()
    for _ in range(10):
        layer.weight.grad = 2 * layer.weight.detach()
        optimizer.step()
    assert (layer.weight - start).norm() < max(1e-5, torch.finfo(dtype).eps) * start.norm()


@each_rule
@pytest.mark.parametrize("shape", [(20, 6), (6, 20), (256, 64)])
def test_a_linear_objective_reaches_its_optimum(manifold, shape):
    layer = linear(*shape, manifold)
    target = torch.randn_like(layer.weight) * torch.linspace(0.2, 2, shape[0])
    sizes = torch.linalg.svdvals(target) if manifold == "stiefel" else target.norm(dim=1)
    optimizer = CayleyMuon(layer.parameters(), 0.1)
    steps = 250
    scheduler = ExponentialLR(optimizer, 0.002 ** (1 / steps))
    for _ in range(steps):
        layer.weight.grad = -target
        optimizer.step()
        scheduler.step()
    assert (layer.weight.detach() * target).sum() / sizes.sum() > 1 - 2e-4


@pytest.mark.parametrize("shape", [(96, 96), (100, 80), (400, 60), (60, 400)])
@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 0.01), (torch.bfloat16, 0.08)])
def test_each_form_of_the_sign_follows_the_singular_values(shape, dtype, limit):
    left, _, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    v = (left * torch.linspace(0.2, 1, min(shape)) @ right).to(dtype)
    expected = reference.msign(v.double().numpy(), np.eye(len(v)))
    ours = matrix_sign(v, EUCLIDEAN, torch.finfo(dtype).eps / 2).double().numpy()
    assert np.linalg.norm(ours - expected) < limit * np.linalg.norm(expected)


def test_a_load_that_leaves_the_sphere_is_warned_of(either_switch):
    layer = linear(6, 4)
    layer.load_state_dict({"weight": 3 * layer.weight.detach()})
    layer.weight.grad = torch.randn(4, 6)
    with pytest.warns(RuntimeWarning, match="strayed"):
        CayleyMuon(layer.parameters()).step()
    assert gs.constraint_error(layer) < 1e-5


def test_a_group_may_choose_its_momentums_dtype():
    weights = [linear(6, 4).weight for _ in range(2)]
    for weight in weights:
        weight.grad = torch.randn(4, 6)
    groups = [{"params": weights[0], "momentum_dtype": torch.bfloat16}, {"params": weights[1]}]
    (optimizer := CayleyMuon(groups)).step()
    dtypes = [optimizer.state[weight]["momentum_buffer"].dtype for weight in weights]
    assert dtypes == [torch.bfloat16, torch.float32]
