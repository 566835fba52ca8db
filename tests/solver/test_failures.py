"""`minimize` never passes a failure off as a solution."""

import numpy as np
import pytest
import scipy.linalg
import torch

import gen_stiefel as gs
from benchmarks import solver_problems
from tests.support import spd

import geoopt

DOUBLE, FREE = torch.float64, geoopt.Euclidean()


@pytest.fixture
def x():
    return gs.GeneralizedStiefel().random(6, 2, dtype=DOUBLE)


def _corner(x):
    return x[0, 0]


@pytest.mark.parametrize(
    ("loss", "error", "cause"),
    [
        (lambda x: x.sum() * torch.nan, ValueError, "loss is not finite"),
        (lambda x: x.sum() + torch.inf, ValueError, "loss is not finite"),
        (lambda x: (0 * x).sqrt().sum(), ValueError, "gradient is not finite"),
        (lambda x: torch.tensor(1.0), ValueError, "does not depend on the point"),
        (lambda x: x.detach().sum(), ValueError, "does not depend on the point"),
        (lambda x: 0 * x.sum(), ValueError, "does not depend on the point"),
        (lambda x: x.sum().item(), TypeError, "must return a tensor"),
        (lambda x: x.sum(0), ValueError, "one real number"),
        (lambda x: 1j * x.sum(), ValueError, "one real number"),
    ],
)
def test_a_bad_loss_is_refused(x, loss, error, cause):
    before = x.clone()
    with pytest.raises(error, match=cause):
        gs.minimize(loss, x)
    torch.testing.assert_close(x.detach(), before)
    assert not x.requires_grad


@pytest.mark.parametrize(
    ("points", "error", "cause"),
    [
        (lambda x: [x, FREE.origin(2, dtype=DOUBLE)], ValueError, r"not depend on points\[1\]"),
        (lambda x: x.mul_(1.0001), ValueError, "off its manifold: XᵀSX = I is off by 2.0e-04"),
        (lambda x: x.mul_(torch.nan), ValueError, "non-finite entries"),
        (lambda x: [x, torch.ones(2)], ValueError, "one precision"),
        (lambda x: x.requires_grad_() * 1, ValueError, "detach it"),
        (lambda x: [], ValueError, "no points"),
        (lambda x: [x.numpy()], TypeError, "must be a tensor"),
        (lambda x: geoopt.Sphere().random(3, 3), TypeError, "only gen_stiefel's manifolds"),
    ],
)
def test_bad_points_are_refused(x, points, error, cause):
    with pytest.raises(error, match=cause):
        gs.minimize(lambda x, *_: _corner(x), points(x))


@pytest.mark.parametrize(
    "untagged",
    [lambda x: x.manifold.projx(x + 1), torch.clone, torch.detach, lambda x: x.float().double()],
)
def test_a_point_that_lost_its_manifold_is_refused_until_it_is_given_one(x, untagged):
    y, target = untagged(x), torch.randn(6, 2, dtype=DOUBLE)

    def loss(*points):
        return sum((point - target).square().sum() for point in points)

    for points in (y, [x, y], torch.nn.Parameter(y), geoopt.ManifoldParameter(y)):
        with pytest.raises(TypeError, match=r"carries no manifold.*manifold="):
            gs.minimize(loss, points)
    assert gs.minimize(loss, y, manifold=x.manifold).converged
    np.testing.assert_allclose(y, scipy.linalg.polar(target)[0], atol=1e-7)


@pytest.mark.parametrize("wrap", [torch.clone, torch.nn.Parameter, geoopt.ManifoldParameter])
def test_numbers_are_free_once_that_is_said(wrap):
    x = wrap(torch.zeros(3, dtype=DOUBLE))
    assert gs.minimize(lambda x: (x - 2).square().sum(), x, manifold=FREE).converged
    assert x.tolist() == pytest.approx([2, 2, 2])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"init": "keep"}, "kept Gram matrix"),
        ({"radius": 0.3}, "radius 0.3"),
        ({"gains": True, "radius": 1.0}, "gains"),
        ({"weights": "weight", "view": gs.View(blocks=(3, 1))}, "unequal blocks"),
    ],
)
def test_a_weight_that_is_more_than_a_point_is_refused_unless_frozen(options, cause):
    layer = torch.nn.Linear(6, 4, dtype=DOUBLE)
    gs.constrain(layer, **options)
    inputs = torch.randn(6, dtype=DOUBLE)

    def loss(*_):
        return layer(inputs).square().sum()

    with pytest.raises(TypeError, match=f"{cause}.*Freeze it"):
        gs.minimize(loss, layer.parameters())
    layer.weight.requires_grad_(False)
    assert gs.minimize(loss, layer.parameters()).converged
    torch.testing.assert_close(layer.bias, -layer.weight @ inputs)


def test_an_s_that_changes_on_the_way_is_refused():
    x = gs.GeneralizedStiefel(spd(6)).random(6, 2)
    with pytest.raises(ValueError, match="the S of the point changed"):
        gs.minimize(_corner, x, callback=lambda _: setattr(x.manifold, "S", spd(6)))


def test_an_s_cannot_be_among_the_points():
    s = torch.ones(6, dtype=DOUBLE, requires_grad=True)
    x = gs.GeneralizedStiefel(s).random(6, 2)
    with pytest.raises(ValueError, match=r"the S of points\[0\] changed"):
        gs.minimize(lambda x, s: _corner(x) + (s - 2).square().sum(), [x, s], manifold=FREE)


def test_a_running_s_is_refused_at_once_and_its_advice_works():
    layer, calls = gs.nn.WhiteningLinear(5, 2, dtype=DOUBLE), []
    inputs = torch.randn(40, 5, dtype=DOUBLE)

    def loss(_):
        calls.append(None)
        return (layer(inputs) - inputs[:, :2]).square().sum()

    with pytest.raises(ValueError, match=r"call eval\(\) first"):
        gs.minimize(loss, layer.weight)
    assert len(calls) == 1
    layer.eval()
    assert gs.minimize(loss, layer.weight).converged
    assert gs.constraint_error(layer) < 1e-12


def test_the_advice_for_a_point_off_its_manifold_works(x):
    x.mul_(2)
    with pytest.raises(ValueError, match=r"x\.data = manifold\.projx\(x\)"):
        gs.minimize(_corner, x)
    x.data = x.manifold.projx(x)
    assert gs.minimize(_corner, x).value == pytest.approx(-1)


@pytest.mark.parametrize("dtype", [torch.float32, DOUBLE])
@pytest.mark.parametrize(
    "wrong",
    [lambda a, x: a @ x, lambda a, x: -2 * a @ x, lambda a, x: 2 * a @ x + 1],
    ids=["a factor", "a sign", "a term"],
)
def test_a_wrong_gradient_is_refused(wrong, dtype):
    a, x = spd(9, dtype=dtype), gs.GeneralizedGrassmann().random(9, 2, dtype=dtype)
    with pytest.raises(ValueError, match="not that of the loss"):
        gs.minimize(lambda x: (x * (a @ x)).sum(), x, gradient=lambda x: wrong(a, x))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"precondition": torch.neg}, "positive definite"),
        ({"precondition": torch.t}, r"gave shape \(2, 6\)"),
        ({"gradient": lambda x: [x, x]}, "gave 2 results for 1"),
        ({"manifold": gs.Sphere()}, "carry another"),
        ({"memory": 0}, "memory must be at least 1"),
        ({"rtol": -1}, "rtol must be at least 0"),
    ],
)
def test_bad_options_are_refused(x, options, cause):
    with pytest.raises(ValueError, match=cause):
        gs.minimize(_corner, x, **options)


def test_a_step_out_of_the_losss_domain_is_shortened():
    x = torch.tensor([5.0], dtype=DOUBLE)
    assert gs.minimize(lambda x: (100 * x - x.log()).sum(), x, manifold=FREE).converged
    assert x.item() == pytest.approx(0.01, rel=1e-12)


def test_an_interruption_leaves_a_plain_tensor_where_it_was():
    x, factors = torch.ones(2), iter([1.0])
    with pytest.raises(StopIteration):
        gs.minimize(lambda x: next(factors) * x.square().sum(), x, manifold=FREE)
    assert x.tolist() == [1, 1]


def test_a_loss_that_turns_non_finite_leaves_the_last_good_points(x):
    seen = []
    with pytest.raises(ValueError, match="not finite however short"):
        gs.minimize(
            lambda x: _corner(x) * (torch.nan if len(seen) == 2 else 1), x, callback=seen.append
        )
    assert _corner(x).item() == seen[-1].value


@pytest.mark.parametrize(
    "loss",
    [lambda x: 2 * _corner(x).detach() - _corner(x), lambda x: (x - 0.1).abs().sum()],
    ids=["a wrong gradient", "kinks"],
)
def test_a_stall_is_not_convergence(x, loss):
    with pytest.warns(RuntimeWarning, match="did not converge"):
        solution = gs.minimize(loss, x)
    assert (solution.reason, solution.converged) == ("stalled", False)
    assert solution.value == loss(x).item()


@pytest.mark.filterwarnings("ignore:minimize did not converge")
@pytest.mark.parametrize("penalty", [1e12, 1e20, 1e30, 1e40])
@pytest.mark.parametrize("seed", range(3))
def test_a_huge_first_gradient_does_not_loosen_the_tolerance(penalty, seed):
    torch.manual_seed(seed)
    a = torch.tensor(solver_problems.string(12).a.toarray())
    expected = torch.linalg.eigvalsh(a[1:, 1:])[:2].sum().item()
    a[0, 0] = penalty
    x = gs.GeneralizedGrassmann().random(12, 2, dtype=DOUBLE)
    solution = gs.minimize(lambda x: (x * (a @ x)).sum(), x, max_steps=300)
    assert not solution.converged or solution.value == pytest.approx(expected, rel=1e-9)


def test_running_out_of_steps_is_not_convergence(x):
    with pytest.warns(RuntimeWarning, match="max_steps"):
        solution = gs.minimize(_corner, x, max_steps=2)
    assert (solution.steps, solution.converged) == (2, False)
