"""Whatever torch does to a parameter, the constraint is kept or the step is refused."""

import copy
import gc
import weakref

import pytest
import torch
import torch.nn.utils.prune
from torch import nn
from torch.optim.swa_utils import AveragedModel

import gen_stiefel as gs
from gen_stiefel import testing
from tests.support import (
    LEARNABLE,
    OURS,
    STOCK,
    assert_same_state,
    cnn,
    constrained_cnn,
    dense,
    factor_of,
    gram_error,
    manifold_for,
    matrix,
    optimizer_for,
    overlap,
    snapshot,
    spd,
    train,
)

import geoopt


def _searched(form="kronecker"):
    model = constrained_cnn(overlap=form)
    train(model, optimizer_for(model, overlap_lr=0.02), 5)
    return model


def _assert_trains_on_the_manifold(model, optimizer):
    before = model[3].weight.detach().clone()
    train(model, optimizer, 3)
    r = factor_of(model[3])
    assert not torch.equal(model[3].weight, before)
    assert gram_error(matrix(model[3].weight), r.T @ r) < 1e-5


def _assign(model):
    model.load_state_dict(snapshot(model), assign=True)


def _through_meta(model):
    state = snapshot(model)
    model.to("meta").to_empty(device="cpu").load_state_dict(state)


def _under_flag(setter):
    def convert(model):
        setter(True)
        try:
            model.double().load_state_dict(snapshot(model))
        finally:
            setter(False)

    return convert


def _by_hand(model):
    model[3].weight = nn.Parameter(model[3].weight.detach().clone())


@pytest.mark.parametrize("kind", [gs.optim.CayleySGD, *STOCK])
@pytest.mark.parametrize(
    "replace",
    [
        _assign,
        _through_meta,
        _under_flag(torch.__future__.set_swap_module_params_on_conversion),
        _under_flag(torch.__future__.set_overwrite_module_params_on_conversion),
        _by_hand,
    ],
)
def test_a_replaced_weight_is_constrained_again(replace, kind):
    model = _searched()
    model.zero_grad()
    replace(model)
    assert isinstance(model[3].weight, geoopt.ManifoldParameter)
    _assert_trains_on_the_manifold(model, kind(model.parameters(), lr=0.05))


@pytest.mark.parametrize("kind", [*OURS[:2], *STOCK])
@pytest.mark.filterwarnings("ignore:.*holds no constrained parameter")
def test_an_optimizer_built_before_constrain_works(kind):
    model = cnn()
    optimizer = kind(model.parameters(), lr=0.05)
    train(model, optimizer, 1)
    gs.constrain(model, overlap="diagonal")
    _assert_trains_on_the_manifold(model, optimizer)
    train(gs.release(model), optimizer, 1)
    assert gram_error(matrix(model[3].weight)) > 1e-4


@pytest.mark.parametrize(
    "reparametrize",
    [
        nn.utils.parametrizations.spectral_norm,
        nn.utils.weight_norm,
        lambda m: nn.utils.prune.l1_unstructured(m, "weight", 0.5),
    ],
)
@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
def test_a_weight_reparametrized_afterwards_is_refused(reparametrize):
    model = constrained_cnn()
    reparametrize(model[3])
    with pytest.raises(RuntimeError, match=r"layer '3'.*reparametrized"):
        train(model, geoopt.optim.RiemannianAdam(model.parameters()), 1)
    train(gs.release(model), torch.optim.SGD(model.parameters()), 1)


@pytest.mark.parametrize("kind", [*OURS, *STOCK])
@pytest.mark.parametrize("scale", [0.0, 1.0, 50.0])
@pytest.mark.filterwarnings("ignore:a step strayed")
def test_one_step_recovers_from_an_unconstrained_checkpoint(kind, scale):
    model = constrained_cnn(manifold_for(kind))
    optimizer = optimizer_for(model, kind)
    train(model, optimizer, 2)
    state = cnn().state_dict()
    model.load_state_dict({**state, "3.weight": scale * state["3.weight"]})
    train(model, optimizer, 1)
    testing.assert_feasible(model)


def test_a_step_from_far_away_says_so():
    model = constrained_cnn()
    model[3].reset_parameters()
    with pytest.warns(RuntimeWarning, match="project_"):
        train(model, optimizer_for(model), 1)


@pytest.mark.parametrize("form", LEARNABLE)
def test_a_deep_copy_has_its_own_overlap(form):
    model = _searched(form)
    before, twin = snapshot(model), copy.deepcopy(model)
    assert twin[3].weight.manifold is twin[3].manifold is not model[3].manifold
    _assert_trains_on_the_manifold(twin.double(), optimizer_for(twin, overlap_lr=0.02))
    assert_same_state(model, before)


@pytest.mark.parametrize("form", LEARNABLE)
def test_averaging_then_projecting(form):
    model = _searched(form)
    average, optimizer = AveragedModel(model), optimizer_for(model, overlap_lr=0.02)
    for step in range(4):
        train(model, optimizer, [step])
        average.update_parameters(model)
        assert (gs.constraint_error(average) > 1e-4) == (step > 0)
    r = factor_of(gs.project_(average).module[3])
    assert gram_error(matrix(average.module[3].weight), r.T @ r) < 1e-5


@pytest.mark.parametrize("form", LEARNABLE)
@pytest.mark.parametrize("through_data", [False, True])
def test_cached_factors_follow_every_write(form, through_data):
    model, other = _searched(form), _searched(form)
    optimizer = optimizer_for(model)
    train(model, optimizer, 1)
    if through_data:
        for mine, theirs in zip(model.parameters(), other.parameters(), strict=True):
            mine.data.copy_(theirs)
    else:
        model.load_state_dict(other.state_dict())
    _assert_trains_on_the_manifold(model, optimizer)


def test_moving_and_converting_work_in_either_order():
    s, first = spd(36, dtype=torch.float32), cnn()
    second = copy.deepcopy(first)
    gs.constrain(first.double(), overlap=s, include="3")
    gs.constrain(second, overlap=s, include="3")
    assert {tensor.dtype for tensor in second.double().parameters()} == {torch.float64}
    for model in (first, second):
        train(model, optimizer_for(model), 2)
        assert gram_error(matrix(model[3].weight), s.double()) < 1e-12
    torch.testing.assert_close(first[3].weight, second[3].weight, atol=1e-5, rtol=0)


@pytest.mark.parametrize("halve", [nn.Module.half, nn.Module.bfloat16])
def test_half_precision_never_rounds_the_overlap(halve):
    model = _searched()
    before = factor_of(model[3])
    assert torch.equal(factor_of(halve(model).float()[3]), before)


def test_a_factor_cached_in_inference_mode_serves_autograd():
    s = spd(6)
    manifold = gs.GeneralizedStiefel(gs.Kronecker(s, s))
    with torch.inference_mode():
        x = manifold.random(36, 2)
    x = x.clone().requires_grad_()
    manifold.retr(x, manifold.egrad2rgrad(x, x.cos())).sum().backward()
    assert x.grad.isfinite().all()


def test_a_dropped_model_is_freed_at_once():
    model = constrained_cnn()
    weight = weakref.ref(model[3].weight)
    gc.disable()
    try:
        del model
        assert weight() is None
    finally:
        gc.enable()


def test_a_sparse_overlap_survives_what_is_done_to_all_parameters():
    s = overlap("sparse", 36)
    model = constrained_cnn(overlap=s, include="3").requires_grad_(True).half().float()
    gs.project_(model)
    assert model[3].manifold.overlap.fixed_sparse_columns.dtype == torch.float64
    assert gram_error(matrix(model[3].weight), torch.tensor(s.toarray())) < 1e-5


@pytest.mark.filterwarnings("ignore:a step strayed", "ignore:the last S required a gradient")
@pytest.mark.parametrize("kind", [gs.optim.CayleySGD, STOCK[0]])
def test_a_fixed_overlap_can_be_replaced(kind, either_switch):
    model = constrained_cnn(overlap=spd(36), include="[35]")
    optimizer, first = optimizer_for(model, kind), gs.overlap_matrix(model[5])
    for s in (spd(36), nn.Parameter(torch.rand(36) + 1), overlap("sparse", 36)):
        model[3].manifold.S = s
        train(model, optimizer, 1)
        assert gram_error(matrix(model[3].weight), dense(s, 36).detach()) < 1e-5
    assert torch.equal(gs.overlap_matrix(model[5]), first)
    with pytest.raises(ValueError, match="wrong size"):
        model[3].manifold.S = spd(5)


def test_layers_constrained_together_each_reload_their_own_overlap():
    model, again = (nn.Sequential(nn.Linear(6, 2), nn.Linear(6, 2)) for _ in range(2))
    for twin in (model, again):
        gs.constrain(twin, weights="*", overlap=torch.eye(6))
    for layer, scale in zip(model, (4, 9), strict=True):
        layer.manifold.S = scale * torch.eye(6)
    again.load_state_dict(gs.project_(model).state_dict())
    for layer, scale in zip(again, (4, 9), strict=True):
        assert torch.equal(gs.overlap_matrix(layer), scale * torch.eye(6))
    assert gs.constraint_error(again) < 1e-5


def _singular_values(model):
    return torch.linalg.svdvals(matrix(model[3].weight.detach()))


def test_an_average_keeps_the_original_gram_matrix():
    model = constrained_cnn(init="keep")
    kept, average = _singular_values(model), AveragedModel(model)
    optimizer = optimizer_for(model, gs.optim.CayleyMuon)
    for step in range(10):
        train(model, optimizer, [step])
        average.update_parameters(model)
    assert not torch.allclose(_singular_values(average.module), kept, rtol=1e-3)

    stepped, projected = copy.deepcopy(average.module), copy.deepcopy(model)
    train(stepped, optimizer_for(stepped), 1)
    model.load_state_dict(average.module.state_dict())
    with pytest.warns(UserWarning, match="project_ on the average before loading it"):
        gs.project_(model)
    projected.load_state_dict(gs.project_(average.module).state_dict())
    for one in (stepped, projected):
        torch.testing.assert_close(_singular_values(one), kept)


def _on_meta(**options):
    with torch.device("meta"):
        model = constrained_cnn(**options)
    return model.to_empty(device="cpu")


@pytest.mark.parametrize("options", [{"init": "keep"}, {"gains": True}, {"radius": 0.5}], ids=str)
def test_a_model_from_the_meta_device_trains_as_the_one_that_it_loads(options):
    source, model = constrained_cnn(**options), _on_meta(**options)
    model.load_state_dict(source.state_dict())
    for twin in (source, model):
        train(twin, optimizer_for(twin), 3)
    assert_same_state(model, source)


@pytest.mark.parametrize(("value", "cause"), [(0, "all zeros"), (torch.nan, "been filled")])
def test_what_was_not_filled_is_not_kept(value, cause):
    model = _on_meta(init="keep")
    for param in model.parameters():
        param.data.fill_(value)
    with pytest.raises(ValueError, match=cause):
        gs.constraint_error(model)
