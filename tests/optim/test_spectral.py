"""What the spectral step promises: no false fixed point, no amplified rounding, and its metric."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import ExponentialLR

import gen_stiefel as gs
from gen_stiefel.geometry.metric import EUCLIDEAN
from gen_stiefel.optim import CayleyMuon, GrassmannMuon
from gen_stiefel.optim.functional import matrix_sign
from tests import reference

each_rule = pytest.mark.parametrize(
    ("manifold", "precondition"), [("stiefel", False), ("sphere", False), ("sphere", True)]
)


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
def test_a_gradient_with_no_tangent_part_moves_nothing(manifold, precondition, shape, dtype):
    layer = linear(*shape, manifold, dtype)
    optimizer = CayleyMuon(layer.parameters(), precondition=precondition)
    start = layer.weight.detach().clone()
    for _ in range(10):
        layer.weight.grad = 2 * layer.weight.detach()
        optimizer.step()
    assert (layer.weight - start).norm() < max(1e-5, torch.finfo(dtype).eps) * start.norm()


@each_rule
@pytest.mark.parametrize("shape", [(20, 6), (6, 20), (256, 64)])
def test_a_linear_objective_reaches_its_optimum(manifold, precondition, shape):
    layer = linear(*shape, manifold)
    target = torch.randn_like(layer.weight) * torch.linspace(0.2, 2, shape[0])
    sizes = torch.linalg.svdvals(target) if manifold == "stiefel" else target.norm(dim=1)
    optimizer = CayleyMuon(layer.parameters(), 0.1, precondition=precondition)
    steps = 1000 if precondition else 250  # which remembers 200 steps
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


@pytest.mark.parametrize("shape", [(16, 32), (128, 128)])
def test_a_preconditioner_evens_out_the_inputs_and_stays_invertible(shape):
    layer, scales = linear(*shape), torch.logspace(0, -1.5, shape[0])
    scales[-1] = 0  # a dead input
    optimizer = GrassmannMuon(layer.parameters(), precondition=True)
    for _ in range(400):
        layer.weight.grad = torch.randn_like(layer.weight) * scales
        optimizer.step()
    r = optimizer.state[layer.weight]["preconditioner"]
    upper = (scales * (r @ r.T).diagonal())[: shape[0] // 2]  # whose scales span a factor of 5
    assert upper.max() < 1.6 * upper.min()
    assert 0.005 < torch.linalg.svdvals(r).min() < torch.linalg.svdvals(r).max() < 1.05
    assert gs.constraint_error(layer) < 1e-5


def test_a_preconditioner_resumes_in_another_memory_format():
    def run(layer, optimizer, steps):
        for step in steps:
            layer.weight.grad = torch.arange(108.0).add(step).square().sin().view(3, 4, 3, 3)
            optimizer.step()

    gs.constrain(layer := nn.Conv2d(4, 3, 3, bias=False), "sphere")
    run(layer, optimizer := GrassmannMuon(layer.parameters(), precondition=True), range(5))
    other = copy.deepcopy(layer).to(memory_format=torch.channels_last)
    resumed = GrassmannMuon(other.parameters())
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    run(layer, optimizer, range(5, 8))
    run(other, resumed, range(5, 8))
    torch.testing.assert_close(other.weight, layer.weight)


def test_a_preconditioner_that_is_too_large_is_refused():
    layer = linear(20_000, 2)
    layer.weight.grad = torch.ones_like(layer.weight)
    with pytest.raises(ValueError, match="20,000 inputs"):
        GrassmannMuon(layer.parameters(), precondition=True).step()
