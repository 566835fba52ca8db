"""The worked examples in recipes/, against published values and SciPy."""

import runpy
from pathlib import Path

import cca
import eigenproblem
import lda
import numpy as np
import pytest
import scipy.io
import scipy.linalg
import scipy.sparse.linalg
import sklearn.datasets
import torch

import gen_stiefel as gs

ROOT = Path(__file__).parents[1]
LUND = [ROOT.parent / "shared" / "data" / f"lund_{name}.mtx" for name in "ab"]


def _printed(capsys):
    return [float(line) for line in capsys.readouterr().out.split()]


@pytest.mark.parametrize(
    ("script", "expected"),
    [("cca", [0.795608154, 0.200556041, 0.072570286]), ("lda", [32.191929198, 0.285391043])],
)
def test_the_scripts_print_the_known_values(script, expected, capsys):
    runpy.run_path(str(ROOT / "recipes" / f"{script}.py"), run_name="__main__")
    assert _printed(capsys) == pytest.approx(expected, rel=1e-7)


@pytest.mark.parametrize("seed", range(4))
def test_cca_from_any_start(seed):
    torch.manual_seed(seed)
    first, second = map(torch.tensor, sklearn.datasets.load_linnerud(return_X_y=True))
    correlations, u, v = cca.cca(first, second, 3)
    measured = np.corrcoef(first @ u, second @ v, rowvar=False).diagonal(3)
    assert measured == pytest.approx([0.795608154, 0.200556041, 0.072570286], rel=1e-7)
    assert correlations.tolist() == pytest.approx(measured, rel=1e-9)


def test_lda_on_unscaled_data():
    samples, labels = sklearn.datasets.load_breast_cancer(return_X_y=True)
    means = [samples[labels == label].mean(0) for label in (0, 1)]
    within = sum(np.cov(samples[labels == k].T) * (sum(labels == k) - 1) for k in (0, 1))
    assert np.linalg.cond(within) > 1e10
    gap = means[1] - means[0]
    expected = np.prod(np.bincount(labels)) / len(labels) * gap @ np.linalg.solve(within, gap)
    ratios, _ = lda.lda(torch.tensor(samples), torch.tensor(labels), 1)
    assert ratios.item() == pytest.approx(expected, rel=1e-7)


def test_lda_on_the_digits_is_refused_with_the_hint_of_a_ridge():
    samples, labels = map(torch.tensor, sklearn.datasets.load_digits(return_X_y=True))
    with pytest.raises(ValueError, match=r"singular.*ridge"):
        lda.lda(samples, labels, 9)


@pytest.mark.skipif(not LUND[0].exists(), reason="the LUND matrices are not in ../shared/data")
@pytest.mark.parametrize("form", ["dense", "sparse", "operator"])
def test_lund(form):
    a, s = map(eigenproblem.read, LUND)
    solve = scipy.sparse.linalg.splu(s.tocsc()).solve
    operator = gs.Operator(147, lambda x: s @ x.numpy(), lambda x: solve(x.numpy()))
    overlap = {"dense": s.toarray(), "sparse": s, "operator": operator}[form]
    values, _ = eigenproblem.lowest_eigenpairs(eigenproblem.to_torch(a), overlap, 5)
    assert values.sum().item() == pytest.approx(6235.82453496, rel=1e-7)
    assert values[0].item() == pytest.approx(208.236649516, rel=1e-7)


@pytest.fixture
def string(tmp_path):
    """The stiffness and mass of a string, in 41 linear finite elements."""
    paths = tmp_path / "stiffness.mtx", tmp_path / "mass.mtx"
    for path, entries in zip(paths, ([-1.0, 2.0, -1.0], [1.0, 4.0, 1.0]), strict=True):
        scipy.io.mmwrite(path, scipy.sparse.diags(entries, [-1, 0, 1], shape=(40, 40)))
    return paths


def test_the_modes_of_a_string(string, capsys):
    eigenproblem.main(*string, count=3)
    cosines = np.cos(np.pi * np.arange(1, 4) / 41)
    assert _printed(capsys) == pytest.approx((1 - cosines) / (2 + cosines), rel=1e-7)


def test_bad_files_are_named(string):
    stiffness, mass = string
    scipy.io.mmwrite(stiffness, np.triu(np.ones((40, 40))))
    with pytest.raises(SystemExit, match=r"stiffness\.mtx does not hold a finite symmetric"):
        eigenproblem.main(stiffness, mass)
    stiffness.write_text("1 2 3\n")
    with pytest.raises(SystemExit, match=r"cannot read .*stiffness\.mtx"):
        eigenproblem.main(stiffness, mass)
