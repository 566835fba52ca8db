"""Each map against an independent source: the dense paper, an ODE solver, SciPy or pymanopt."""

import math

import numpy as np
import pymanopt.manifolds
import pytest
import scipy.integrate
import scipy.linalg
import scipy.stats
import torch
from torch.testing import assert_close

import gen_stiefel as gs
from tests import reference
from tests.support import FORMS, Operations, dense, gram_error, overlap, spd

F64 = torch.float64


def _setting(kind, form="dense", n=6, p=2, dtype=F64, **options):
    s = overlap(form, n, dtype=dtype)
    manifold = kind(s, **options)
    x = manifold.random(n, p, dtype=dtype).detach()
    u = manifold.proju(x, torch.randn_like(x))
    return manifold, dense(s, n, dtype), x, u / manifold.norm(x, u)


@pytest.mark.parametrize("dtype", [F64, torch.complex128])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("p", [1, 3, 6])
def test_retr_and_proju_are_the_papers_equations(form, p, dtype):
    manifold, s, x, _ = _setting(gs.GeneralizedStiefel, form, p=p, dtype=dtype)
    m = torch.randn_like(x)
    w = reference.skew(x.numpy(), m.numpy(), s.numpy())
    expected = reference.cayley(x.numpy(), w, s.numpy(), 1.0)
    np.testing.assert_allclose(manifold.retr(x, m), expected, atol=1e-13)
    np.testing.assert_allclose(manifold.proju(x, m), w @ s.numpy() @ x.numpy(), atol=1e-13)


def test_the_spheres_retraction_is_cayleys():
    x, m = gs.Sphere().random(5, dtype=F64), torch.randn(5, 1, dtype=F64)
    column, eye = x.numpy()[:, None], np.eye(5)
    expected = reference.cayley(column, reference.skew(column, m.numpy(), eye), eye, 1.0)
    np.testing.assert_allclose(gs.Sphere().retr(x, m[:, 0]), expected[:, 0], atol=1e-14)


@pytest.mark.parametrize("kind", [gs.GeneralizedStiefel, gs.GeneralizedGrassmann])
def test_expmap_and_its_transport_solve_their_differential_equations(kind):
    manifold, s, x, u = _setting(kind)
    u, v = 2.5 * u, manifold.proju(x, torch.randn_like(x))

    def motion(_, state):  # all acceleration is normal
        y, velocity, carried = state.reshape(3, *x.shape)
        pull = -y @ velocity.T @ s.numpy()
        return np.stack([velocity, pull @ velocity, pull @ carried]).ravel()

    start = torch.stack([x, u, v]).numpy().ravel()
    solution = scipy.integrate.solve_ivp(motion, (0, 1), start, rtol=1e-12, atol=1e-12)
    end, _, carried = solution.y[:, -1].reshape(3, *x.shape)
    np.testing.assert_allclose(manifold.expmap(x, u), end, atol=1e-9)
    if kind is gs.GeneralizedGrassmann:
        np.testing.assert_allclose(manifold.expmap_transp(x, u, v)[1], carried, atol=1e-9)


@pytest.mark.parametrize("form", FORMS)
def test_projx_is_the_polar_factor(form):
    manifold, s, x, _ = _setting(gs.GeneralizedStiefel, form, p=3)
    root = scipy.linalg.cholesky(s)
    for spread in (1.0, 1e-3, 1e-6):
        a = torch.randn_like(x) * torch.tensor([1, 1, spread]) @ spd(3)
        expected = np.linalg.solve(root, scipy.linalg.polar(root @ a.numpy())[0])
        np.testing.assert_allclose(manifold.projx(a), expected, atol=1e-13 / spread)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("scale", [0, 1e-30, 1, 1e30])
def test_projx_completes_missing_rank_at_any_scale(form, scale):
    s = overlap(form, 6, dtype=torch.float32)
    point = gs.GeneralizedStiefel(s).projx(scale * torch.ones(6, 3))
    assert gram_error(point, dense(s, 6, torch.float32)) < 1e-5


@pytest.mark.parametrize("retraction", ["polar", "qr"])
def test_stiefel_agrees_with_pymanopt(retraction):
    ours, _, x, u = _setting(gs.GeneralizedStiefel, "identity", retraction=retraction)
    theirs = pymanopt.manifolds.Stiefel(6, 2, retraction=retraction)
    g, y = torch.randn_like(x), ours.retr(x, u)
    for mine, other, arguments in [
        (ours.proju, theirs.projection, (x, g)),
        (ours.egrad2rgrad, theirs.euclidean_to_riemannian_gradient, (x, g)),
        (ours.inner, theirs.inner_product, (x, u, g)),
        (ours.norm, theirs.norm, (x, u)),
        (ours.retr, theirs.retraction, (x, u)),
        (ours.expmap, theirs.exp, (x, u)),
        (ours.transp, theirs.transport, (x, y, u)),
    ]:
        expected = other(*(t.numpy() for t in arguments))
        np.testing.assert_allclose(mine(*arguments), expected, atol=1e-12)


def test_grassmann_agrees_with_pymanopt():
    ours, _, x, u = _setting(gs.GeneralizedGrassmann, "identity", retraction="polar")
    theirs = pymanopt.manifolds.Grassmann(6, 2)
    g, y = torch.randn_like(x), ours.random(6, 2, dtype=F64)
    for mine, other, arguments in [
        (ours.proju, theirs.projection, (x, g)),
        (ours.egrad2rgrad, theirs.euclidean_to_riemannian_gradient, (x, g)),
        (ours.inner, theirs.inner_product, (x, u, g)),
        (ours.retr, theirs.retraction, (x, u)),
        (ours.logmap, theirs.log, (x, y)),
        (ours.dist, theirs.dist, (x, y)),
    ]:
        expected = other(*(t.numpy() for t in arguments))
        np.testing.assert_allclose(mine(*arguments), expected, atol=1e-11)
    # Its exponential changes basis afterwards, so compare the subspaces.
    mine, other = ours.expmap(x, u).numpy(), theirs.exp(x.numpy(), u.numpy())
    np.testing.assert_allclose(mine @ mine.T, other @ other.T, atol=1e-12)


def test_subspaces_ignore_the_choice_of_basis():
    manifold, s, x, u = _setting(gs.GeneralizedGrassmann)
    y, v = manifold.expmap(x, u), manifold.proju(x, torch.randn_like(x))
    rotation = torch.linalg.qr(torch.randn(2, 2, dtype=F64)).Q
    root = scipy.linalg.cholesky(s)
    angles = scipy.linalg.subspace_angles(root @ x.numpy(), root @ y.numpy())
    assert manifold.dist(x, y @ rotation) == pytest.approx(np.linalg.norm(angles), abs=1e-12)
    assert_close(manifold.transp(x, y @ rotation, v), manifold.expmap_transp(x, u, v)[1] @ rotation)


def test_subspaces_at_right_angles_have_a_distance():
    x, y = torch.eye(4, dtype=F64).chunk(2, -1)
    assert gs.GeneralizedGrassmann().dist(x, y) == pytest.approx(math.pi / math.sqrt(2))


def test_the_stiefel_logarithm_reaches_far_and_says_when_it_cannot():
    manifold, _, x, u = _setting(gs.GeneralizedStiefel, n=9, p=4)
    assert_close(manifold.logmap(x, manifold.expmap(x, 2 * u)), 2 * u, atol=1e-10, rtol=0)
    with pytest.raises(RuntimeError, match="did not converge"):
        manifold.logmap(x, -x)
    with pytest.raises(RuntimeError, match="did not converge"):
        gs.GeneralizedStiefel().dist(torch.eye(2), torch.eye(2).flip(0))  # det +1 and det −1


def test_the_sphere_and_the_lines_by_hand():
    east, north, up = torch.eye(3, dtype=F64)
    beyond = math.cos(2.5) * east + math.sin(2.5) * north
    sphere, lines = gs.Sphere(), gs.Grassmann()
    assert_close(sphere.expmap(east, 2.5 * north), beyond)
    assert_close(lines.expmap(east, 2.5 * north), beyond)  # no sign is flipped
    assert_close(sphere.logmap(east, beyond), 2.5 * north)
    assert_close(lines.logmap(east, beyond), (2.5 - math.pi) * north)
    assert lines.dist(east, beyond) == pytest.approx(math.pi - 2.5)
    assert lines.dist(east, -east) == 0
    assert_close(sphere.transp(east, north, north + up), up - east)
    assert_close(sphere.expmap(east, sphere.logmap(east, -east)), -east)
    assert_close(lines.projx(-3 * east), -east)


@pytest.mark.parametrize("angle", [0.003, 0.049, 0.5, 7.0])
def test_expmap_turns_the_plane_to_full_precision(angle):
    quarter = torch.tensor([[0, -1], [1, 0]], dtype=F64)
    turned = gs.GeneralizedStiefel().expmap(torch.eye(2, dtype=F64), angle * quarter)
    expected = math.cos(angle) * torch.eye(2, dtype=F64) + math.sin(angle) * quarter
    assert_close(turned, expected, atol=1e-13, rtol=0)


def test_small_distances_keep_their_digits():
    x = torch.tensor([1.0, 0.0])
    assert gs.Sphere().dist(x, torch.tensor([1.0, 1e-6])) == pytest.approx(1e-6, rel=1e-5)


@pytest.mark.parametrize("form", ["identity", "diagonal", "dense", "kronecker", "sparse"])
def test_random_points_are_uniform(form):
    s = overlap(form, 3, condition=100)
    points = gs.GeneralizedStiefel(s).random(3000, 3, 2, dtype=F64)
    whitened = scipy.linalg.cholesky(dense(s, 3)) @ points.numpy()
    # Each coordinate of a uniform point of the 2-sphere is uniform in [−1, 1].
    for entries in whitened.reshape(-1, 6).T:
        assert scipy.stats.kstest(entries, "uniform", args=(-1, 2)).pvalue > 1e-4


def test_a_tall_point_needs_no_square_memory():
    manifold = gs.GeneralizedStiefel(torch.rand(30_000) + 1)
    with Operations() as operations:
        x = manifold.random(30_000, 50)
        u = manifold.egrad2rgrad(x, torch.randn_like(x) / 2000)
        manifold.retr_transp(x, u, u)
        manifold.dist(x, manifold.expmap(x, u))
    assert operations.largest < 2 * x.numel()


@pytest.mark.parametrize("along_step", [True, False])
def test_large_single_precision_maps_agree_with_the_paper(along_step):
    """This size takes every fast path: oneDNN, panels, probes and the series."""
    manifold = gs.GeneralizedStiefel()
    x = manifold.random(700, 300).detach()
    u = torch.randn_like(x) / 700
    v = -3 * u
    v[-1] += 0 if along_step else torch.randn(300) / 200
    y, carried = manifold.retr_transp(x, u, v)
    x, u, v, eye = (t.double().numpy() for t in (x, u, v, torch.eye(700)))
    expected = reference.cayley(x, reference.skew(x, u, eye), eye, 1.0)
    np.testing.assert_allclose(y, expected, atol=2e-7)
    np.testing.assert_allclose(carried, reference.skew(expected, v, eye) @ expected, atol=1e-7)


def test_forward_derivatives_pass_through_large_products():
    manifold = gs.GeneralizedStiefel()
    x, u, change = manifold.random(1024, 128).detach(), *torch.randn(2, 1024, 128)
    _, derivative = torch.func.jvp(lambda u: manifold.proju(x, u), (u,), (change,))
    assert_close(derivative, change - x @ (x.T @ change + change.T @ x) / 2)
