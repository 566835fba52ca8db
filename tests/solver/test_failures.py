"""`minimize` never passes a failure off as a solution."""

import pytest
import torch

import gen_stiefel as gs
from benchmarks import solver_problems

import geoopt

DOUBLE = torch.float64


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
        (lambda x: [x, torch.ones(2).double()], ValueError, r"not depend on points\[1\]"),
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
    ("options", "cause"),
    [
        ({"precondition": torch.neg}, "positive definite"),
        ({"precondition": torch.t}, "turned shapes"),
        ({"memory": 0}, "memory must be at least 1"),
        ({"rtol": -1}, "rtol must be at least 0"),
    ],
)
def test_bad_options_are_refused(x, options, cause):
    with pytest.raises(ValueError, match=cause):
        gs.minimize(_corner, x, **options)


def test_a_step_out_of_the_losss_domain_is_shortened():
    x = torch.tensor([5.0], dtype=DOUBLE)
    assert gs.minimize(lambda x: (100 * x - x.log()).sum(), x).converged
    assert x.item() == pytest.approx(0.01, rel=1e-12)


def test_an_interruption_leaves_a_plain_tensor_where_it_was():
    x, factors = torch.ones(2), iter([1.0])
    with pytest.raises(StopIteration):
        gs.minimize(lambda x: next(factors) * x.square().sum(), x)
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
@pytest.mark.parametrize("penalty", [1e12, 1e20, 1e40])
def test_a_huge_first_gradient_does_not_loosen_the_tolerance(penalty):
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
