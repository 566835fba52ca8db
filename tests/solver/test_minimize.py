"""`minimize` finds the minima that SciPy and closed forms give."""

import numpy as np
import pytest
import scipy.linalg
import scipy.optimize
import scipy.sparse.linalg
import torch
from torch.testing import assert_close

import gen_stiefel as gs
from benchmarks import solver_problems
from gen_stiefel.solver.curvature import InverseHessian
from tests.support import FORMS, LIMIT, batch, constrained_cnn, dense, gram_error, overlap, spd

import geoopt

DOUBLE = torch.float64


def _trace(a, weights=1):
    return lambda x: (x.conj() * (a @ x) * weights).real.sum()


@pytest.mark.parametrize("dtype", LIMIT)
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kind", [gs.GeneralizedStiefel, gs.GeneralizedGrassmann])
def test_a_weighted_trace_on_every_form_of_s(kind, form, dtype):
    a, s = spd(9, dtype=dtype), overlap(form, 9, dtype=dtype)
    weights = torch.tensor([1, 1] if kind.subspace else [2, 1])
    manifold, s = kind(s), dense(s, 9, dtype)
    x = manifold.random(9, 2, dtype=dtype)
    solution = gs.minimize(_trace(a, weights), x)
    expected = scipy.linalg.eigh(a.to(s.dtype), s, eigvals_only=True)[:2] @ weights.numpy()
    assert solution.converged
    assert solution.reason == "tolerance" or dtype.to_real() == torch.float32
    assert solution.value == pytest.approx(expected, rel=LIMIT[dtype])
    assert gram_error(x, s) < LIMIT[dtype]


@pytest.mark.parametrize("form", ["dense", "sparse"])
def test_the_solution_describes_the_points(form):
    manifold, loss = gs.GeneralizedStiefel(overlap(form, 9)), _trace(spd(9))
    x, calls, seen = geoopt.ManifoldParameter(manifold.random(9, 2)), [], []

    def callback(solution):
        seen.append(solution.steps)
        return solution.steps == 3

    solution = gs.minimize(lambda x: calls.append(x) or loss(x), x, callback=callback)
    gradient = manifold.egrad2rgrad(x, *torch.autograd.grad(loss(x), x))
    assert (solution.reason, solution.converged, seen) == ("callback", False, [1, 2, 3])
    assert solution.evaluations == len(calls)
    assert solution.value == loss(x).item()
    assert solution.gradient_norm == pytest.approx(manifold.norm(x, gradient).item(), rel=1e-10)
    assert x.grad is None


def test_points_of_every_kind_together():
    a, b, c = spd(5), spd(4, dtype=torch.complex128), torch.randn(3, 5, dtype=DOUBLE)
    line, directions = (
        gs.Grassmann().random(5, dtype=DOUBLE),
        gs.Sphere().random(3, 5, dtype=DOUBLE),
    )
    frames = gs.GeneralizedStiefel().random(2, 4, 1, dtype=torch.complex128)
    free = torch.zeros(5, dtype=DOUBLE)

    def loss(line, frames, directions, free):
        offset = (free - c[0]).square().sum()
        return line @ a @ line + _trace(b)(frames) - (directions * c).sum() + offset

    solution = gs.minimize(loss, [line, frames, directions, free], manifold=geoopt.Euclidean())
    lowest = torch.linalg.eigvalsh(a)[0] + 2 * torch.linalg.eigvalsh(b)[0] - c.norm(dim=1).sum()
    assert solution.value == pytest.approx(lowest.item(), abs=1e-12)
    assert_close(free, c[0], atol=1e-6, rtol=0)
    assert not free.requires_grad


@pytest.mark.parametrize(("manifold", "form"), [("stiefel", "kronecker"), ("sphere", "identity")])
def test_a_constrained_model_with_a_closure(manifold, form):
    model = constrained_cnn(manifold, DOUBLE, overlap=form)
    model.to(memory_format=torch.channels_last)
    images, labels = batch(0, DOUBLE)
    solution = gs.minimize(
        lambda *_: torch.nn.functional.cross_entropy(model(images), labels),
        model.parameters(),
        atol=1e-3,
    )
    assert solution.value < 0.01
    assert gs.constraint_error(model) < 1e-12


@pytest.mark.parametrize("form", ["dense", "sparse"])
@pytest.mark.parametrize(("loss_unit", "s_unit"), [(2.0**-600, 1), (2.0**600, 1), (1, 2.0**-80)])
def test_units_change_no_step(form, loss_unit, s_unit):
    a, s, start = spd(9), overlap(form, 9), torch.randn(9, 2, dtype=DOUBLE)
    runs = []
    for a_scaled, s_scaled in ((a, s), (a * loss_unit, s * s_unit)):
        manifold = gs.GeneralizedGrassmann(s_scaled)
        x = geoopt.ManifoldTensor(manifold.projx(start), manifold=manifold)
        runs.append(gs.minimize(_trace(a_scaled), x))
    assert runs[1].steps == runs[0].steps
    assert runs[1].value == pytest.approx(runs[0].value * loss_unit / s_unit, rel=1e-12, abs=0)


@pytest.mark.parametrize("dtype", [torch.float32, DOUBLE])
def test_an_exact_fit_converges_though_its_whole_gradient_vanishes(dtype):
    a, manifold = spd(8, 3, dtype), gs.GeneralizedStiefel()
    x, target = manifold.random(8, 3, dtype=dtype), torch.eye(8, 3, dtype=dtype)
    solution = gs.minimize(lambda x: (a @ x - a @ target).square().sum(), x)
    assert (solution.reason, solution.converged) == ("rounding", True)
    assert (x - target).abs().max() < LIMIT[dtype]


@pytest.mark.parametrize("dtype", [torch.float32, DOUBLE])
@pytest.mark.parametrize(("n", "rank"), [(3, 2), (5, 2), (4, 1)])
@pytest.mark.parametrize("seed", range(3))
def test_an_exact_fit_of_flat_data_converges(seed, n, rank, dtype):
    torch.manual_seed(seed)
    cloud = torch.randn(30, n, dtype=dtype) * (torch.arange(n) < rank)
    x, rotation = (gs.GeneralizedStiefel().random(n, n, dtype=dtype) for _ in range(2))
    solution = gs.minimize(lambda x: (cloud @ (x - rotation)).square().sum(), x)
    assert solution.reason == "rounding"
    assert (x - rotation)[:rank].abs().max() < LIMIT[dtype]


@pytest.mark.parametrize("dtype", [torch.float32, DOUBLE])
@pytest.mark.parametrize("seed", range(3))
def test_a_noisy_fit_of_flat_data_converges(seed, dtype):
    torch.manual_seed(seed)
    cloud, target = torch.randn(2, 30, 3, dtype=dtype)
    cloud[:, 2] = 0
    x = gs.GeneralizedStiefel().random(3, 3, dtype=dtype)
    assert gs.minimize(lambda x: (cloud @ x - target).square().sum(), x).converged
    expected, _ = scipy.linalg.orthogonal_procrustes(cloud, target)
    np.testing.assert_allclose(x[:2], expected[:2], atol=LIMIT[dtype] ** 0.5)


@pytest.mark.parametrize(("count", "dtype"), [(4, DOUBLE), (8, DOUBLE), (8, torch.float32)])
def test_more_components_than_the_data_have(count, dtype):
    samples = torch.randn(2, 8, dtype=dtype)
    x = gs.GeneralizedGrassmann().random(8, count, dtype=dtype)
    solution = gs.minimize(_trace(-samples.T @ samples), x)
    assert solution.converged
    assert -solution.value == pytest.approx(samples.square().sum().item(), rel=LIMIT[dtype])


def test_rosenbrock_takes_about_as_many_evaluations_as_in_scipy():
    x = torch.full((10,), -1.0, dtype=DOUBLE)
    options = {"gtol": 1e-8, "ftol": 0}
    peer = scipy.optimize.minimize(
        scipy.optimize.rosen,
        x.tolist(),
        jac=scipy.optimize.rosen_der,
        method="L-BFGS-B",
        options=options,
    )
    solution = gs.minimize(
        lambda x: (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum(),
        x,
        manifold=geoopt.Euclidean(),
        atol=1e-8,
    )
    np.testing.assert_allclose(x, 1, atol=1e-7)
    assert solution.evaluations < 1.5 * peer.nfev


@pytest.mark.parametrize("dtype", [torch.float32, DOUBLE])
def test_a_solved_problem_stays_solved(dtype):
    x, loss = gs.GeneralizedGrassmann().random(9, 2, dtype=dtype), _trace(spd(9, dtype=dtype))
    first = gs.minimize(loss, x)
    for _ in range(4):
        again = gs.minimize(loss, x)
        assert again.converged
        assert again.value == pytest.approx(first.value, rel=LIMIT[dtype])


@pytest.mark.parametrize("dtype", LIMIT)
@pytest.mark.parametrize("form", ["identity", "dense", "sparse"])
@pytest.mark.parametrize("together", [False, True])
def test_a_gradient_by_hand_takes_the_steps_of_autograd(together, form, dtype):
    a, manifold = spd(9, dtype=dtype), gs.GeneralizedGrassmann(overlap(form, 9, dtype=dtype))
    x = geoopt.ManifoldParameter(manifold.random(9, 2, dtype=dtype))
    y = x.detach().clone()

    def gradient(x):
        return 2 * a.numpy() @ x.numpy()

    def loss(x):
        value = np.vdot(x.numpy(), gradient(x)).real / 2
        return (value, gradient(x)) if together else value

    rtol = torch.finfo(dtype).eps ** 0.5  # closer to the minimum, rounding parts the two paths
    solution = gs.minimize(loss, x, gradient=together or gradient, rtol=rtol)
    expected = gs.minimize(_trace(a), y, manifold=manifold, rtol=rtol)
    assert solution.converged
    assert abs(solution.steps - expected.steps) <= 1
    assert_close(x.detach(), y, atol=LIMIT[dtype] ** 0.5, rtol=0)
    assert x.requires_grad


@pytest.mark.parametrize("form", ["dense", "sparse"])
def test_a_preconditioner_solves_a_stiff_beam_in_few_steps(form):
    a, s, *_ = solver_problems.beam(10)
    factors, a = scipy.sparse.linalg.splu(a), torch.tensor(a.toarray())
    x = gs.GeneralizedGrassmann(s.toarray() if form == "dense" else s).random(20, 3)
    solution = gs.minimize(_trace(a), x, precondition=lambda g: factors.solve(g.numpy()))
    expected = scipy.linalg.eigh(a, s.toarray(), eigvals_only=True)[:3].sum()
    assert solution.value == pytest.approx(expected, rel=1e-9)
    assert solution.converged
    assert solution.steps < 60


def test_the_compact_form_is_the_bfgs_update_of_the_last_pairs():
    hessian, preconditioner = spd(7), spd(7)
    *steps, gradient = torch.randn(6, 7, dtype=DOUBLE)
    estimate = InverseHessian(3, gradient)
    for s in steps:
        estimate.learn(s, hessian @ s, preconditioner @ hessian @ s)
    y = hessian @ steps[-1]
    inverse = preconditioner * (steps[-1] @ y) / (y @ preconditioner @ y)
    for s in steps[-3:]:
        y = hessian @ s
        shear = torch.eye(7) - s.outer(y) / (s @ y)
        inverse = shear @ inverse @ shear.T + s.outer(s) / (s @ y)
    assert_close(estimate.descent(gradient, preconditioner @ gradient), -inverse @ gradient)


def test_the_progress_bar_and_autocast(capsys):
    a, x = spd(9).float(), gs.GeneralizedGrassmann().random(9, 2)
    before = torch.get_rng_state()
    with torch.autocast("cpu"):
        solution = gs.minimize(_trace(a), x, progress=True)
    assert solution.value == pytest.approx(torch.linalg.eigvalsh(a)[:2].sum().item(), rel=1e-5)
    assert f"step {solution.steps}," in capsys.readouterr().err
    assert torch.equal(before, torch.get_rng_state())
