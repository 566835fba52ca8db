"""What `weights="*"` passes over, and which weights count as trained."""

import pytest
import torch
from torch import nn

import gen_stiefel as gs
from benchmarks.architectures.catalogue import ARCHITECTURES
from tests.support import assert_same_state, gram_error, snapshot


@pytest.mark.parametrize(
    ("architecture", "pattern", "reason"),
    [
        ("gpt2", "wte", "an embedding"),
        ("llama", "lm_head", "an output head"),
        ("distilbert", "classifier", "an output head"),
        ("resnet", "fc", "an output head"),
        ("gpt_oss", "down_proj_bias", "a table"),
        ("mamba", "A_log", "a table"),
        ("cohere", "q_norm", "a table"),
        ("swin", "relative_position_bias_table", "a table"),
    ],
)
def test_what_is_no_hidden_map_is_passed_over_unless_it_is_named(architecture, pattern, reason):
    model = ARCHITECTURES[architecture].build()
    before = {n: p.clone() for n, p in model.named_parameters() if pattern in n and p.dim() > 1}
    report = gs.constrain(model, weights="*", init="project")
    assert before
    for name, value in before.items():
        assert reason in report.skipped[name]
        assert torch.equal(model.get_parameter(name), value)
    report = gs.constrain(gs.release(model), weights=["*", f"*{pattern}*"], init="project")
    assert before.keys() <= set(report.constrained)


def _with_structure(layer):
    layer.weight.data += torch.randn(len(layer.weight), 1) * torch.randn(layer.in_features) / 8
    return layer


def test_a_fresh_head_is_not_held_at_its_random_scale():
    def skipped(body, head):
        return gs.constrain(nn.Sequential(body, head), weights="*", init="keep").skipped

    (reason,) = skipped(_with_structure(nn.Linear(32, 32)), nn.Linear(32, 10)).items()
    assert reason[0] == "1.weight"
    assert "fresh head" in reason[1]
    assert not skipped(_with_structure(nn.Linear(32, 32)), _with_structure(nn.Linear(32, 10)))
    assert not skipped(nn.Linear(32, 32), nn.Linear(32, 10))


@pytest.mark.parametrize("manifold", ["stiefel", "sphere"])
@pytest.mark.parametrize("init", [None, "keep", "project"])
def test_a_weight_of_zeros_is_replaced_only_on_request(manifold, init):
    model = nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 8))
    nn.init.zeros_(model[1].weight)
    report = gs.constrain(model, manifold, weights="*", init=init)
    if init == "project":
        assert gram_error(model[1].weight[:1].T) < 1e-5
        assert "moved from zero" in str(report)
    else:
        assert "all zeros" in report.skipped["1.weight"]
        assert not model[1].weight.any()


@pytest.mark.parametrize("norm", [nn.BatchNorm2d, lambda channels: nn.GroupNorm(4, channels)])
def test_normalisation_layers_show_training_that_the_weights_do_not(norm):
    def build():
        return nn.Sequential(nn.Conv2d(8, 32, 3), norm(32), nn.Conv2d(32, 32, 3), norm(32))

    (fresh := build())(torch.randn(4, 8, 6, 6))
    gs.constrain(fresh)
    optimizer = torch.optim.SGD((model := build()).parameters(), 1e-3)
    for _ in range(20):
        (model(torch.randn(4, 8, 6, 6)) - 1).square().mean().backward()
        optimizer.step()
    before = snapshot(model)
    with pytest.raises(ValueError, match="look trained"):
        gs.constrain(model)
    assert_same_state(model, before)


def test_a_layer_with_a_forward_pass_of_its_own_is_not_cut_as_its_parent_is():
    model = ARCHITECTURES["phi3"].build().model.layers[0].mlp
    assert gs.constrain(model, weights="*").layouts["gate_up_proj.weight"].blocks == 2
    gs.release(model).__class__ = type("Own", (type(model),), {"forward": lambda self, x: x})
    report = gs.constrain(model, weights="*", init="project")
    assert report.layouts["gate_up_proj.weight"].blocks == 1
    assert "If one matrix fuses several projections, a view can cut it" in str(report)


def test_experts_of_an_unknown_side_stay_off_the_sphere_until_a_view_gives_it():
    layer = nn.Module()
    layer.num_experts, layer.up = 3, nn.Parameter(torch.randn(3, 8, 5))
    with pytest.raises(ValueError, match="filter_dim"):
        gs.constrain(layer, "sphere", weights="*")
    gs.constrain(layer, "sphere", weights="up", view=gs.View(filter_dim=2))
    torch.testing.assert_close(layer.up.norm(dim=1), torch.ones(3, 5))


def test_progress_is_shown_for_a_large_model_only(capsys, monkeypatch):
    gs.constrain(nn.Linear(8, 4))
    assert not capsys.readouterr().err
    monkeypatch.setattr("gen_stiefel.layers.convert._LARGE", 32)
    gs.constrain(nn.Linear(8, 4))
    assert "Constraining weights" in capsys.readouterr().err
