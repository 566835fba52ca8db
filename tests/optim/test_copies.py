"""Kept Gram matrices and half-precision weights, which step through the optimizer's own copy."""

import copy
import io

import numpy as np
import pytest
import scipy.linalg
import torch
from torch import nn

import gen_stiefel as gs
from tests import reference
from tests.support import (
    OURS,
    assert_same_state,
    cnn,
    constrained_cnn,
    factor_of,
    gram_error,
    manifold_for,
    matrix,
    optimizer_for,
    snapshot,
    train,
)

pytestmark = pytest.mark.usefixtures("either_switch")
every_optimizer = pytest.mark.parametrize("kind", OURS)


def _gram(layer, kind):
    x = matrix(layer.weight).detach().double()
    if manifold_for(kind) != "stiefel":
        return x.square().sum(0)
    is_plain = layer.manifold.overlap.kind == "identity"
    return (x := x if is_plain else factor_of(layer) @ x).T @ x


def _gap(layer, kind, gram):
    return float((_gram(layer, kind) - gram).norm() / gram.norm())


@every_optimizer
@pytest.mark.parametrize("form", ["identity", "kronecker"])
def test_a_gram_matrix_is_kept_dead_filters_and_all(kind, form):
    form = form if manifold_for(kind) == "stiefel" else "identity"
    layer = nn.Conv2d(4, 8, 3, bias=False).to(memory_format=torch.channels_last)
    scales = torch.tensor([30, 1, 1, 1, 1, 1e-3, 1e-14, 0]).view(-1, 1, 1, 1)
    layer.weight.data.mul_(scales)[2] = layer.weight.data[1]
    before = layer.weight.detach().clone()
    gs.constrain(layer, manifold_for(kind), init="keep", overlap=form)
    assert torch.equal(layer.weight, before)
    gram, target = _gram(layer, kind), torch.randn_like(before)
    optimizer = optimizer_for(layer, kind, None if form == "identity" else 1e-4)
    for _ in range(200):
        layer.weight.grad = layer.weight.detach() - target
        optimizer.step()
        assert _gap(layer, kind, gram) < 1e-5
    assert (layer.weight - before).norm() > before.norm() / 4
    assert layer.weight[6:].abs().max() < 1e-13
    assert gs.constraint_error(layer) < 1e-5


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_keeping_is_the_ordinary_step_on_the_polar_factor(dtype):
    layer = nn.Linear(7, 3, bias=False, dtype=dtype)
    q, factor = scipy.linalg.polar(matrix(layer.weight).detach())
    gs.constrain(layer, init="keep")
    optimizer = gs.optim.CayleySGD(layer.parameters(), 0.2)
    next(oracle := reference.cayley_sgd(q, np.eye(7), 0.2))
    for _ in range(10):
        layer.weight.grad = torch.randn_like(layer.weight)
        optimizer.step()
        expected = oracle.send(matrix(layer.weight.grad).numpy() @ factor.conj().T) @ factor
        np.testing.assert_allclose(matrix(layer.weight).detach(), expected, atol=1e-9, rtol=0)


@every_optimizer
def test_weights_that_are_loaded_keep_their_own_gram_matrix(kind):
    model = constrained_cnn(manifold_for(kind), init="keep")
    optimizer = optimizer_for(model, kind)
    train(model, optimizer, 2)
    model.load_state_dict(cnn().state_dict())
    gram = _gram(model[3], kind)
    assert gs.constraint_error(model) < 1e-6
    train(model, optimizer, 2)
    assert _gap(model[3], kind, gram) < 1e-5
    model[3].weight.data.add_(torch.randn_like(model[3].weight) / 100)
    assert gs.constraint_error(model) > 1e-3
    assert _gap(gs.project_(model)[3], kind, gram) < 1e-5


@every_optimizer
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_weights_are_the_rounded_float32_run(kind, dtype):
    layer = nn.Conv2d(4, 6, 3, bias=False, dtype=dtype)
    gs.constrain(layer, manifold_for(kind))
    start, exact = layer.weight.detach().clone(), gs.project_(copy.deepcopy(layer).float())
    gradient = torch.randn_like(start) / 6
    lr = torch.finfo(dtype).eps / (2000 if "SGD" in kind.__name__ else 200)  # each step rounds away
    for model in (layer, exact):
        optimizer, model.weight.grad = kind(model.parameters(), lr), gradient.to(model.weight)
        for _ in range(300):
            optimizer.step()
    assert (layer.weight != start).float().mean() > 0.1
    resolution = torch.finfo(dtype).eps
    torch.testing.assert_close(
        layer.weight.float(), exact.weight, rtol=resolution, atol=resolution / 8
    )
    assert gs.constraint_error(layer) < resolution
    if manifold_for(kind) == "stiefel":
        assert gram_error(matrix(exact.weight)) < 1e-5


@every_optimizer
@pytest.mark.parametrize(
    ("dtype", "init"), [(torch.float32, "keep"), (torch.bfloat16, "keep"), (torch.bfloat16, None)]
)
def test_the_copy_is_saved_whole(kind, dtype, init):
    learns = manifold_for(kind) == "stiefel"

    def build():
        form = "kronecker" if learns else "identity"
        model = constrained_cnn(manifold_for(kind), dtype, init=init, overlap=form)
        return model, optimizer_for(model, kind, 0.01 if learns else None)

    first, second = build(), build()
    train(*first, 3)
    torch.save([part.state_dict() for part in first], file := io.BytesIO())
    for part, state in zip(second, torch.load(io.BytesIO(file.getvalue())), strict=True):
        part.load_state_dict(state)
    for run in (first, second):
        train(*run, [3, 4])
    assert_same_state(second[0], snapshot(first[0]))


@every_optimizer
@pytest.mark.parametrize("write", [lambda weight: weight.data, torch.Tensor.detach])
def test_a_write_that_is_no_load_is_brought_back_to_the_kept_gram_matrix(kind, write):
    model = constrained_cnn(manifold_for(kind), init="keep")
    gram, optimizer = _gram(model[3], kind), optimizer_for(model, kind)
    for _ in range(5):
        write(model[3].weight).mul_(0.99)  # before the first step, this is what is kept
        train(model, optimizer, 2)  # a GPU finds out a step late
    assert _gap(model[3], kind, 0.99**2 * gram) < 1e-5


@every_optimizer
@pytest.mark.parametrize(("dtype", "init"), [(torch.float32, "keep"), (torch.bfloat16, None)])
def test_earlier_weights_restored_through_data_are_not_overwritten(kind, dtype, init):
    model = constrained_cnn(manifold_for(kind), dtype, init=init)
    best, optimizer = copy.deepcopy(model), kind(model.parameters(), 0.3)
    train(model, optimizer, 5)
    assert (model[3].weight - best[3].weight).abs().max() > 0.02
    for param, earlier in zip(model.parameters(), best.parameters(), strict=True):
        param.data.copy_(earlier)
    optimizer.param_groups[0].update(lr=1e-6, momentum=0.0)
    train(model, optimizer, 1)
    for param, earlier in zip(model.parameters(), best.parameters(), strict=True):
        torch.testing.assert_close(param, earlier, atol=5e-3, rtol=0)


def test_a_kept_run_does_not_resume_as_another_kind():
    model = constrained_cnn("sphere", init="keep")
    train(model, optimizer := gs.optim.GrassmannSGD(model.parameters()), 1)
    other = gs.optim.GrassmannSGD(constrained_cnn("sphere").parameters())
    with pytest.raises(ValueError, match='constrain with init="keep"'):
        other.load_state_dict(optimizer.state_dict())


@pytest.mark.parametrize("change", [torch.neg, lambda w: w.flip(0), lambda w: w.flip(1)])
def test_a_write_that_keeps_every_magnitude_is_not_overwritten(change):
    layer = nn.Linear(8, 4)
    gs.constrain(layer, "sphere", init="project")
    gs.constrain(gs.release(layer), "sphere", init="keep")
    optimizer, layer.weight.grad = gs.optim.GrassmannSGD([layer.weight]), torch.zeros(4, 8)
    optimizer.step()
    layer.weight.data.copy_(written := change(layer.weight.detach()))
    optimizer.step()
    torch.testing.assert_close(layer.weight.detach(), written)
