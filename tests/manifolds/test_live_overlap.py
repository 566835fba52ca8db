"""An S that requires a gradient, and one that is replaced between steps."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import gen_stiefel as gs
from tests.manifolds.methods import method_calls
from tests.support import FORMS, dense, overlap, spd

REAL, COMPLEX = torch.float64, torch.complex128
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def _curve(form, dtype):
    """Return an S of this form as a function of one number. It is Hermitian at each."""
    start, heading, left = spd(6, dtype=dtype), spd(6, dtype=dtype) / 5, spd(2, dtype=dtype)
    return {
        "diagonal": lambda t: (start + t * heading).diagonal().real,
        "dense": lambda t: start + t * heading,
        "kronecker": lambda t: gs.Kronecker(left + t * heading[:2, :2], start[:3, :3] * t.exp()),
        "sparse": lambda t: (start + t * heading).to_sparse(),
        "operator": lambda t: gs.Operator(
            6, (start + t * heading).matmul, (start + t * heading).detach().inverse().matmul
        ),
    }[form]


@pytest.mark.parametrize(
    ("kind", "form", "retraction", "dtype"),
    [
        (gs.GeneralizedStiefel, "dense", "cayley", REAL),
        (gs.GeneralizedStiefel, "sparse", "polar", REAL),
        (gs.GeneralizedGrassmann, "dense", "qr", COMPLEX),
        (gs.GeneralizedGrassmann, "kronecker", "cayley", COMPLEX),
        (gs.GeneralizedGrassmann, "diagonal", "polar", REAL),
        (gs.GeneralizedGrassmann, "operator", "cayley", REAL),
    ],
)
def test_every_method_gives_s_its_derivatives(kind, form, retraction, dtype):
    """They are checked by differences, of manifolds whose S requires no gradient."""
    curve, zero = _curve(form, dtype), torch.zeros((), dtype=REAL)
    x = kind(curve(zero)).random(2, 6, 2, dtype=dtype).as_subclass(torch.Tensor)
    u, v = torch.randn(2, *x.shape, dtype=dtype) / 20

    def calls(t):
        manifold = kind(curve(t), retraction=retraction)
        return method_calls(manifold) | {"norm": lambda x, u, v: manifold.norm(x, u)}

    time, step = zero.clone().requires_grad_(), 1e-4
    live, before, at, after = map(calls, (time, zero - step, zero, zero + step))
    for name in live.keys() - ({"dist2"} if kind is gs.GeneralizedStiefel else set()):
        weights = torch.randn_like(at[name](x, u, v))
        y, low, middle, high = (
            (weights * table[name](x, u, v)).real.sum() for table in (live, before, at, after)
        )
        (slope,) = torch.autograd.grad(y, time, create_graph=True)
        assert_close(y, middle, atol=1e-11, rtol=0, msg=name)
        assert_close(slope, (high - low) / (2 * step), atol=1e-7, rtol=1e-6, msg=name)
        if form != "sparse" and name in ("projx", "egrad2rgrad", "retr"):
            (bend,) = torch.autograd.grad(slope, time, retain_graph=True)
            assert_close(bend, (high - 2 * middle + low) / step**2, atol=1e-5, rtol=1e-4, msg=name)


def test_the_variance_of_whitened_features_does_not_depend_on_them():
    features = (torch.randn(200, 12) @ torch.randn(12, 12)).requires_grad_()
    manifold = gs.GeneralizedStiefel(features.T @ features / 200)
    x = manifold.projx(torch.randn(12, 3))
    assert manifold.check_point_on_manifold(x)
    assert torch.autograd.grad((features @ x).square().mean(0).sum(), features)[0].norm() < 1e-5


def test_torch_func_sees_through_the_constructor():
    s, x = spd(4), torch.randn(4, 2, dtype=REAL)

    def loss(s):
        return gs.GeneralizedStiefel(s).projx(x).sum()

    gradient = torch.func.grad(loss)(s)
    assert_close(gradient, torch.autograd.grad(loss(s.requires_grad_()), s)[0])


def test_a_learned_s_is_followed_and_stays_the_users_own():
    s = nn.Parameter(torch.ones(4))
    manifold, x = gs.GeneralizedStiefel(s), torch.eye(4, 2)
    optimizer = torch.optim.SGD([s], lr=1)
    for _ in range(2):
        optimizer.zero_grad()
        manifold.projx(x).sum().backward()
        optimizer.step()
    first = 1.5 + 0.5 * 1.5**-1.5
    assert_close(manifold.S, torch.tensor([first, first, 1, 1]))
    assert_close(manifold.projx(x), x / first**0.5)
    assert all(param is not s for param in manifold.parameters())
    assert not copy.deepcopy(manifold).projx(x).requires_grad


def test_a_constrained_layer_passes_the_gradient_on_and_minimize_does_not():
    s, layer = spd(4).requires_grad_(), nn.Linear(4, 2, dtype=REAL)
    gs.constrain(layer, overlap=s)
    point = gs.GeneralizedStiefel(s).random(4, 2)
    assert gs.minimize(lambda x: x.sum(), point).converged
    assert s.grad is None
    layer.manifold.projx(layer.weight).sum().backward()
    assert s.grad.any()


@pytest.mark.parametrize("form", FORMS)
def test_s_reads_back_as_a_copy_that_can_be_assigned(form):
    given = overlap(form, 6)
    manifold, other = gs.GeneralizedStiefel(given), gs.GeneralizedStiefel()
    other.S = manifold.S
    assert_close(dense(other.S, 6), dense(given, 6))


def test_a_running_average_is_one_line_and_keeps_no_graph():
    data, encoder, layer = torch.randn(6, 20, 5), nn.Linear(5, 5), nn.Linear(5, 2, bias=False)
    gs.constrain(layer, overlap=torch.eye(5))
    optimizer, expected = gs.optim.CayleyMuon(layer.parameters()), torch.eye(5)
    for batch in data:
        features = encoder(batch)
        layer.manifold.S = 0.9 * layer.manifold.S + 0.1 * features.T.cov()
        expected = expected.lerp(features.detach().T.cov(), 0.1)
        optimizer.zero_grad()
        nn.functional.linear(features, layer.manifold.projx(layer.weight)).pow(4).mean().backward()
        optimizer.step()
    assert_close(layer.weight @ expected @ layer.weight.T, torch.eye(2))


@pytest.mark.parametrize("projects", [False, True])
def test_replacing_s_is_quiet_from_the_first_step_and_however_far(projects, either_switch):
    layer = nn.Linear(5, 2, bias=False)
    gs.constrain(layer, overlap=torch.eye(5))
    optimizer = gs.optim.CayleyMuon(layer.parameters())
    for scale in (9, 0.1, 4):
        layer.manifold.S = scale * torch.eye(5)
        optimizer.zero_grad()
        x = torch.randn(8, 5, requires_grad=True)
        sum((gs.project_(layer) if projects else layer)(x).pow(n).sum() for n in (3, 4)).backward()
        optimizer.step()
        assert_close(scale * layer.weight @ layer.weight.T, torch.eye(2))


def test_an_s_whose_gradient_went_nowhere_is_pointed_out():
    manifold, s = gs.GeneralizedStiefel(), spd(3).requires_grad_()
    manifold.S = 2 * s
    with pytest.warns(RuntimeWarning, match="WhiteningLinear"):
        manifold.S = 3 * s
