"""A weight of unequal or interleaved blocks trains as those blocks would on their own."""

import copy

import pytest
import torch
from torch import nn

import gen_stiefel as gs
from tests.support import assert_same_state

import geoopt

# A view of 24 rows, and the rows of each of its blocks.
VIEWS = {
    "unequal": (gs.View((16, 4, 4)), [[*range(16)], [16, 17, 18, 19], [20, 21, 22, 23]]),
    "interleaved": (
        gs.View(2, interleaved=3),
        [[0, 1, 2, 3, 8, 9, 10, 11, 16, 17, 18, 19], [4, 5, 6, 7, 12, 13, 14, 15, 20, 21, 22, 23]],
    ),
    "both": (
        gs.View((16, 4, 4), interleaved=2),
        [[*range(8), *range(12, 20)], [8, 9, 20, 21], [10, 11, 22, 23]],
    ),
}
each_view = pytest.mark.parametrize(("view", "blocks"), VIEWS.values(), ids=VIEWS)


def _train(model, optimizer, weights, gradients):
    for gradient in gradients:
        optimizer.zero_grad()
        (weights(model) * gradient).sum().backward()
        optimizer.step()


@each_view
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (gs.optim.CayleyMuon, {}),
        (gs.optim.CayleyAdam, {"init": "keep"}),
        (gs.optim.CayleySGD, {"gains": True, "radius": 0.5}),
        (gs.optim.GrassmannAdam, {"manifold": "sphere"}),
        (geoopt.optim.RiemannianSGD, {}),
    ],
)
def test_the_blocks_train_as_layers_of_their_own(view, blocks, kind, options):
    fused, apart = nn.Linear(10, 24, bias=False, dtype=torch.float64), nn.ModuleList()
    for rows in blocks:
        apart.append(nn.Linear(10, len(rows), bias=False))
        apart[-1].weight.data = fused.weight.data[rows]
    options = {"weights": "*", "init": "project"} | options
    gs.constrain(fused, view=view, **options)
    gs.constrain(apart, **options)

    order = torch.tensor([row for rows in blocks for row in rows])
    gradients = torch.randn(4, 24, 10, dtype=torch.float64)
    weights = {fused: lambda m: m.weight[order], apart: lambda m: torch.cat([*m.parameters()])}
    start = fused.weight[order].detach()
    for model, read in weights.items():
        _train(model, kind(model.parameters(), lr=0.05), read, gradients)
    assert (fused.weight[order] - start).norm() > 0.01 * start.norm()
    torch.testing.assert_close(fused.weight[order], weights[apart](apart), atol=1e-9, rtol=0)
    assert gs.constraint_error(fused) < 1e-12


def test_geoopts_adam_scales_each_unequal_block_on_its_own():
    test_the_blocks_train_as_layers_of_their_own(*VIEWS["both"], geoopt.optim.RiemannianAdam, {})


@each_view
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_blocks_learn_overlaps_and_resume_exactly(view, blocks, dtype):
    def build():
        layer = nn.Linear(10, 24, bias=False, dtype=dtype)
        gs.constrain(layer, weights="*", view=view, overlap="diagonal", init="keep")
        return layer, gs.optim.CayleyAdam(gs.param_groups(layer, 0.05, overlap_lr=0.05))

    runs, gradients = (build(), build()), torch.randn(2, 3, 24, 10)
    _train(*runs[0], lambda layer: layer.weight, gradients[0])
    for source, target in zip(*runs, strict=True):
        target.load_state_dict(copy.deepcopy(source.state_dict()))
    for run in runs:
        _train(*run, lambda layer: layer.weight, gradients[1])
    assert_same_state(runs[1][0], runs[0][0])
    assert gs.overlap_matrix(runs[1][0], block=0).diag().std() > 0.01


@pytest.mark.parametrize(
    "view", [gs.View((16, 4)), gs.View((16, 5, 3), interleaved=2), gs.View(3, interleaved=5)]
)
def test_blocks_that_do_not_fit_are_refused(view):
    with pytest.raises(ValueError, match=r"\(24, 10\) cannot be cut into"):
        gs.constrain(nn.Linear(10, 24), weights="*", view=view)
