"""Choosing any weight of any model, and reading it as the right points."""

import copy

import pytest
import torch
from timm.models.maxxvit import AttentionCl
from torch import nn
from transformers.pytorch_utils import Conv1D

import gen_stiefel as gs
from tests.support import LEARNABLE, STOCK, assert_same_state, cnn, gram_error, snapshot, spd


def _named(name, layer):
    return nn.ModuleDict({name: layer})


def _bare(*shape):
    return nn.ParameterDict({"rotation": nn.Parameter(torch.randn(shape))})


def _rows(blocks):
    return lambda weight: weight.flatten(1).chunk(blocks)


# A model, one of its weights, and that weight's matrices of filters × inputs, cut out by hand.
KINDS = {
    "tall": (nn.Linear(4, 9), "weight", _rows(1)),
    "wide": (nn.Linear(9, 4), "weight", _rows(1)),
    "stem": (nn.Conv2d(1, 16, 3), "weight", _rows(1)),
    "grouped": (nn.Conv2d(4, 12, 1, groups=2), "weight", _rows(2)),
    "depthwise": (nn.Conv2d(4, 4, 3, groups=4), "weight", _rows(4)),
    "transposed": (
        nn.ConvTranspose2d(4, 6, 2, groups=2),
        "weight",
        lambda w: [part.transpose(0, 1).flatten(1) for part in w.chunk(2)],
    ),
    "embedding": (nn.Embedding(11, 4), "weight", _rows(1)),
    "lstm": (nn.LSTM(3, 5), "weight_ih_l0", _rows(4)),
    "gru cell": (nn.GRUCell(3, 5), "weight_hh", _rows(3)),
    "attention": (nn.MultiheadAttention(6, 2), "in_proj_weight", _rows(3)),
    "unknown qkv": (_named("qkv", nn.Linear(4, 12)), "qkv.weight", _rows(1)),
    "qkv": (AttentionCl(4, dim_head=2, head_first=False), "qkv.weight", _rows(3)),
    "head by head": (
        AttentionCl(4, dim_head=2),
        "qkv.weight",
        lambda w: [part.flatten(0, 1) for part in w.view(2, 3, 2, 4).unbind(1)],
    ),
    "c_fc": (_named("c_fc", Conv1D(12, 4)), "c_fc.weight", lambda w: [w.T]),
    "bare": (_bare(3, 3), "rotation", _rows(1)),
    "positions": (_bare(1, 7, 4), "rotation", lambda w: w),
}


def _error(matrices, manifold):
    if manifold == "sphere":
        return max(gram_error(matrix.unsqueeze(-1)) for matrix in matrices)
    return max(gram_error(m if m.shape[0] > m.shape[1] else m.T) for m in matrices)


def _fit(model, optimizer, weight, steps=10):
    target = torch.randn_like(weight)
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        losses.append((weight - target).square().sum() / 10)
        (losses[-1] + gs.orthogonality_penalty(model, 0.01)).backward()
        optimizer.step()
    assert losses[-1] < losses[0]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("manifold", ["stiefel", "sphere"])
@pytest.mark.parametrize("optimizer", [gs.optim.CayleyAdam, gs.optim.CayleyMuon, STOCK[1]])
def test_each_kind_of_weight_trains_on_its_own_points(kind, manifold, optimizer):
    plain, name, matrices = KINDS[kind]
    model = copy.deepcopy(plain)
    assert gs.constrain(model, manifold, weights=name).constrained == [name]
    weight = model.get_parameter(name)
    _fit(model, optimizer(gs.param_groups(model, 0.05), lr=0.05), weight)
    assert _error(matrices(weight), manifold) < 1e-5
    assert gs.constraint_error(model) < 1e-5
    assert model.state_dict().keys() == plain.state_dict().keys()
    assert {type(param) for param in gs.release(model).parameters()} == {nn.Parameter}
    assert len(list(model.modules())) == len(list(plain.modules()))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("form", LEARNABLE)
def test_each_kind_of_weight_learns_and_saves_an_overlap(kind, form):
    plain, name, matrices = KINDS[kind]
    model, again = copy.deepcopy(plain), copy.deepcopy(plain)
    for twin in (model, again):
        gs.constrain(twin, weights=name, overlap=form)
    optimizer = gs.optim.CayleySGD(gs.param_groups(model, 0.05, overlap_lr=0.01))
    _fit(model, optimizer, model.get_parameter(name))
    again.load_state_dict(model.state_dict())
    path, _, leaf = name.rpartition(".")
    s = gs.overlap_matrix(again.get_submodule(path), leaf).double()
    assert (s - torch.eye(len(s))).abs().max() > 0.01
    for matrix in matrices(again.get_parameter(name)):
        assert gram_error(matrix if matrix.shape[0] > matrix.shape[1] else matrix.T, s) < 1e-5
    assert max(gs.overlap_condition(again).values()) == pytest.approx(
        torch.linalg.cond(s).item(), rel=1e-3
    )


@pytest.mark.parametrize(
    ("manifold", "view", "points"),
    [
        ("stiefel", gs.View(blocks=4), lambda w: [head.T for head in w.chunk(4)]),
        ("stiefel", gs.View(blocks=4, block_dim=1), lambda w: w.chunk(4, 1)),
        ("sphere", gs.View(vectors="columns"), lambda w: w.split(1, 1)),
        (
            "sphere",
            {"w*": gs.View(blocks=2, vectors="columns")},
            lambda w: w.view(2, 4, 8).split(1, 2),
        ),
    ],
)
def test_a_view_overrides_the_layers_own(manifold, view, points):
    layer = nn.Linear(8, 8)
    gs.constrain(layer, manifold, weights="*", view=view)
    _fit(layer, gs.optim.CayleySGD(layer.parameters(), 0.05), layer.weight)
    assert max(map(gram_error, points(layer.weight))) < 1e-5
    assert gram_error(layer.weight) > 0.1


@pytest.mark.parametrize("p", [3, 11])
def test_the_penalty_of_any_shape_and_under_torch_func(p):
    layer = nn.Linear(4, p, dtype=torch.float64)
    gs.constrain(layer, "sphere", weights="*")
    layer.forward = lambda: gs.orthogonality_penalty(layer, 2.0)

    def written_out(y):
        return (y @ y.T - torch.eye(p)).square().sum()

    y = layer.weight.detach()
    assert layer().item() == pytest.approx(written_out(y).item())
    gradient = torch.func.grad(lambda y: torch.func.functional_call(layer, {"weight": y}))(y)
    tangent = lambda g: gs.Sphere().proju(y, g)  # noqa: E731
    torch.testing.assert_close(tangent(gradient), tangent(torch.func.grad(written_out)(y)))


def test_sparse_gradients_give_the_dense_step():
    models = [nn.Embedding(9, 3, sparse=sparse) for sparse in (True, False)]
    models[1].load_state_dict(models[0].state_dict())
    for model in models:
        gs.constrain(model, weights="weight")
        model(torch.tensor([1, 1, 4])).sum().backward()
        gs.optim.CayleyAdam(model.parameters()).step()
    assert_same_state(*models, atol=1e-7)


def test_a_tied_weight_has_one_constraint_under_either_name():
    model = nn.ModuleDict({"embed": nn.Embedding(9, 4), "head": nn.Linear(4, 9)})
    model["head"].weight = model["embed"].weight
    assert gs.constrain(model, weights="head.*", overlap="diagonal").constrained == ["embed.weight"]
    twin = copy.deepcopy(model)
    assert twin["head"].weight is twin["embed"].weight
    _fit(twin, gs.optim.CayleySGD(gs.param_groups(twin, 0.1, overlap_lr=0.01)), twin["head"].weight)
    assert gram_error(twin["head"].weight, gs.overlap_matrix(twin["head"]).double()) < 1e-5
    assert sum("diagonal_factor" in key for key in twin.state_dict()) == 1


def test_patterns_predicates_and_exclude():
    def taken(**choice):
        return gs.constrain(cnn(), **choice).constrained

    assert taken(weights="*") == ["0.weight", "3.weight", "5.weight", "7.weight"]
    assert taken(weights=["0.*", "7.*"], exclude="7.weight") == ["0.weight"]
    assert taken(weights=lambda name, param: param.dim() == 2) == ["7.weight"]
    assert taken(exclude=["0", "3.weight"]) == ["5"]


def test_every_weight_matrix_is_accounted_for_in_a_short_report():
    blocks = [nn.TransformerEncoderLayer(8, 2, 8 + k) for k in range(60)]
    model = nn.ModuleList([nn.Embedding(9, 8), nn.LSTM(8, 8), *blocks])
    matrices = sum(param.dim() > 1 for param in model.parameters())
    before = model[0].weight.detach().clone()
    for choice in ({"include": "*"}, {"weights": ["*", "0.*"]}):
        twin = copy.deepcopy(model)
        report = gs.constrain(twin, **choice)
        assert len(report.constrained) + len(report.skipped) == matrices
        assert f"of {matrices} weight matrices" in str(report)
        assert len(str(report).splitlines()) < 42
    moved = ((twin[0].weight - before).norm() / before.norm()).item()
    assert report.moved["0.weight"] == pytest.approx(moved)
    assert f"moved {moved:.0%}" in str(report)


def test_a_square_weight_that_starts_at_the_identity_fits_any_rotation():
    turn = torch.linalg.matrix_exp(torch.tensor([[0, 0.3, 0.1], [-0.3, 0, 0.5], [-0.1, -0.5, 0]]))
    layer = nn.Linear(3, 3, bias=False)
    layer.weight.data = -torch.eye(3)  # which would stay a reflection
    gs.constrain(layer, init="identity")
    optimizer = gs.optim.CayleySGD(layer.parameters(), momentum=0.5)
    for _ in range(100):
        layer.weight.grad = layer.weight.detach() - turn
        optimizer.step()
    torch.testing.assert_close(layer.weight.detach(), turn, atol=1e-4, rtol=0)


def _frozen():
    model = cnn()
    model[3].requires_grad_(False)
    return model


@pytest.mark.parametrize(
    ("model", "arguments", "cause"),
    [
        (cnn(), {"weights": ["3.*", "attn.*"]}, r"weights='attn\.\*' matches no weight matrix"),
        (cnn(), {"weights": "3"}, r"try '3\.\*'"),
        (cnn(), {"weights": "*bias"}, "only vectors"),
        (cnn(), {"weights": "*", "exclude": "head"}, "exclude='head' matches no"),
        (cnn(), {"weights": "*", "view": {"head": gs.View(2)}}, "view='head' matches no"),
        (cnn(), {"weights": "*", "view": gs.View(blocks=2)}, r"'7\.weight'.*cut into 2 blocks"),
        (cnn(), {"weights": "*", "view": gs.View(filter_dim=2)}, r"'7\.weight'.*dimension"),
        (cnn(), {"weights": "*", "view": gs.View(vectors="columns")}, "27 columns of 4 entries"),
        (cnn(), {"weights": "*", "include": "3"}, "not both"),
        (cnn(), {"view": gs.View(2)}, "needs weights"),
        (cnn(), {"weights": "*", "overlap": spd(27)}, r"'3\.weight'.*wrong size"),
        (_frozen(), {"weights": ["0.weight", "3.weight"]}, r"'3\.weight': frozen"),
        (_frozen(), {"weights": "3.*"}, r"3\.weight: frozen"),
        (nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)), {"weights": "*"}, "parametrized"),
    ],
)
def test_a_bad_choice_names_its_cause_and_changes_nothing(model, arguments, cause):
    before = snapshot(model)
    with pytest.raises(ValueError, match=cause):
        gs.constrain(model, **arguments)
    assert_same_state(model, before)
    assert all(type(param) is nn.Parameter for param in model.parameters())


def test_training_is_seen_through_blocks_too_narrow_to_show_it():
    layer = nn.Conv2d(64, 64, 3, groups=64)
    layer.weight.data += torch.randn(64, 1, 1, 1) * torch.randn(3, 3)
    with pytest.raises(ValueError, match="look trained"):
        gs.constrain(layer, weights="*")


def test_a_shared_layer_is_excluded_under_any_of_its_names():
    shared = nn.Linear(8, 4)
    model = nn.ModuleDict({"first": shared, "second": shared, "other": nn.Linear(8, 4)})
    assert gs.constrain(model, weights="*", exclude="second.*").constrained == ["other.weight"]
    assert gs.constrain(model, include="first").constrained == ["first"]


@pytest.mark.parametrize("manifold", ["stiefel", "sphere"])
@pytest.mark.parametrize("init", [None, "keep", "random", "identity"])
def test_a_padding_row_stays_zero_or_its_table_is_reported(manifold, init):
    model = nn.Sequential(nn.Embedding(20, 6, padding_idx=2), nn.Linear(6, 3))
    report = gs.constrain(model, manifold, weights=["*", "0.*"], init=init)
    is_taken = init == "keep" or (manifold, init) == ("stiefel", None)
    assert "0.weight" in report.constrained if is_taken else "padding" in report.skipped["0.weight"]
    model(torch.arange(20)).square().sum().backward()
    gs.optim.CayleySGD(model.parameters()).step()
    assert model[0].weight[2].abs().max() < 1e-6


def test_an_embedding_that_rescales_itself_is_refused():
    with pytest.raises(ValueError, match="max_norm"):
        gs.constrain(nn.Embedding(20, 6, max_norm=0.5), weights="weight")
