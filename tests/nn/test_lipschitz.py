"""`lipschitz_bound` against Jacobians, and certificates against an attack."""

import math

import pytest
import torch
import torchvision
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F

import gen_stiefel as gs


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def slope(model, x):
    """The norm of the Jacobian at `x`, which no true bound is below."""
    jacobian = torch.autograd.functional.jacobian(lambda x: model(x.clone()), x, vectorize=True)
    return float(torch.linalg.matrix_norm(jacobian.reshape(-1, x.numel()).double(), 2))


def pairs(least, most):
    return st.tuples(st.integers(least, most), st.integers(least, most))


@settings(max_examples=4 * settings().max_examples)
@given(
    size=pairs(1, 3),
    stride=pairs(1, 3),
    padding=pairs(0, 3),
    dilation=pairs(1, 2),
    groups=st.integers(1, 2),
    sides=pairs(5, 8),
    mode=st.sampled_from(["zeros", "circular", "reflect", "replicate", "transposed"]),
    is_smooth=st.booleans(),
)
def test_no_convolution_exceeds_its_bound(
    size, stride, padding, dilation, groups, sides, mode, is_smooth
):
    if mode == "transposed":
        layer = nn.ConvTranspose2d(2, 4, size, stride, min(*padding, 2), 0, groups, True, dilation)
    else:
        layer = nn.Conv2d(2, 4, size, stride, padding, dilation, groups, padding_mode=mode)
    if is_smooth:
        nn.init.ones_(layer.weight)
    x = torch.randn(1, 2, *sides, dtype=torch.float64)
    assert slope(layer.double(), x) <= gs.lipschitz_bound(layer, x) <= 8 * slope(layer, x)


@pytest.mark.parametrize(
    ("layer", "shape", "excess"),
    [
        (lambda: nn.Linear(5, 7), (1, 3, 5), 0),
        (lambda: nn.Conv2d(2, 3, 3, padding=1, padding_mode="circular"), (1, 2, 6, 5), 0),
        (lambda: nn.Conv2d(2, 3, 4, 2, padding=1, padding_mode="circular"), (1, 2, 6, 8), 0),
        (lambda: nn.Conv2d(3, 5, 4, 4), (1, 3, 8, 8), 0),
        (lambda: nn.Conv3d(1, 2, 2, padding="same", padding_mode="circular"), (1, 1, 3, 4, 5), 0),
        (lambda: nn.Conv1d(2, 2, 3, padding=2, dilation=2), (1, 2, 150), 0.01),
        (lambda: nn.Conv1d(1, 1, 5, 2, padding=2), (1, 1, 200), 0.01),
        (lambda: nn.AdaptiveAvgPool2d((3, 1)), (1, 2, 7, 4), 0),
        (lambda: nn.AvgPool2d(2), (1, 2, 4, 4), 0),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)), (1, 4), 0),
    ],
)
def test_linear_maps_get_their_norm(layer, shape, excess):
    layer, x = layer().double(), torch.randn(shape, dtype=torch.float64)
    assert 1 - 1e-14 <= gs.lipschitz_bound(layer, x) / slope(layer, x) <= 1 + excess + 1e-9


def test_a_peak_between_the_sampled_frequencies_is_not_missed():
    layer = nn.Conv1d(2, 2, 2, padding="same", padding_mode="circular", bias=False)
    cos, sin = math.cos(math.pi / 16), math.sin(math.pi / 16)
    layer.weight.data = torch.stack([torch.eye(2), torch.tensor([[cos, -sin], [sin, cos]])], -1)
    x = torch.zeros(1, 2, 64)
    assert slope(layer, x) == pytest.approx(2)
    assert slope(layer, x) <= gs.lipschitz_bound(layer, x) < 2.02


def overwritten(x):
    y = 2 * x
    y += x
    return y.mul_(-2).relu_()


WEIGHTS = torch.arange(-8.0, 8.0).view(4, 4) / 4


@pytest.mark.parametrize(
    "function",
    [
        *(F.relu, F.gelu, F.silu, F.selu, F.relu6, torch.tanh, torch.sigmoid, torch.abs),
        lambda x: F.gelu(x, approximate="tanh"),
        lambda x: F.leaky_relu(x, -3),
        lambda x: F.elu(x, 2),
        lambda x: F.prelu(x, torch.tensor([0.1, -2])),
        lambda x: x.softmax(1),
        lambda x: x + 0.5 * x.relu(),
        lambda x: torch.sub(x, -x, alpha=3),
        lambda x: torch.rsub(x, 1, alpha=3),
        lambda x: x.mean((2, 3), keepdim=True) + torch.zeros(4, 4),
        lambda x: x.sum(1) * torch.ones(3, 1, 1) / 0.5,
        lambda x: (x - 0.5) / torch.tensor([0.2, 0.3]).view(2, 1, 1),
        lambda x: x.sum().expand(5),
        lambda x: torch.cat([x, x, torch.ones(1, 1, 4, 4)], 1),
        lambda x: torch.stack([x, -2 * x]),
        lambda x: torch.maximum(x[:, 0], x[:, 1]),
        lambda x: x.transpose(1, 3).reshape(2, -1).sort().values,
        lambda x: x @ WEIGHTS,
        lambda x: WEIGHTS @ x,
        lambda x: x[0, 0] @ WEIGHTS[0],
        lambda x: torch.einsum("bchw,vw->bchv", x, WEIGHTS),
        lambda x: torch.addmm(x[0, 0, 0], WEIGHTS, WEIGHTS, beta=2),
        lambda x: F.pad(x, (2, 2, 1, 1), "replicate"),
        lambda x: F.pad(x, (1, 1, 1, 1), "circular"),
        lambda x: F.max_pool2d(x, 3, 1, 1),
        lambda x: F.max_pool2d(x, 2, 2, 1, dilation=2),
        lambda x: F.avg_pool2d(x, 3, 3, ceil_mode=True),
        lambda x: F.avg_pool2d(x, 2, 2, 1, count_include_pad=False),
        lambda x: F.avg_pool2d(x, 2, divisor_override=1),
        lambda x: F.batch_norm(x, torch.ones(2), torch.tensor([0.01, 4]), torch.tensor([-2.0, 3])),
        lambda x: F.dropout(F.pixel_unshuffle(x, 2), training=False).double(),
        gs.nn.MaxMin(),
        gs.nn.NormPool2d(2),
        overwritten,
    ],
)
def test_each_operation_is_bounded_and_not_wildly(function):
    model, shape = Function(function), (1, 2, 4, 4)
    spikes = torch.eye(32).view(32, *shape)[[5, 10]]
    inputs = [*torch.randn(3, *shape), *spikes, *(torch.full(shape, v) for v in (-1e-3, 1.41, 2.4))]
    steepest = max(slope(model, x) for x in inputs)
    assert steepest * (1 - 1e-6) <= gs.lipschitz_bound(model, inputs[0]) <= 1.6 * steepest


def through_a_view(x):
    x[:, :1].mul_(10)
    return x


def into_a_constant(x):
    y = torch.zeros(x.shape)
    y += x
    return y


def through_data(x):
    x.data = 10 * x
    return x


@pytest.mark.parametrize(
    ("layer", "cause"),
    [
        (nn.LayerNorm(4), r"layer_norm in '1' \(LayerNorm\): no Lipschitz constant"),
        (nn.BatchNorm1d(2), r"batch_norm .* model.eval\(\)"),
        (nn.Dropout(), r"dropout .* model.eval\(\)"),
        (torchvision.ops.StochasticDepth(0.5, "row"), "random"),
        (nn.GLU(), "glu"),
        (Function(lambda x: x * x.sigmoid()), "mul .* both of its factors"),
        (Function(lambda x: x @ x.mT), "matmul .* both of its factors"),
        (Function(lambda x: torch.ones(1) / x), "divisor"),
        (Function(lambda x: x.div(2, rounding_mode="floor")), "div"),
        (Function(lambda x: x if x.sum() > 0 else 2 * x), "gt"),
        (Function(lambda x: x + x.sum().item()), "item"),
        (Function(lambda x: x.long().float()), "int64"),
        (Function(lambda x: x.sort().indices), "int64"),
        (Function(lambda x: x.view(torch.float16)), "view"),
        (Function(lambda x: x.norm(1)), "order is 1"),
        (Function(lambda x: x * torch.tensor(math.nan)), "not finite"),
        (Function(through_a_view), "in place"),
        (Function(into_a_constant), "add_"),
        (Function(through_data), r"\.data"),
    ],
)
def test_what_it_does_not_know_is_refused_by_name(layer, cause):
    with pytest.raises(ValueError, match=cause):
        gs.lipschitz_bound(nn.Sequential(nn.Linear(4, 4), layer), torch.ones(1, 2, 4))


def test_the_input_cannot_leave_torch_unseen():
    model = Function(lambda x: x + 10 * torch.from_numpy(x.numpy()))
    with pytest.raises(RuntimeError, match="numpy"):
        gs.lipschitz_bound(model, torch.ones(1, 2))


def test_a_residual_network_is_bounded_and_left_as_it_was():
    blocks = [torchvision.models.resnet.BasicBlock(4, 4) for _ in range(2)]
    model = nn.Sequential(nn.ReLU(inplace=True), *blocks, nn.AdaptiveAvgPool2d(1)).eval()
    x = torch.randn(1, 4, 6, 6)
    before = x.clone(), model(x.clone())
    bound = gs.lipschitz_bound(model, x)
    assert slope(model, x) < bound < 1
    torch.testing.assert_close((x, model(x.clone())), before, rtol=0, atol=0)


def test_orthonormal_filters_are_not_taken_for_an_orthogonal_operator():
    layer, x = nn.Conv2d(8, 8, 3, padding=1, padding_mode="circular"), torch.randn(1, 8, 6, 6)
    gs.constrain(layer)
    assert gs.lipschitz_bound(layer, x) == pytest.approx(slope(layer, x))
    assert gs.lipschitz_bound(layer, x) > 1.5


def classifier():
    return nn.Sequential(
        gs.nn.OrthogonalConv2d(1, 8, 3),
        gs.nn.MaxMin(),
        gs.nn.OrthogonalConv2d(8, 16, 3, stride=2, padding_mode="zeros"),
        gs.nn.NormPool2d(2),
        nn.Flatten(),
        gs.nn.OrthogonalLinear(64, 10),
    )


def test_orthogonal_layers_are_measured_and_not_trusted():
    model = classifier()
    assert gs.lipschitz_bound(model[:4], torch.zeros(1, 1, 96, 96)) == pytest.approx(1, abs=1e-5)
    model[2].mixing.data *= 3
    assert gs.lipschitz_bound(model, torch.zeros(1, 1, 8, 8)) == pytest.approx(3, abs=1e-4)


def test_a_gradient_attack_never_beats_a_certificate():
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    images, labels, model = pixels[:200].float().view(-1, 1, 8, 8) / 16, labels[:200], classifier()
    optimizer = gs.optim.CayleyMuon(model.parameters(), lr=0.1, euclidean_lr=0.01)
    for _ in range(50):
        optimizer.zero_grad()
        F.cross_entropy(4 * model(images), labels).backward()
        optimizer.step()
    bound = gs.lipschitz_bound(model.requires_grad_(False), images[:1])
    radii = gs.nn.certified_radius(model(images), labels, bound)
    assert radii.median() > 0.2
    images, labels, radii = (t[radii > 0][:60] for t in (images, labels, radii))

    def share_broken_within(radii):
        change, broken = torch.zeros_like(images), torch.zeros(len(images), dtype=torch.bool)
        for _ in range(30):
            logits = model(images + change.requires_grad_())
            broken |= logits.argmax(1) != labels
            (uphill,) = torch.autograd.grad(F.cross_entropy(10 * logits, labels), change)
            length = radii.view(-1, 1, 1, 1)
            change = change.detach() + length / 4 * F.normalize(uphill, dim=(1, 2, 3), eps=1e-30)
            change = length * (change / length).renorm(2, 0, 1)
        return broken.float().mean()

    assert share_broken_within(radii) == 0
    assert share_broken_within(2 * radii) > 0.5  # so the attack is a real one


def test_the_radius_of_a_linear_classifier_is_the_distance_to_its_boundary():
    logits = torch.tensor([[3.0, 1.0, 0.0], [3.0, 1.0, 0.0], [math.nan, 0.0, 0.0]])
    radii = gs.nn.certified_radius(logits, torch.tensor([0, 1, 0]), bound=1)
    assert radii.tolist() == pytest.approx([math.dist((3, 1), (2, 2)), 0, 0])
