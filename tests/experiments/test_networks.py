from collections import Counter

import pytest
import torch
from torch import nn

import gen_stiefel as gs
from gen_stiefel.experiments.errors import ExperimentError
from gen_stiefel.experiments.networks import build_network
from gen_stiefel.experiments.settings import Settings


def outline(name):
    with torch.device("meta"):
        return build_network(Settings(network=name), 3, 10)


def convolutions(model):
    return [module for module in model.modules() if isinstance(module, nn.Conv2d)]


@pytest.mark.parametrize(
    ("name", "parameters", "constrainable", "total"),
    [
        ("wrn-28-10", 36_479_194, 24, 28),
        ("wrn-40-10", 55_841_754, 36, 40),
        ("wrn-52-1", 758_362, 49, 51),
        ("wrn-16-4", 2_748_890, 13, 16),
        ("wrn-16-8", 10_961_370, 13, 16),
        ("wrn-22-8", 17_158_106, 19, 22),
        ("vgg-16", 33_642_442, 12, 13),
        ("vgg-16-cho", 15_245_130, 12, 13),
    ],
)
def test_sizes_are_those_of_the_papers_networks(name, parameters, constrainable, total):
    model = outline(name)
    assert sum(parameter.numel() for parameter in model.parameters()) == parameters
    tall = [conv.weight[0].numel() >= conv.out_channels for conv in convolutions(model)]
    assert (sum(tall), len(tall)) == (constrainable, total)


def test_kernel_shapes_of_wrn_28_10():
    shapes = [(c.weight[0].numel(), c.out_channels) for c in convolutions(outline("wrn-28-10"))]
    assert Counter((n, p) for n, p in shapes if n >= p) == {
        (27, 16): 1,
        (1440, 160): 7,
        (1440, 320): 1,
        (2880, 320): 7,
        (2880, 640): 1,
        (5760, 640): 7,
    }


@pytest.mark.parametrize(
    ("name", "manifold", "count"),
    [("wrn-52-1", "stiefel", 49), ("wrn-16-4", "grassmann", 13), ("vgg-16-cho", "grassmann", 12)],
)
def test_constrain_takes_the_papers_layers(name, manifold, count):
    report = gs.constrain(build_network(Settings(network=name), 3, 10), manifold, init="random")
    assert len(report.constrained) == count


@pytest.mark.parametrize("depth", [11, 13, 16, 19])
@pytest.mark.parametrize("suffix", ["", "-cho"])
def test_a_vgg_has_as_many_weight_layers_as_its_name_says(depth, suffix):
    model = outline(f"vgg-{depth}{suffix}")
    assert sum(isinstance(layer, nn.Conv2d | nn.Linear) for layer in model) == depth


@pytest.mark.parametrize("name", ["small", "wrn-10-2", "vgg-11-cho"])
@pytest.mark.parametrize("side", [8, 36])
def test_every_parameter_gets_a_gradient_at_any_image_size(name, side):
    model = build_network(Settings(network=name), 1, 7)
    logits = model(torch.randn(4, 1, side, side))
    assert logits.shape == (4, 7)
    logits.square().sum().backward()
    assert all(parameter.grad.any() for parameter in model.parameters())


@pytest.mark.parametrize("name", ["wrn-27-10", "wrn-4-1", "wrn-16-0", "vgg-12", "resnet"])
def test_unknown_networks_are_refused(name):
    with pytest.raises(ExperimentError, match="Unknown network"):
        outline(name)


def test_a_network_too_large_for_memory_is_refused():
    with pytest.raises(ExperimentError, match="GB of memory"):
        build_network(Settings(network="wrn-28-9000"), 3, 10)
