"""The public checks pass sound manifolds, and name the axiom that a broken one violates."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import gen_stiefel as gs
from gen_stiefel import testing
from tests.support import cnn, constrained_cnn, dense

import geoopt


class ShortCayley(gs.GeneralizedStiefel):
    """Exact on the manifold, but with nothing to stop rounding from growing."""

    def retr(self, x, u):
        a = x.mT @ u
        turn, v = (a - a.mT) / 2, u - x @ (a + a.mT) / 2
        k = v.mT @ v - turn.mT @ turn
        return x + (v - x @ k / 2) @ torch.linalg.inv(torch.eye(x.shape[-1]) - turn / 2 + k / 4)


class Linear(gs.GeneralizedStiefel):
    def retr(self, x, u):
        return x + u


class HalfStep(gs.GeneralizedStiefel):
    def retr(self, x, u):
        return super().retr(x, u / 2)


class Overshooting(gs.GeneralizedStiefel):
    def proju(self, x, u):
        return 2 * super().proju(x, u)


class PrintedGradient(gs.GeneralizedStiefel):
    def egrad2rgrad(self, x, u):
        return self.proju(x, u)


class NoTransport(gs.GeneralizedStiefel):
    def retr_transp(self, x, u, v):
        return self.retr(x, u), v


class FirstOrderOnly(gs.GeneralizedStiefel):
    """The right value and gradient, but autograd sees a straight line."""

    def projx(self, x):
        y = super().projx(x.detach())
        return y + self.proju(y, x - x.detach())


class BySingularVectors(gs.GeneralizedStiefel):
    def projx(self, x):
        left, _, right = torch.linalg.svd(x, full_matrices=False)
        return left @ right


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("manifold", "axiom"),
    [
        (Linear(), "constraint"),
        (HalfStep(), "retraction"),
        (Overshooting(), "projection"),
        (PrintedGradient(torch.arange(1.0, 8.0)), "gradient"),
        (NoTransport(), "transport"),
        (FirstOrderOnly(), "derivatives"),
        (BySingularVectors(), "derivatives"),
        (geoopt.CanonicalStiefel(), "projection"),
    ],
)
def test_a_broken_manifold_is_caught(manifold, axiom, dtype):
    with pytest.raises(AssertionError, match=f"\n  {axiom}: "):
        testing.check_manifold(manifold, (7, 3), dtype=dtype, steps=5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_only_the_long_run_catches_the_short_cayley_form(dtype):
    testing.check_manifold(ShortCayley(), (7, 3), dtype=dtype, steps=1)
    with pytest.raises(AssertionError, match="axioms:\n  stability: after"):
        testing.check_manifold(ShortCayley(), (7, 3), dtype=dtype)


@pytest.mark.parametrize(
    ("manifold", "shape"),
    [
        (gs.GeneralizedStiefel(), (7, 3)),
        (gs.GeneralizedGrassmann(torch.arange(1.0, 8.0)), (2, 7, 3)),
        (gs.Grassmann(), (2, 7)),
        (geoopt.Euclidean(1), (5,)),
        (geoopt.EuclideanStiefel(), (7, 3)),
        (geoopt.Sphere(), (5,)),
        (geoopt.PoincareBall(c=torch.tensor(1.0, dtype=torch.float64)), (5,)),
    ],
)
def test_a_sound_manifold_passes_and_the_generator_is_spared(manifold, shape):
    before = torch.get_rng_state()
    testing.check_manifold(manifold, shape)
    assert torch.equal(before, torch.get_rng_state())


def test_the_derivatives_of_other_manifolds_are_checked_on_request():
    for sound in (geoopt.Euclidean(1), geoopt.Sphere()):
        testing.check_manifold(sound, (5,), steps=1, derivatives=True)
    with pytest.raises(AssertionError, match="derivatives: projx"):
        testing.check_manifold(geoopt.EuclideanStiefel(), (7, 3), steps=1, derivatives=True)


@pytest.mark.parametrize("damage", [1.001, torch.nan])
def test_assert_feasible_names_the_layer(damage):
    model = constrained_cnn()
    testing.assert_feasible(model)
    model[3].weight.data.mul_(damage)
    with pytest.raises(AssertionError, match=r":\n  3\.weight: \S+$"):
        testing.assert_feasible(model)


def test_assert_feasible_refuses_a_model_with_no_constraint():
    with pytest.raises(AssertionError, match="no constrained"):
        testing.assert_feasible(cnn())


@given(st.data())
def test_the_strategies_keep_their_promises(data):
    *_, n, p = shape = data.draw(testing.shapes())
    s = data.draw(testing.overlaps(n, max_condition=30))
    manifold, s = gs.GeneralizedStiefel(s), dense(s, n)
    x = data.draw(testing.points(manifold, shape))
    u = data.draw(testing.tangents(manifold, x, max_norm=2))
    assert 1 <= p <= n
    assert torch.linalg.cond(s) < 30.001
    assert (x.mT @ s @ u + u.mT @ s @ x).abs().max() < 1e-12
    assert (u * (s @ u)).sum((-2, -1)).max() < 4.001
