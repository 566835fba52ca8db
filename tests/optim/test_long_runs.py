"""Thousands of steps against a steady normal gradient, which is what amplifies rounding."""

from itertools import product

import pytest
import scipy.linalg
import torch

import gen_stiefel as gs
from tests.support import LIMIT, gram_error, spd

import geoopt

pytestmark = pytest.mark.usefixtures("either_switch")
SGD, ADAM = geoopt.optim.RiemannianSGD, geoopt.optim.RiemannianAdam


def _minimise(x, a, s, optimizer, steps, limit):
    """Minimise tr XᵀAX, checking the constraint at every step, and return the end value."""
    decay = torch.optim.lr_scheduler.MultiStepLR(optimizer, [steps * 7 // 10, steps * 9 // 10])
    point = x.detach().view(len(a), -1)
    for _ in range(steps):
        x.grad = (2 * a @ point).view_as(x)
        optimizer.step()
        decay.step()
        assert gram_error(point, s) < limit
    return float((point.double() * (a.double() @ point.double())).sum())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("manifold", "kind", "options"),
    [
        (gs.GeneralizedStiefel, gs.optim.CayleySGD, {"lr": 0.05}),
        (gs.GeneralizedStiefel, gs.optim.CayleyAdam, {"lr": 0.1}),
        (gs.GeneralizedStiefel, SGD, {"lr": 0.05, "momentum": 0.9}),
        (gs.GeneralizedStiefel, ADAM, {"lr": 0.2}),
        (gs.GeneralizedGrassmann, gs.optim.CayleySGD, {"lr": 0.05}),
    ],
)
def test_the_generalized_eigenproblem(manifold, kind, options, dtype):
    a, s = spd(30, 10, dtype), spd(30, 100, dtype)
    x = geoopt.ManifoldParameter(manifold(s).random(30, 3))
    value = _minimise(x, a, s.double(), kind([x], **options), 2000, LIMIT[dtype])
    expected = scipy.linalg.eigh(a.double(), s.double(), eigvals_only=True)[:3].sum()
    assert value == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("shift", [0, 1000])
@pytest.mark.parametrize(("n", "p"), [(100, 40), (40, 40)])
def test_a_wide_point_whose_drift_is_only_probed(n, p, shift):
    a = spd(n, 10, torch.float32) + shift * torch.eye(n)
    x = geoopt.ManifoldParameter(gs.GeneralizedStiefel().random(n, p))
    value = _minimise(x, a, None, gs.optim.CayleySGD([x], lr=0.03), 1000, 1e-5)
    assert value == pytest.approx(scipy.linalg.eigvalsh(a.double())[:p].sum(), rel=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (gs.optim.GrassmannSGD, {"lr": 0.05}),
        (gs.optim.GrassmannAdam, {"lr": 0.02}),
        (SGD, {"lr": 0.02, "momentum": 0.9}),
        (ADAM, {"lr": 0.02}),
    ],
)
def test_the_lowest_eigenvector(kind, options, dtype):
    a = spd(30, 10, dtype)
    y = geoopt.ManifoldParameter(gs.Grassmann().random(30, dtype=dtype))
    assert _minimise(y, a, None, kind([y], **options), 2000, LIMIT[dtype]) == pytest.approx(
        1, rel=1e-4
    )


@pytest.mark.parametrize("q", [0.5, 4.0, None])
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
@pytest.mark.parametrize("shape", [(2, 2), (40, 40), (60, 3)])
def test_steps_as_long_as_the_cap_allows(q, dtype, shape):
    x = geoopt.ManifoldParameter(gs.GeneralizedStiefel().random(shape, dtype=dtype))
    optimizer = gs.optim.CayleySGD([x], lr=1.0, momentum=0, q=q)
    for _ in range(300):  # a gradient of rank one gives the series its largest ratio
        x.grad = 10 * torch.randn_like(x[:, :1]) * torch.randn_like(x[:1])
        optimizer.step()
        assert gram_error(x) < 1e-5


def test_a_complex_hermitian_pencil():
    a, s = spd(12, 10, torch.complex64), spd(12, 100, torch.complex64)
    x = geoopt.ManifoldParameter(gs.GeneralizedStiefel(s).random(12, 3))
    optimizer = gs.optim.CayleySGD([x], lr=0.05)
    for _ in range(1000):
        optimizer.zero_grad()
        value = (x.mH @ a @ x).diagonal().real.sum()
        value.backward()
        optimizer.step()
        assert gram_error(x, s.cdouble()) < 1e-5
    expected = scipy.linalg.eigh(a, s, eigvals_only=True)[:3].sum()
    assert value.item() == pytest.approx(expected, rel=1e-4)


def test_the_error_of_the_fixed_point_form_does_not_gather():
    a = spd(30, 10, torch.float32)
    x = geoopt.ManifoldParameter(gs.GeneralizedStiefel().random(30, 3))
    optimizer = gs.optim.CayleySGD([x], lr=0.005, iterations=5)
    value = _minimise(x, a, None, optimizer, 2000, 1e-5)
    assert value == pytest.approx(scipy.linalg.eigvalsh(a.double())[:3].sum(), rel=1e-4)


def test_the_printed_gradient_misses_the_optimum():
    a, s = spd(30, 10), spd(30, 10)
    ends = {}
    for gradient in ("riemannian", "euclidean"):
        x = geoopt.ManifoldParameter(gs.GeneralizedStiefel(s).origin(30, 3))
        optimizer = gs.optim.CayleySGD([x], lr=0.01, gradient=gradient)
        ends[gradient] = -_minimise(x, -a, s, optimizer, 1000, 1e-12)
    optimum = scipy.linalg.eigh(a, s, eigvals_only=True)[-3:].sum()
    assert ends["riemannian"] == pytest.approx(optimum)
    assert ends["euclidean"] < 0.8 * optimum


@pytest.mark.parametrize(
    ("n", "p"),
    [*product([250, 1000, 4608, 16_000], [1, 4, 9, 40, 128]), *product([100_003], [1, 4, 9])],
)
def test_long_columns_of_equal_entries_whose_rounding_adds_up(n, p):
    manifold = gs.GeneralizedStiefel()
    waves = torch.cos(torch.pi * (torch.arange(n)[:, None] + 0.5) * torch.arange(p) / n)
    for columns in (waves, waves.T.contiguous().T):
        x = geoopt.ManifoldParameter(manifold.projx(columns), manifold=manifold)
        optimizer = gs.optim.CayleySGD([x], lr=0.3)
        for _ in range(4):
            assert gram_error(x) < 1e-5
            x.grad = x.detach().clone()
            optimizer.step()


@pytest.mark.parametrize("kind", [gs.optim.GrassmannSGD, gs.optim.GrassmannAdam])
def test_a_long_filter_of_equal_entries(kind):
    y = geoopt.ManifoldParameter(gs.Sphere().projx(torch.ones(150_528)), manifold=gs.Sphere())
    y.grad = torch.zeros_like(y)
    kind([y]).step()
    assert gram_error(y[:, None]) < 1e-6


@pytest.mark.parametrize(
    ("manifold", "shape"),
    [
        (gs.GeneralizedStiefel(), (100, 40)),
        (gs.GeneralizedStiefel(), (8, 8)),
        (gs.Sphere(), (8, 100)),
    ],
)
def test_spectral_steps_under_every_kind_of_gradient(manifold, shape):
    x = geoopt.ManifoldParameter(manifold.random(shape))
    optimizer = gs.optim.CayleyMuon([x], lr=0.1, momentum=0.5)
    gradients = [
        lambda: torch.zeros(shape),
        lambda: torch.ones(shape[0], 1) * torch.randn(shape[1]),
        lambda: 1e-22 * torch.randn(shape),
        lambda: x.detach() + 1e-3 * torch.randn(shape),
        lambda: 1e30 * torch.randn(shape[0], 1) * torch.randn(shape[1]),
    ]
    for step in range(2000):
        x.grad = gradients[step // 200 % 5]()
        optimizer.step()
        assert gram_error(x if manifold.ndim == 2 else x.unsqueeze(-1)) < 1e-5


@pytest.mark.parametrize(("n", "p"), [(8000, 16), (100_000, 4), (3000, 300)])
def test_a_spectral_step_along_a_long_gradient_of_rank_one(n, p):
    x = geoopt.ManifoldParameter(gs.GeneralizedStiefel().origin(n, p))
    start, x.grad = x.detach().clone(), torch.ones(n, 1) * torch.randn(p)
    gs.optim.CayleyMuon([x], lr=0.1).step()
    assert gram_error(x) < 1e-5
    assert 0.06 < torch.linalg.matrix_norm(x - start, 2) < 0.13


@pytest.mark.parametrize(
    ("manifold", "shape"), [(gs.GeneralizedStiefel(), (300, 130)), (gs.Sphere(), (130, 300))]
)
@pytest.mark.parametrize("rank", [1, 130])
def test_a_direction_in_bfloat16_leaves_the_point_exact(manifold, shape, rank, monkeypatch):
    monkeypatch.setattr("gen_stiefel.backend.precision.has_fast_bfloat16", lambda device: True)
    start = manifold.random(shape)
    gradient = torch.randn(shape[0], rank) @ torch.randn(rank, shape[1])
    exact, x = (
        geoopt.ManifoldParameter(t, manifold=manifold) for t in (start.double(), start.clone())
    )
    for point in (exact, x):
        optimizer, point.grad = gs.optim.CayleyMuon([point], lr=0.1), gradient.to(point.dtype)
        optimizer.step()
    slopes = [((point - start) * gradient).sum().item() for point in (exact, x)]
    assert slopes[1] == pytest.approx(slopes[0], rel=0.1)
    for _ in range(20):
        before = x.detach().clone()
        optimizer.step()
        assert gram_error(x if manifold.ndim == 2 else x.unsqueeze(-1)) < 1e-5
        steps = x - before if manifold.ndim == 2 else (x - before).unsqueeze(-1)
        assert torch.linalg.matrix_norm(steps, 2).max() < 0.13
