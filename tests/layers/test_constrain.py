"""Converting a model, and converting it back."""

import copy

import pytest
import scipy.linalg
import torch
import torchvision
from torch import nn

import gen_stiefel as gs
from gen_stiefel import testing
from tests.support import (
    FORMS,
    LEARNABLE,
    assert_same_state,
    batch,
    cnn,
    constrained_cnn,
    dense,
    gram_error,
    matrix,
    optimizer_for,
    overlap,
    snapshot,
    spd,
    train,
)

import geoopt

MANIFOLDS = ["stiefel", "grassmann", "sphere"]


@pytest.mark.parametrize(
    "layer", [nn.Conv1d(4, 5, 3), nn.Conv2d(4, 5, (3, 2)), nn.Conv3d(2, 5, 2), nn.Linear(7, 5)]
)
def test_the_filters_move_to_the_nearest_orthonormal_ones(layer):
    layer = copy.deepcopy(layer)
    weight, keys, before = (
        layer.weight,
        list(layer.state_dict()),
        matrix(layer.weight).detach().clone(),
    )
    generator = torch.get_rng_state()
    assert gs.constrain(layer).constrained == [""]
    assert layer.weight is weight
    assert isinstance(weight, geoopt.ManifoldParameter)
    assert isinstance(weight.manifold, gs.GeneralizedStiefel)
    assert list(layer.state_dict()) == keys
    assert torch.equal(generator, torch.get_rng_state())
    torch.testing.assert_close(matrix(weight), torch.tensor(scipy.linalg.polar(before)[0]))


@pytest.mark.parametrize("manifold", MANIFOLDS)
def test_feasible_weights_are_left_bit_for_bit(manifold):
    layer = nn.Conv2d(32, 64, 3)
    nn.init.orthogonal_(layer.weight)
    before = snapshot(layer)
    gs.constrain(layer, manifold)
    assert_same_state(layer, before)


@pytest.mark.parametrize("manifold", MANIFOLDS)
@pytest.mark.parametrize("value", [0.0, 1.0])
def test_zero_and_rank_deficient_kernels_become_feasible(manifold, value):
    layer = nn.Conv2d(4, 5, 3)
    nn.init.constant_(layer.weight, value)
    gs.constrain(layer, manifold, init="project")
    filters = matrix(layer.weight)
    assert gram_error(filters if manifold == "stiefel" else filters.T.unsqueeze(-1)) < 1e-6


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("init", ["project", "random"])
def test_a_fixed_overlap(form, init):
    s, model = overlap(form, 36, dtype=torch.float32), cnn()
    gs.constrain(model, overlap=s, init=init, include=["3", "5"])
    train(model, optimizer_for(model), 5)
    s = dense(s, 36, torch.float32)
    assert gram_error(matrix(model[5].weight), s) < 1e-5
    torch.testing.assert_close(gs.overlap_matrix(model[5]), s.float())


def test_unusual_layers_are_reported():
    tied = nn.Conv2d(4, 4, 3)
    model = nn.ModuleDict(
        {
            "plain": nn.Conv2d(4, 4, 3),
            "square": nn.Conv2d(4, 4, 1),
            "n >= p": nn.Conv2d(1, 16, 3),
            "linear": nn.Linear(8, 4),
            "grouped": nn.Conv2d(4, 4, 3, groups=2),
            "transposed": nn.ConvTranspose2d(4, 4, 3),
            "lazy": nn.LazyConv2d(4, 3),
            "zeros": nn.Conv2d(4, 4, 3).apply(lambda layer: nn.init.zeros_(layer.weight)),
            "frozen": nn.Conv2d(4, 4, 3).requires_grad_(False),
            "parametrized": nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 4, 3)),
            "tied": tied,
            "tied to": nn.Conv2d(4, 4, 3),
            "already": nn.Conv2d(4, 4, 3),
        }
    )
    model["tied to"].weight = tied.weight
    gs.constrain(model["already"], "sphere")
    report = gs.constrain(model)
    assert report.constrained == ["plain", "square"]
    assert len(report.skipped) == len(model) - 2
    for name, reason in report.skipped.items():
        assert name in reason
        assert reason in str(report)


def test_attention_is_reported_as_skipped():
    report = gs.constrain(nn.TransformerEncoderLayer(16, 2, 32), include="*")
    assert report.constrained == ["self_attn.out_proj", "linear2"]
    assert "query, key and value" in report.skipped["self_attn"]


def test_grassmann_needs_more_inputs_than_filters():
    model = nn.Sequential(nn.Conv2d(4, 4, 1), nn.Conv2d(4, 3, 1))
    assert gs.constrain(model, "grassmann").constrained == ["1"]


@pytest.mark.parametrize("kind", [gs.optim.CayleyAdam, geoopt.optim.RiemannianAdam])
@pytest.mark.parametrize("groups", [2, 8])
def test_each_group_of_a_grouped_convolution_is_a_point(kind, groups):
    layer = nn.Conv2d(8, 16, 3, groups=groups).to(memory_format=torch.channels_last)
    gs.constrain(layer)
    optimizer = kind(layer.parameters(), lr=0.1)
    for _ in range(3):
        layer(torch.randn(2, 8, 4, 4)).square().sum().backward()
        optimizer.step()
    assert max(gram_error(matrix(group)) for group in layer.weight.chunk(groups)) < 1e-5


@pytest.mark.parametrize(
    ("include", "expected"),
    [
        ("7", ["7"]),
        (["0", "[57]"], ["0", "5", "7"]),
        (lambda name, layer: isinstance(layer, nn.Linear) or name == "3", ["3", "7"]),
    ],
)
def test_include(include, expected):
    assert gs.constrain(cnn(), include=include).constrained == expected


def _spoiled(change):
    model = cnn()
    change(model[5])
    return model


@pytest.mark.parametrize(
    ("model", "arguments", "error", "cause"),
    [
        (cnn(), {"manifold": "torus"}, ValueError, "manifold must be"),
        (cnn(), {"overlap": "full"}, ValueError, "overlap must be"),
        (cnn(), {"init": "zeros"}, ValueError, "init must be"),
        (cnn(), {"manifold": "sphere", "overlap": "dense"}, ValueError, "needs manifold='stiefel'"),
        (cnn(), {"include": "features.*"}, ValueError, "matches no"),
        (nn.Sequential(cnn()), {"include": "0"}, ValueError, r"matches no.*try '0\.\*'"),
        (cnn(), {"overlap": spd(27)}, ValueError, "layer '3'.*wrong size"),
        (cnn(), {"overlap": -spd(27)}, ValueError, "indefinite"),
        (_spoiled(lambda m: m.weight.data.fill_(torch.inf)), {}, ValueError, "'5'.*non-finite"),
        (
            _spoiled(lambda m: m.requires_grad_(False)),
            {"include": ["3", "5"]},
            ValueError,
            "frozen",
        ),
        (nn.Conv2d(1, 16, 3), {}, ValueError, "(?s)nothing to constrain.*n = 9"),
        (nn.Sequential(nn.ReLU()), {}, ValueError, "nothing to constrain"),
    ],
)
def test_bad_input_names_its_cause_and_changes_nothing(model, arguments, error, cause):
    before = snapshot(model)
    with pytest.raises(error, match=cause):
        gs.constrain(model, **arguments)
    assert_same_state(model, before)
    assert all(type(param) is nn.Parameter for param in model.parameters())


def test_the_cost_of_an_overlap_is_reported():
    report = gs.constrain(nn.Conv2d(100, 4, 3), overlap="dense")
    assert "3.24 MB, and about 16.2 MB while it is learned" in str(report)


def test_an_overlap_that_cannot_fit_is_refused_before_it_is_allocated():
    layer = nn.Conv2d(1000, 2, 32)  # n is a million
    with pytest.raises(MemoryError, match=r'4\.2 TB.*"kronecker"'):
        gs.constrain(layer, overlap="dense")
    assert gs.constrain(layer, overlap="kronecker").overlap_bytes == {"": 4 * (1000**2 + 1024**2)}


@pytest.mark.parametrize("form", ["identity", *LEARNABLE])
def test_release(form):
    model = constrained_cnn(overlap=form)
    train(model, optimizer_for(model, overlap_lr=None if form == "identity" else 0.01), 3)
    output, fresh = model(batch(0)[0]), cnn()
    gs.release(model)
    assert all(type(param) is nn.Parameter and not vars(param) for param in model.parameters())
    assert vars(model[0]).keys() == vars(fresh[0]).keys()
    fresh.load_state_dict(model.state_dict())
    assert torch.equal(fresh(batch(0)[0]), output)
    train(model, torch.optim.SGD(model.parameters()), 1)
    assert gs.constrain(model, "sphere").constrained == ["0", "3", "5"]


@pytest.mark.parametrize("name", ["shufflenet_v2_x0_5", "squeezenet1_1"])
def test_torchvision_models(name):
    model = torchvision.models.get_model(name, num_classes=5)
    report = gs.constrain(model, overlap="kronecker")
    convolutions = [n for n, m in model.named_modules() if isinstance(m, nn.Conv2d)]
    assert {*convolutions} <= {*report.constrained, *report.skipped}
    optimizer = optimizer_for(model, overlap_lr=1e-4)
    model(torch.randn(2, 3, 64, 64)).square().mean().backward()
    optimizer.step()
    testing.assert_feasible(model)


def test_param_groups():
    model = constrained_cnn(overlap="kronecker")
    names = {param: name for name, param in model.named_parameters()}
    groups = gs.param_groups(model, 0.3, euclidean_lr=0.01, overlap_lr=1e-3, weight_decay=5e-4)
    assert [(g["name"], g["lr"], g.get("weight_decay"), len(g["params"])) for g in groups] == [
        ("manifold", 0.3, 0, 3),
        ("overlap", 1e-3, 0, 6),
        ("decay", 0.01, 5e-4, 1),
        ("no_decay", 0.01, 0, 6),
    ]
    assert names[groups[2]["params"][0]] == "7.weight"
    assert [(g["name"], g["lr"]) for g in gs.param_groups(model, 0.3)] == [
        ("manifold", 0.3),
        ("decay", 0.3),
        ("no_decay", 0.3),
    ]
    optimizer = gs.optim.CayleySGD(gs.param_groups(model, 0.3), weight_decay=0.5)
    assert [group["weight_decay"] for group in optimizer.param_groups] == [0, 0.5, 0]
    for option in ("euclidean_lr", "overlap_lr", "weight_decay", "overlap_penalty"):
        with pytest.raises(ValueError, match=option):
            gs.param_groups(model, 0.1, **{option: -1})


def test_constraint_error_and_project():
    model = constrained_cnn()
    before = snapshot(model)
    model[3].weight.data[0] *= 1.1
    assert gs.constraint_error(model) == pytest.approx(0.21, abs=1e-5)
    assert_same_state(gs.project_(model), before, atol=1e-6)
    model[0].weight.data[0] = torch.nan
    assert gs.constraint_error(model) != gs.constraint_error(model)


def test_an_unconstrained_model_has_no_error_to_pass_a_check_with():
    with pytest.raises(ValueError, match="no constrained parameter"):
        gs.constraint_error(gs.release(constrained_cnn()))


def test_the_penalty_and_its_derivatives():
    model = constrained_cnn("grassmann", torch.float64)
    weights = [model[index].weight for index in (0, 3, 5)]
    expected = 0.15 * sum((matrix(w).T @ matrix(w) - torch.eye(4)).square().sum() for w in weights)
    results = []
    for value in (gs.orthogonality_penalty(model, 0.3), expected):
        quick = torch.autograd.grad(value, weights, retain_graph=True)
        first = torch.autograd.grad(value, weights, create_graph=True)
        results.append((value, quick, torch.autograd.grad(sum(g.sum() for g in first), weights)))
    torch.testing.assert_close(*results)
    assert gs.orthogonality_penalty(constrained_cnn()) == 0
