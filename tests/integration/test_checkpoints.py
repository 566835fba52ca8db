"""Saving, loading and resuming."""

import io
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.optim.lr_scheduler import ChainedScheduler, MultiStepLR
from torch.utils._pytree import tree_leaves

import gen_stiefel as gs
from tests.support import (
    FORMS,
    LEARNABLE,
    OURS,
    assert_same_state,
    cnn,
    constrained_cnn,
    manifold_for,
    optimizer_for,
    overlap,
    train,
)

pytestmark = pytest.mark.usefixtures("either_switch")
ROOT = Path(__file__).parents[2]
PARTS = "model", "optimizer"

SETUPS = [
    *[(kind.__name__, "identity", "fixed") for kind in OURS],
    *[
        (kind.__name__, form, schedule)
        for kind in [*OURS[:2], gs.optim.CayleyMuon]
        for form in LEARNABLE
        for schedule in ("paper", "joint")
    ],
    *[(name, "identity", "gains") for name in ("CayleyMuon", "GrassmannMuon")],
    *[("CayleySGD", form, "given") for form in FORMS[1:-1]],
]


def build(name, form, schedule, init=None):
    kind, options = getattr(gs.optim, name), {"overlap": form, "init": init}
    if schedule == "given":
        options |= {"overlap": overlap(form, 36, dtype=torch.float32), "include": ["3", "5"]}
    if schedule == "gains":
        options["gains"] = True
    model = constrained_cnn(manifold_for(kind), **options)
    optimizer = optimizer_for(model, kind, 0.01 if schedule in ("paper", "joint") else None)
    schedulers = [MultiStepLR(optimizer, [2, 5], 0.5)]
    if schedule == "paper":
        schedulers.append(gs.optim.SearchThenTrain(optimizer, 3))
    return model, optimizer, ChainedScheduler(schedulers)


def _saved(parts):
    file = io.BytesIO()
    torch.save([part.state_dict() for part in parts], file)
    file.seek(0)
    return torch.load(file)


def _resume(setup, states, steps):
    model, optimizer, scheduler = parts = build(*setup)
    for part, state in zip(parts, states, strict=True):
        part.load_state_dict(state)
    train(model, optimizer, steps, scheduler)
    return model


@pytest.mark.parametrize("setup", SETUPS, ids="-".join)
def test_resuming_at_any_step_equals_the_uninterrupted_run(setup):
    model, optimizer, scheduler = parts = build(*setup)
    saves = []
    for step in range(7):
        saves.append(_saved(parts))
        train(model, optimizer, [step], scheduler)
    assert {type(t) for t in tree_leaves(saves) if torch.is_tensor(t)} == {torch.Tensor}
    for step, states in enumerate(saves):
        assert_same_state(_resume(setup, states, range(step, 7)), model)


def test_the_schedule_survives_being_built_after_the_optimizer_is_loaded():
    model = constrained_cnn(overlap="diagonal")
    optimizer = optimizer_for(model, overlap_lr=0.01)
    train(model, optimizer, 3, scheduler := gs.optim.SearchThenTrain(optimizer, 2))
    state = scheduler.state_dict()
    gs.optim.SearchThenTrain(optimizer, 2).load_state_dict(state)
    assert [group["lr"] for group in optimizer.param_groups[:2]] == [0.1, 0]


@pytest.mark.parametrize(("version", "count"), [(1, 12), (2, 5), (3, 5)])
def test_checkpoints_of_every_format_open_and_carry_on(version, count):
    """A fixture holds each setup after 2 steps and its weights after 5. Never regenerate one."""
    checkpoints = torch.load(ROOT / "tests" / "fixtures" / f"checkpoints-format-{version}.pt")
    assert len(checkpoints) == count
    for name, checkpoint in checkpoints.items():
        model = _resume(name.split("-"), checkpoint["states"], range(2, 5))
        weight, later = model[5].weight.detach(), checkpoint["later"]
        if version == 2 and "Muon" in name:  # whose rule projected the momentum first
            assert (weight - later).norm() < 0.5 * (
                checkpoint["states"][0]["5.weight"] - later
            ).norm()
        else:
            torch.testing.assert_close(weight, later, atol=1e-4, rtol=0)


def test_a_spectral_state_of_format_2_opens_whole():
    checkpoints = torch.load(ROOT / "tests" / "fixtures" / "checkpoints-format-2.pt")
    for name in ("CayleyMuon-kronecker-joint", "GrassmannMuon-identity-fixed"):
        _, optimizer, _ = parts = build(*name.split("-"))
        for part, state in zip(parts, checkpoints[name]["states"], strict=True):
            part.load_state_dict(state)
        loaded = optimizer.state_dict()["state"]
        for index, saved in checkpoints[name]["states"][1]["state"].items():
            kept = tree_leaves(loaded[index])
            for leaf in map(torch.as_tensor, tree_leaves(saved)):
                assert any(torch.equal(leaf, torch.as_tensor(other)) for other in kept)


def test_a_state_that_was_saved_with_another_view_is_named():
    def stepped(blocks):
        gs.constrain(layer := torch.nn.Linear(9, 4), weights="weight", view=gs.View(blocks))
        layer.weight.grad = torch.ones(4, 9)
        (optimizer := gs.optim.CayleyAdam(layer.parameters())).step()
        return optimizer

    (optimizer := stepped(2)).load_state_dict(stepped(1).state_dict())
    with pytest.raises(ValueError, match="another view"):
        optimizer.step()


@pytest.mark.parametrize("saved", ["identity", *LEARNABLE])
@pytest.mark.parametrize("loading", ["identity", *LEARNABLE])
def test_another_kind_of_overlap_is_named(saved, loading):
    state, model = constrained_cnn(overlap=saved).state_dict(), constrained_cnn(overlap=loading)
    if saved == loading:
        model.load_state_dict(state)
        assert_same_state(model, state)
        return
    with pytest.raises(RuntimeError, match=f"checkpoint's overlap is '{saved}'.*is '{loading}'"):
        model.load_state_dict(state, strict=saved == "identity")


def test_plain_weights_can_start_a_search():
    model, state = constrained_cnn(overlap="dense"), cnn().state_dict()
    model.load_state_dict(state, strict=False)
    assert torch.equal(model[3].weight, state["3.weight"])


def test_a_newer_format_or_another_optimizer_is_refused():
    model, optimizer, _ = parts = build("CayleySGD", "dense", "joint")
    model_state, optimizer_state, _ = _saved(parts)
    with pytest.raises(ValueError, match="not saved by CayleyAdam"):
        optimizer_for(model, gs.optim.CayleyAdam, 0.01).load_state_dict(optimizer_state)
    model_state["3.manifold.overlap.format_version"] += 1
    optimizer_state["param_groups"][0]["format_version"] += 1
    with pytest.raises(RuntimeError, match="format version 2"):
        model.load_state_dict(model_state)
    with pytest.raises(ValueError, match="format version 4"):
        optimizer.load_state_dict(optimizer_state)


def test_a_whole_model_and_a_state_dict_train_in_a_new_process(tmp_path):
    setup = ("CayleyAdam", "kronecker", "joint")
    model, optimizer, scheduler = parts = build(*setup)
    train(model, optimizer, 3, scheduler)
    torch.save(model, tmp_path / "model.pt")
    torch.save([part.state_dict() for part in parts], tmp_path / "states.pt")
    program = f"""
import torch
states = torch.load({str(tmp_path / "states.pt")!r})  # before anything of ours is imported
model = torch.load({str(tmp_path / "model.pt")!r}, weights_only=False)
from tests.support import gs, optimizer_for, train
optimizer = optimizer_for(model, gs.optim.CayleyAdam, 0.01)
optimizer.load_state_dict(states[1])
train(model, optimizer, [3])
torch.save(model.state_dict(), {str(tmp_path / "result.pt")!r})
"""
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)
    train(model, optimizer, [3])
    assert_same_state(model, torch.load(tmp_path / "result.pt"), atol=1e-6)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("schedule", ["paper", "joint"])
@pytest.mark.parametrize("pause", [2, 4])
@pytest.mark.parametrize("flat", [False, True])
def test_distributed_checkpoints_load_whole_into_a_new_optimizer(schedule, pause, flat, tmp_path):
    options = StateDictOptions(flatten_optimizer_state_dict=flat)
    setup = ("CayleyAdam", "kronecker", schedule)
    (model, optimizer, scheduler), (other, other_optimizer, _) = build(*setup), build(*setup)
    train(model, optimizer, pause, scheduler)
    dcp.save(
        dict(zip(PARTS, get_state_dict(model, optimizer, options=options), strict=True)),
        checkpoint_id=tmp_path,
    )
    states = dict(zip(PARTS, get_state_dict(other, other_optimizer, options=options), strict=True))
    dcp.load(states, checkpoint_id=tmp_path)
    set_state_dict(
        other,
        other_optimizer,
        model_state_dict=states["model"],
        optim_state_dict=states["optimizer"],
        options=options,
    )
    train(model, optimizer, 2)
    train(other, other_optimizer, 2)
    assert_same_state(other, model)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("setup", ["CayleyAdam-kronecker-joint", "GrassmannAdam-identity-fixed"])
def test_a_distributed_checkpoint_of_format_2_opens_whole(setup):
    """It was saved after 2 steps, with a kernel as it was after 4."""
    model, optimizer, _ = build(*setup.split("-"))
    states = dict(zip(PARTS, get_state_dict(model, optimizer), strict=True))
    states["later"] = torch.empty_like(model[5].weight)
    planner = dcp.DefaultLoadPlanner(allow_partial_load=setup.endswith("joint"))
    dcp.load(
        states, checkpoint_id=ROOT / "tests/fixtures/distributed-format-2" / setup, planner=planner
    )
    set_state_dict(
        model, optimizer, model_state_dict=states["model"], optim_state_dict=states["optimizer"]
    )
    train(model, optimizer, [2, 3])
    torch.testing.assert_close(model[5].weight.detach(), states["later"], atol=1e-5, rtol=0)
