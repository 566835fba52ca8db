"""Whatever `minimize` calls converged agrees with SciPy, however the problem is scaled.

SciPy gets the very matrices that `minimize` does, in double precision.
"""

import numpy as np
import pytest
import scipy.linalg
import scipy.stats
import sklearn.datasets
import torch

import gen_stiefel as gs

import geoopt

pytestmark = [
    pytest.mark.filterwarnings("ignore:minimize did not converge"),
    pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["single", "double"]),
]

SEEDS = range(2)
KINDS = [gs.GeneralizedGrassmann, gs.GeneralizedStiefel]
DEGREES = {torch.float32: 1.0, torch.float64: 0.03}
SCALES = {
    "even": np.linspace(1, 3, 10),
    "graded": np.logspace(0, 6, 10),
    "one large": np.r_[1e3, np.linspace(1, 2, 9)],
    "one huge": np.r_[1e6, np.linspace(1, 2, 9)],
    "one vast": np.r_[1e12, np.linspace(1, 2, 9)],
}
# The three lowest are wanted. Only the first four are within reach of every run.
SPECTRA = {
    "even": np.arange(1.0, 11),
    "two zero modes": np.r_[0, 0, 1:9.0],
    "only zero modes": np.r_[0, 0, 0, 1:8.0],
    "a cluster within": np.r_[1, 2, 2, 3:10.0],
    "a cluster that is cut": np.r_[1, 2, 3, 3.01, 3.02, 4:9.0],
    "far from zero": 1e5 + np.arange(10.0),
    "stiff": np.logspace(0, 6, 10),
    "one far below": np.r_[-1e6, -1, 0:8.0],
    "stiff on both sides": np.r_[-1e5, -1, 0, np.logspace(0, 6, 7)],
}


def _rounded(matrix, dtype):
    return torch.tensor((matrix + matrix.T) / 2).to(dtype)


def _degrees(x, y, root=None):
    x, y = (np.asarray(z, float) if root is None else root @ np.asarray(z, float) for z in (x, y))
    return np.degrees(scipy.linalg.subspace_angles(x, y).max())


def _agrees_if_converged(kind, a, s, count, start=None):
    """Minimise a trace, weighted if the columns matter, and say whether that converged."""
    manifold, dtype = kind(s), a.dtype
    x = manifold.random(len(a), count, dtype=dtype) if start is None else start
    weights = 1 if kind.subspace else torch.arange(count, 0, -1)
    solution = gs.minimize(lambda x: (x * (a @ x) * weights).sum(), x, max_steps=200)
    if solution.converged:
        s = np.eye(len(a)) if s is None else s.double().numpy()
        # With its largest entries first, LAPACK keeps a graded matrix's small eigenvalues.
        order = a.diagonal().abs().argsort(descending=True).numpy()
        a, s, x = a.double().numpy()[order][:, order], s[order][:, order], x.numpy()[order]
        vectors = scipy.linalg.eigh(a, s)[1][:, :count]
        assert _degrees(x, vectors, scipy.linalg.cholesky(s)) < DEGREES[dtype], solution
    return solution.converged


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("scales", SCALES)
def test_pca(scales, kind, dtype):
    converged = []
    for rng in map(np.random.default_rng, SEEDS):
        samples = rng.normal(size=(60, 10)) * rng.permutation(SCALES[scales])
        converged.append(_agrees_if_converged(kind, _rounded(-np.cov(samples.T), dtype), None, 4))
    assert all(converged) or scales == "one vast" or (scales, kind) == ("one huge", KINDS[1])


@pytest.mark.parametrize("data", ["wine", "breast_cancer"])
def test_pca_of_raw_data_converges(data, dtype):
    covariance = np.cov(getattr(sklearn.datasets, f"load_{data}")().data.T)
    for count in (3, 8):
        assert _agrees_if_converged(KINDS[0], _rounded(-covariance, dtype), None, count)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("spectrum", SPECTRA)
def test_eigenproblems(spectrum, kind, dtype):
    converged = []
    for seed, rng in enumerate(map(np.random.default_rng, SEEDS)):
        basis, s = scipy.stats.ortho_group.rvs(10, random_state=rng), None
        if seed % 2:
            root = np.linalg.qr(rng.normal(size=(40, 10)) * SCALES["graded"], "r")
            basis, s = root.T @ basis, _rounded(root.T @ root, dtype)
        a = _rounded(basis * SPECTRA[spectrum] @ basis.T, dtype)
        converged.append(_agrees_if_converged(kind, a, s, 3))
    assert all(converged) or spectrum not in list(SPECTRA)[:4]


def test_the_lower_of_two_close_modes_is_found(dtype):
    converged = []
    for rng in map(np.random.default_rng, range(30)):
        basis = scipy.stats.ortho_group.rvs(8, random_state=rng)
        a = _rounded(basis * np.r_[1, 2, 2.001, 3:8.0] @ basis.T, dtype)
        converged.append(_agrees_if_converged(KINDS[0], a, None, 2))
    assert np.mean(converged) > 0.9


@pytest.mark.parametrize("scales", ["even", "graded"])
@pytest.mark.parametrize(
    "correlations", [(0.9, 0.6, 0.3), (0.9, 0.9, 0.9), (0.9, 1e-2, 1e-4), (0.9, 1e-3, 1e-6)]
)
def test_cca(correlations, scales, dtype):
    converged = []
    for rng in map(np.random.default_rng, SEEDS):
        roots = [np.linalg.qr(rng.normal(size=(40, 10)) * SCALES[scales], "r") for _ in "uv"]
        left, right = scipy.stats.ortho_group.rvs(10, 2, random_state=rng)
        spectrum = np.r_[correlations, correlations[-1] * np.linspace(0.5, 0, 7)]
        cross = torch.tensor(roots[0].T @ (left * spectrum @ right) @ roots[1]).to(dtype)
        overlaps = [_rounded(root.T @ root, dtype) for root in roots]
        u, v = (gs.GeneralizedStiefel(s).random(10, 3) for s in overlaps)
        solution = gs.minimize(lambda u, v, c=cross: -(u * (c @ v)).sum(), [u, v], max_steps=200)
        converged.append(solution.converged)
        if solution.converged:
            p, q = (scipy.linalg.cholesky(s.double()) for s in overlaps)
            whitened = np.linalg.inv(p).T @ cross.double().numpy() @ np.linalg.inv(q)
            left, _, right = scipy.linalg.svd(whitened)
            assert _degrees(p @ u.numpy(), left[:, :3]) < DEGREES[dtype], solution
            assert _degrees(q @ v.numpy(), right[:3].T) < DEGREES[dtype], solution
    assert all(converged) or correlations[-1] < 0.1


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("start", ["on axes", "in one block", "on other eigenvectors"])
def test_a_saddle_is_left(start, kind, dtype):
    blocks = [np.diag([9.0, 8, 7, 6]) + (start != "on axes"), np.diag([1.0, 2, 3]) + 0.5]
    a = scipy.linalg.block_diag(*blocks)
    x = kind().origin(7, 2, dtype=dtype)
    if start == "on other eigenvectors":
        a += 0.1
        x.copy_(torch.tensor(scipy.linalg.eigh(a)[1][:, 1:3]))
    assert _agrees_if_converged(kind, _rounded(a, dtype), None, 2, x)


@pytest.mark.parametrize("weak", [1, 1e-3, 1e-6, 1e-12])
@pytest.mark.parametrize("other", ["a frame", "in one batch", "free numbers"])
def test_one_point_does_not_hide_another(other, weak, dtype):
    targets = torch.randn(2, 6, 2, dtype=dtype)
    points = gs.GeneralizedStiefel().random(2, 6, 2, dtype=dtype)
    expected = scipy.linalg.polar(targets[1])[0]
    x, y = (geoopt.ManifoldTensor(z, manifold=points.manifold) for z in points)
    if other == "free numbers":
        y.manifold, expected = geoopt.Euclidean(), targets[1]

    def loss(*given):
        x, y = given[0] if len(given) == 1 else given
        return (x - targets[0]).square().sum() + weak * (y - targets[1]).square().sum()

    solution = gs.minimize(loss, points if other == "in one batch" else [x, y], max_steps=200)
    assert solution.converged or weak < 1
    if solution.converged:
        np.testing.assert_allclose(y, expected, atol=np.radians(DEGREES[dtype]))
