"""No optimizer drops a constraint in silence, and no stranger notices the guard."""

import copy
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from transformers.optimization import Adafactor

import gen_stiefel as gs
from tests.support import (
    assert_same_state,
    cnn,
    constrained_cnn,
    loss_at,
    optimizer_for,
    snapshot,
    train,
)

import geoopt


class Sign(torch.optim.Optimizer):
    """As other libraries write theirs: through `.data`."""

    def __init__(self, params, lr=1e-3):
        super().__init__(params, {"lr": lr})

    def step(self):
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is not None:
                    param.data.sub_(group["lr"] * param.grad.sign())


class OwnStep(torch.optim.AdamW):
    def step(self):
        super().step()


class FreesGradients(Sign):
    def step(self):
        super().step()
        self.zero_grad()


class Projected(Sign):
    """A right one, which knows nothing of our manifolds."""

    def step(self):
        super().step()
        for param in self.param_groups[0]["params"]:
            u, _, v = torch.linalg.svd(param.data.flatten(1), full_matrices=False)
            param.data.copy_((u @ v).view_as(param))


@pytest.mark.parametrize(
    "kind", [torch.optim.SGD, torch.optim.AdamW, OwnStep, Sign, FreesGradients, Adafactor]
)
@pytest.mark.parametrize("manifold", ["stiefel", "sphere"])
@pytest.mark.parametrize("init", ["project", "keep"])
def test_an_optimizer_that_leaves_the_manifold_is_refused_at_its_next_step(kind, manifold, init):
    model = constrained_cnn(manifold, init=init)
    options = {"relative_step": False, "scale_parameter": False} if kind is Adafactor else {}
    optimizer = kind(model.parameters(), lr=0.05, **options)
    train(model, optimizer, 1)
    before = snapshot(model)
    for _ in range(2):
        with pytest.raises(TypeError, match=f"{kind.__name__} moved '0' off its manifold"):
            train(model, optimizer, 1)
    assert_same_state(model, before)
    train(model, kind(model[7].parameters(), lr=0.05, **options), 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("init", ["project", "keep"])
def test_any_step_may_be_followed_by_a_projection(init, dtype):
    model = constrained_cnn(init=init, dtype=dtype)
    optimizer, before = OwnStep(model.parameters(), lr=0.01), loss_at(model, 0)
    for _ in range(20):
        train(model, optimizer, 1)
        gs.project_(model)
    assert loss_at(model, 0) < before / 2
    with pytest.raises(TypeError, match="off its manifold"):
        train(model, optimizer, 17)


def test_a_warm_up_from_zero_does_not_slip_past():
    model = constrained_cnn()
    optimizer = Sign(model.parameters(), lr=0)
    train(model, optimizer, 2)
    optimizer.param_groups[0]["lr"] = 1e-3
    with pytest.raises(TypeError, match="off its manifold"):
        train(model, optimizer, 2)


def test_a_hand_made_point_is_guarded_too():
    x = geoopt.ManifoldParameter(gs.GeneralizedStiefel().random(8, 3))
    optimizer = torch.optim.LBFGS([x], max_iter=3)

    def closure():
        optimizer.zero_grad()
        (loss := (x.manifold.projx(x) + x - 1).square().sum()).backward()
        return loss

    optimizer.step(closure)
    with pytest.raises(TypeError, match="LBFGS moved a parameter off its manifold"):
        optimizer.step(closure)


def test_any_optimizer_that_keeps_the_constraint_is_let_through_until_it_does_not():
    model = constrained_cnn()
    Sign([model[7].weight])  # torch hooks a class at its first instance: both steps now have hooks
    optimizer = Projected([model[3].weight])
    train(model, optimizer, 3)
    optimizer.__class__ = type("Lapsed", (Projected,), {"step": Sign.step})
    with pytest.raises(TypeError, match="off its manifold"):
        train(model, optimizer, 2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_geoopt_can_keep_neither_a_gram_matrix_nor_half_precision(dtype):
    model = constrained_cnn(dtype=dtype, init="keep" if dtype == torch.float32 else None)
    before = model[0].weight.clone()
    with pytest.raises(TypeError, match=r"gen_stiefel\.optim"):
        train(model, geoopt.optim.RiemannianAdam(model.parameters()), 1)
    assert torch.equal(model[0].weight, before)


def test_strangers_never_notice_us():
    model = constrained_cnn()
    model[3].cache = loss_at(model, 0)
    with pytest.raises(RuntimeError) as kept:  # noqa: F841, as a notebook keeps the half-made copy
        copy.deepcopy(model)
    stranger = cnn()
    train(stranger, torch.optim.SGD([{"params": stranger.parameters(), "name": "overlap"}]), 1)
    torch.func.functional_call(model, dict(stranger.named_parameters()), torch.ones(1, 3, 5, 5))
    assert {type(param) for param in stranger.parameters()} == {nn.Parameter}
    assert model[0].weight.manifold is model[0].manifold
    shallow = copy.copy(model[0])
    assert shallow.double() is shallow


@pytest.mark.parametrize("kind", [gs.optim.CayleySGD, geoopt.optim.RiemannianSGD])
@pytest.mark.filterwarnings("ignore:the overlap of")
def test_an_unfrozen_overlap_still_moves_only_in_its_own_group(kind):
    model = copy.deepcopy(constrained_cnn(overlap="kronecker")).requires_grad_(True)
    optimizer = kind(model.parameters(), lr=0.1)
    sum(param.square().sum() for param in model.parameters()).backward()
    optimizer.step()
    assert torch.equal(gs.overlap_matrix(model[3]), torch.eye(36))


@pytest.mark.parametrize(
    ("model", "message"),
    [(cnn(), "holds no constrained"), (constrained_cnn(overlap="dense"), "stays at I")],
)
def test_a_part_that_can_never_move_is_reported_once(model, message):
    with pytest.warns(UserWarning, match=message) as warnings:
        train(model, optimizer_for(model), 3)
    assert len(warnings) == 1


def test_a_compiled_step_is_guarded_and_a_strangers_graph_stays_whole():
    for model in (cnn(), constrained_cnn()):
        is_ours = hasattr(model[0], "manifold")
        loss_at(model, 0).backward()
        torch.compiler.reset()
        step = torch.compile(Sign(model.parameters()).step, backend="eager", fullgraph=not is_ours)
        step()
        with pytest.raises(TypeError, match="off its manifold") if is_ours else nullcontext():
            step()


def test_the_hooks_leave_the_graph_of_our_own_step_whole():
    class Halving(gs.optim.CayleySGD):
        def step(self):
            self.param_groups[0]["params"][0].detach().mul_(0.5)

    model = constrained_cnn()
    before = model[0].weight.clone()
    torch.compiler.reset()
    torch.compile(Halving(model.parameters(), 0.1).step, backend="eager", fullgraph=True)()
    assert torch.equal(model[0].weight, before / 2)


class Engine:
    """Steps as DeepSpeed's does: under ZeRO, a flat copy that has no link to the model."""

    def __init__(self, module, kind, is_flat):
        flat = nn.Parameter(nn.utils.parameters_to_vector(module.parameters()).detach())
        self.module, self.optimizer = module, kind([flat] if is_flat else module.parameters())

    def step(self):
        self.optimizer.step()


@pytest.mark.parametrize("kind", [gs.optim.CayleyMuon, torch.optim.AdamW])
def test_deepspeeds_flat_copies_are_refused_before_the_first_step(kind, monkeypatch):
    monkeypatch.setitem(sys.modules, "deepspeed", SimpleNamespace(DeepSpeedEngine=Engine))
    with pytest.raises(RuntimeError, match=r"DeepSpeed.*'0'.*FSDP2"):
        Engine(constrained_cnn(), kind, is_flat=True).step()
    Engine(constrained_cnn(), kind, is_flat=False).step()
    Engine(cnn(), torch.optim.AdamW, is_flat=True).step()
