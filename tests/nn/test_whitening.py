"""`WhiteningLinear` against an explicit whitening, and against CCA in closed form."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import gen_stiefel as gs
from tests.nn.ranks import trained
from tests.support import run_on_two_ranks

import geoopt

pytestmark = pytest.mark.filterwarnings("error")


def explicit(features, weight, eps=1e-5):
    """Whiten by autograd's own eigendecomposition."""
    s = features.T.cov() + eps * torch.eye(features.shape[1], dtype=features.dtype)
    values, vectors = torch.linalg.eigh(weight @ s @ weight.T)
    return (features - features.mean(0)) @ weight.T @ (vectors / values.sqrt()) @ vectors.T


def gradients_through(whiten, encoder, x, pull):
    return torch.autograd.grad((whiten(encoder(x)).sin() * pull).sum(), encoder.parameters())


@pytest.mark.parametrize(("batch", "memory", "earlier"), [(50, None, 0), (6, None, 0), (50, 0, 3)])
def test_the_gradient_is_that_of_an_explicit_whitening(batch, memory, earlier):
    encoder = nn.Sequential(nn.Linear(5, 12), nn.Tanh()).double()
    layer = gs.nn.WhiteningLinear(12, 3, memory=memory, dtype=torch.float64)
    for _ in range(earlier + 1):
        x, pull = torch.randn(batch, 5).double(), torch.randn(batch, 3).double()
        start = layer.weight.detach().clone()
        ours = gradients_through(layer, encoder, x, pull)
    # `eigh` has no derivative where WSWᵀ = I, so the limit is taken by finite differences.
    point, heading = layer.weight.detach(), [torch.randn_like(p) for p in encoder.parameters()]
    assert_close(layer.eval()(encoder(x)), explicit(encoder(x), start))

    def loss(time):
        moved = {
            n: p + time * h for (n, p), h in zip(encoder.named_parameters(), heading, strict=True)
        }
        return (explicit(torch.func.functional_call(encoder, moved, x), point).sin() * pull).sum()

    slope = sum((g * h).sum() for g, h in zip(ours, heading, strict=True))
    assert_close(slope, (loss(1e-6) - loss(-1e-6)) / 2e-6, rtol=1e-6, atol=0)


def test_the_gradient_of_a_cca_loss_equals_autograds():
    encoders = nn.ModuleList(nn.Sequential(nn.Linear(5, 12), nn.Tanh()) for _ in "ab").double()
    layers = [gs.nn.WhiteningLinear(12, 3, dtype=torch.float64) for _ in "ab"]
    views = torch.randn(2, 50, 5).double()
    ours = [layer(f(x)) for layer, f, x in zip(layers, encoders, views, strict=True)]
    theirs = []
    for layer, f, x in zip(layers, encoders, views, strict=True):
        s = layer.weight @ (f(x).T.cov() + 1e-5 * torch.eye(12).double()) @ layer.weight.T
        outputs = (f(x) - f(x).mean(0)) @ layer.weight.T
        theirs.append(outputs @ torch.linalg.cholesky(s).inverse().T)
    params = [*encoders.parameters(), *(layer.weight for layer in layers)]
    assert_close(
        *(torch.autograd.grad((a.T @ b).square().sum(), params) for a, b in (ours, theirs))
    )


def test_small_batches_average_to_the_whole_datas_gradient():
    """A batch's own multipliers would cancel out_features/batch of it, which here is a half."""
    encoder, x = nn.Linear(12, 12), torch.randn(3200, 12)
    layer = gs.nn.WhiteningLinear(12, 8, memory=math.inf)
    target = x @ torch.randn(12, 8)
    layer(encoder(x))
    whole = copy.deepcopy(layer)
    (expected,) = torch.autograd.grad((whole(encoder(x)) * target).sum(), encoder.weight)
    for rows, goal in zip(x.split(16), target.split(16), strict=True):
        (layer(encoder(rows)) * goal).sum().backward()
    assert (encoder.weight.grad * 16 / 15 - expected).norm() < 0.15 * expected.norm()


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda params: gs.optim.CayleyMuon(params, 0.1),
        lambda params: gs.optim.CayleySGD(params, 0.05),
        lambda params: geoopt.optim.RiemannianSGD(params, 0.1, momentum=0.5),
    ],
)
def test_batches_smaller_than_the_inputs_find_the_canonical_correlations(optimizer):
    shared = torch.randn(4000, 2) * torch.tensor([1.0, 0.6])
    mixings = torch.eye(20) + torch.randn(2, 20, 20) / 8
    views = (shared @ torch.randn(2, 2, 20) + torch.randn(2, 4000, 20)) @ mixings * 30 + 100
    left, right = (torch.linalg.qr(view - view.mean(0)).Q for view in views)
    best = torch.linalg.svdvals(left.T @ right)[:2].sum()

    layers = nn.ModuleList(gs.nn.WhiteningLinear(20, 2, memory=200) for _ in views)
    stepper = optimizer(layers.parameters())
    scheduler = torch.optim.lr_scheduler.LinearLR(stepper, 1, 0, 150)
    for rows in torch.randint(4000, (150, 16)):
        stepper.zero_grad()
        (-(layers[0](views[0, rows]) * layers[1](views[1, rows])).sum(1).mean()).backward()
        stepper.step()
        scheduler.step()
    assert gs.constraint_error(layers) < 1e-5
    first, second = (layer.eval()(view).detach() for layer, view in zip(layers, views, strict=True))
    assert torch.cosine_similarity(first, second, dim=0).sum() > 0.95 * best
    assert_close(first.T.cov(), torch.eye(2), atol=0.25, rtol=0)


def test_evaluation_is_a_fixed_map_that_a_checkpoint_restores():
    x = torch.randn(600, 6) @ (torch.eye(6) + 0.5) + 3
    layer = gs.nn.WhiteningLinear(6, 3, memory=math.inf)
    layer(100 * x)
    layer.reset_running_stats()
    for rows in x.split(200):
        layer(rows.view(10, 20, 6))
    saved, y = copy.deepcopy(layer.state_dict()), layer.eval()(x)
    assert_close(y.mean(0), torch.zeros(3))
    assert_close(y.T.cov(), torch.eye(3), atol=0.02, rtol=0)
    assert_close(layer.state_dict(), saved, atol=0, rtol=0)
    other = gs.nn.WhiteningLinear(6, 3).eval()
    other.load_state_dict(saved)
    assert_close(other(x[0]), y[0])
    assert gs.constraint_error(other) < 1e-5


def test_one_layer_may_serve_two_views_before_one_backward():
    layer, (a, b) = gs.nn.WhiteningLinear(6, 3), torch.randn(2, 8, 6).requires_grad_()
    (layer(a) * layer(b)).sum().backward()
    assert layer.weight.grad.isfinite().all()
    assert layer.weight.grad.any()


def test_constant_and_repeated_inputs_are_no_obstacle():
    x = 1e4 * torch.randn(8, 3)
    y = gs.nn.WhiteningLinear(97, 2)(torch.cat([x.repeat(1, 32), torch.ones(8, 1)], 1))
    assert_close(y.T.cov(), torch.eye(2), atol=0.01, rtol=0)


def test_an_overflow_leaves_the_averages_as_they_were():
    layer, x = gs.nn.WhiteningLinear(6, 3), torch.randn(20, 6)
    layer(x).pow(3).sum().backward()
    before = copy.deepcopy(layer.state_dict())
    layer(x / 0).sum().backward()
    assert not layer.weight.grad.isfinite().any()  # so that a GradScaler skips the step
    assert_close(layer.state_dict(), before, atol=0, rtol=0)


def test_half_precision():
    layer, x = gs.nn.WhiteningLinear(6, 3), torch.randn(50, 6)
    exact = copy.deepcopy(layer)(x)
    with torch.autocast("cpu"):
        assert torch.equal(layer(x), exact)
    optimizer = gs.optim.CayleyMuon(layer.bfloat16().parameters())
    layer(x.bfloat16()).pow(3).sum().backward()
    optimizer.step()
    assert_close(layer(x.bfloat16()).float().T.cov(), torch.eye(3), atol=0.02, rtol=0)


@pytest.mark.parametrize(
    ("use", "cause"),
    [
        (lambda: gs.nn.WhiteningLinear(3, 4), "1 to 3 decorrelated outputs"),
        (lambda: gs.nn.WhiteningLinear(3, 2, memory=-1), "memory=-1"),
        (lambda: gs.nn.WhiteningLinear(3, 2)(torch.ones(1, 3)), "at least 2"),
        (lambda: gs.nn.WhiteningLinear(3, 2)(torch.ones(3, 4)), r"\(3, 4\)"),
    ],
)
def test_bad_input_is_named(use, cause):
    with pytest.raises(ValueError, match=cause):
        use()


def test_two_processes_follow_one(tmp_path):
    alone = trained(lambda model: model, slice(None))
    for saved in run_on_two_ranks("tests.nn.ranks", tmp_path):
        assert_close(saved, [alone, alone], atol=1e-8, rtol=0)
