"""Orthogonal layers, judged by the singular values of their explicit matrices."""

import copy
import math
import pickle

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn

import gen_stiefel as gs

import geoopt

SAME = st.just("same")
OPTIMIZERS = {
    "CayleyMuon": gs.optim.CayleyMuon,
    "CayleySGD": gs.optim.CayleySGD,
    "CayleyAdam": gs.optim.CayleyAdam,
    "RiemannianSGD": lambda params: geoopt.optim.RiemannianSGD(params, 0.05, momentum=0.9),
    "RiemannianAdam": lambda params: geoopt.optim.RiemannianAdam(params, 0.2),
}


@torch.no_grad()
def singular_values(layer, *shape):
    images = torch.eye(math.prod(shape)).view(-1, *shape)
    return torch.linalg.svdvals((layer(images) - layer(0 * images[:1])).flatten(1).double())


def pairs(most):
    return st.tuples(st.integers(1, most), st.integers(1, most))


@st.composite
def layers(draw, padding_mode="circular", padding=SAME):
    """A layer, of all those that are not refused, and the shape of an image for it."""
    groups, stride = draw(st.integers(1, 2)), draw(pairs(3))
    channels = groups * draw(st.integers(1, 3)), groups * draw(st.sampled_from([1, 2, 3, 5, 9, 20]))
    size, dilation = draw(pairs(4)), draw(pairs(2))
    padding = draw(padding)
    try:
        layer = gs.nn.OrthogonalConv2d(
            *channels, size, stride, padding, dilation, groups, padding_mode=padding_mode
        )
    except ValueError:
        assume(False)
    least = [d * (k - 1) + 1 for d, k in zip(dilation, size, strict=True)]
    sides = [s * math.ceil(side / s) for s, side in zip(stride, least, strict=True)]
    return layer, (channels[0], *sides)


def margins(least=0):
    return st.tuples(st.integers(least, 3), st.integers(least, 3))


@settings(max_examples=4 * settings().max_examples)
@given(layers(padding=SAME | margins()))
def test_whatever_is_not_refused_is_orthogonal(drawn):
    layer, shape = drawn
    assert (singular_values(layer, *shape) - 1).abs().max() < 1e-5


@settings(max_examples=settings().max_examples // 6)
@given(layers(), st.sampled_from(list(OPTIMIZERS)))
def test_it_is_orthogonal_after_a_thousand_steps(drawn, name):
    layer, shape = drawn
    optimizer, start = OPTIMIZERS[name](layer.parameters()), layer.weight.detach().clone()
    for pull in torch.randn(1000, *start.shape):
        optimizer.zero_grad()
        (layer.weight * pull).sum().backward()
        optimizer.step()
    assert (singular_values(layer, *shape) - 1).abs().max() < 1e-4
    assert start[0].numel() == 1 or not torch.allclose(layer.weight, start, atol=0.01)


@given(layers("zeros", margins()), st.integers(0, 1))
def test_with_zero_padding_the_norm_is_at_most_one(drawn, extra):
    layer, (channels, height, width) = drawn
    assert singular_values(layer, channels, height + extra, width + extra).max() < 1 + 1e-5


@given(layers() | layers("zeros", margins()))
def test_the_export_is_a_plain_convolution_that_computes_the_same(drawn):
    layer, shape = drawn
    nn.init.normal_(layer.bias)
    plain, x = layer.to_conv2d(), torch.randn(2, *shape)
    assert type(plain) is nn.Conv2d
    torch.testing.assert_close(plain(x), layer(x))
    assert all(type(param) is nn.Parameter for param in plain.parameters())


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_optimizer_moves_every_factor_towards_a_teacher(name):
    teacher, layer = (gs.nn.OrthogonalConv2d(2, 16, 3, stride=2) for _ in range(2))
    optimizer, x = OPTIMIZERS[name](layer.parameters()), torch.randn(8, 2, 4, 4)
    target, before, losses = teacher(x).detach(), copy.deepcopy(layer.state_dict()), []
    for _ in range(60):
        optimizer.zero_grad()
        losses.append((layer(x) - target).square().sum() / target.square().sum())
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 3
    assert before.keys() == {"embedding", "subspaces", "mixing", "bias"}
    assert not any(torch.equal(value, before[key]) for key, value in layer.state_dict().items())
    assert (singular_values(layer, 2, 4, 4) - 1).abs().max() < 1e-5


def test_a_widening_layer_reads_more_than_its_input_channels_span():
    assert torch.linalg.matrix_rank(gs.nn.OrthogonalConv2d(3, 64, 3).weight.flatten(1)) == 27


@pytest.mark.parametrize(
    "arguments", [(2, 3, 3), (2, 12, (3, 4), 2), (4, 2, (1, 3), 1, "same", 1, 2)]
)
@pytest.mark.filterwarnings("ignore:`torch.jit.script`")  # torch's own, in forward mode
def test_derivatives(arguments):
    layer = gs.nn.OrthogonalConv2d(*arguments, bias=False, dtype=torch.float64)
    x = torch.randn(1, arguments[0], 4, 4, dtype=torch.float64)
    names, factors = zip(*layer.named_parameters(), strict=True)

    def run(*factors):
        return torch.func.functional_call(layer, dict(zip(names, factors, strict=True)), x)

    inputs = [factor.detach().clone().requires_grad_() for factor in factors]
    assert torch.autograd.gradcheck(run, inputs, fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(run, inputs, fast_mode=True)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"groups": 4}, "one channel in each group"),
        ({"groups": 3}, "multiples of groups"),
        ({"padding": 2}, "repeats outputs"),
        ({"padding": 0, "out_channels": 8}, "drops outputs"),
        ({"padding_mode": "reflect"}, "border twice"),
        ({"kernel_size": 1, "stride": 2, "out_channels": 8}, "at most 4 output channels"),
        ({"stride": 2, "dilation": 2, "out_channels": 8}, "never read"),
        ({"kernel_size": 0}, "kernel_size must be"),
        ({"padding": "full"}, "padding must be"),
    ],
)
def test_what_cannot_be_orthogonal_is_refused(options, cause):
    with pytest.raises(ValueError, match=cause):
        gs.nn.OrthogonalConv2d(**{"in_channels": 4, "out_channels": 4, "kernel_size": 3} | options)


def test_an_image_that_the_stride_does_not_divide_is_refused():
    with pytest.raises(ValueError, match=r"stride \(2, 2\) must divide .* 5×6"):
        gs.nn.OrthogonalConv2d(4, 4, 3, 2)(torch.randn(1, 4, 5, 6))


def network(**like):
    return nn.Sequential(
        gs.nn.OrthogonalConv2d(2, 16, 3, 2, **like),
        nn.Flatten(),
        gs.nn.OrthogonalLinear(64, 80, **like),
    )


def built_on_meta():
    model = network(device="meta").to_empty(device="cpu")
    for layer in model[::2]:
        layer.reset_parameters()
    return model


def loaded():
    model = network(device="meta")
    model.load_state_dict(network().state_dict(), assign=True)
    return model


@pytest.mark.parametrize(
    "make",
    [
        built_on_meta,
        loaded,
        lambda: copy.deepcopy(network()),
        lambda: pickle.loads(pickle.dumps(network())),
        lambda: network().double().float().to(memory_format=torch.channels_last),
    ],
)
def test_the_constraints_survive(make):
    model = make()
    optimizer = gs.optim.CayleyMuon(model.parameters(), lr=0.2, euclidean_lr=0.1)
    model(torch.randn(8, 2, 4, 4)).pow(3).sum().backward()
    optimizer.step()
    assert (singular_values(model, 2, 4, 4) - 1).abs().max() < 1e-5
    assert gs.constraint_error(model) < 1e-5


def test_autocast_leaves_the_kernel_exact_and_half_precision_trains():
    layer, x = gs.nn.OrthogonalConv2d(8, 8, 3), torch.randn(2, 8, 4, 4)
    exact = layer.weight
    with torch.autocast("cpu"):
        assert torch.equal(layer.weight, exact)
    optimizer = gs.optim.CayleyMuon(layer.bfloat16().parameters())
    layer(x.bfloat16()).pow(3).sum().backward()
    optimizer.step()
    assert (singular_values(layer.float(), 8, 4, 4) - 1).abs().max() < 0.03


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("padding_mode", ["circular", "zeros"])
def test_the_output_has_the_inputs_memory_format(memory_format, padding_mode):
    layer = gs.nn.OrthogonalConv2d(4, 4, 3, padding_mode=padding_mode)
    y = layer(torch.randn(2, 4, 5, 5).to(memory_format=memory_format))
    assert y.is_contiguous(memory_format=memory_format)


def test_max_min_sorts_pairs_and_keeps_the_gradients_norm_at_a_tie():
    x = torch.tensor([[1.0, 5.0, 2.0, 3.0, -4.0, 2.0]], requires_grad=True)
    y, pull = gs.nn.MaxMin()(x), torch.randn(1, 6)
    assert y.tolist() == [[3, 5, 2, 1, -4, 2]]
    torch.testing.assert_close(torch.autograd.grad(y, x, pull)[0], pull[:, [3, 1, 2, 0, 4, 5]])
    with pytest.raises(ValueError, match="even number, not 3"):
        gs.nn.MaxMin()(torch.zeros(1, 3))


def test_norm_pooling_is_torchs_with_a_gradient_at_zero():
    x = torch.randn(2, 3, 4, 6)
    x[0] = 0
    y = gs.nn.NormPool2d((2, 3))(x.requires_grad_())
    torch.testing.assert_close(y, nn.functional.lp_pool2d(x, 2, (2, 3)))
    assert torch.autograd.grad(y.sum(), x)[0].isfinite().all()
    with pytest.raises(ValueError, match="must divide"):
        gs.nn.NormPool2d(4)(x)
