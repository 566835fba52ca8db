"""The worked examples in recipes/, against published values and SciPy."""

import gzip
import runpy
from pathlib import Path

import cca
import eigenproblem
import lda
import numpy as np
import pytest
import scipy.io
import scipy.linalg
import scipy.sparse
import sklearn.datasets
import torch
from matrix_market import read_hermitian

from benchmarks import solver_problems

ROOT = Path(__file__).parents[1]
LUND = [ROOT.parent / "shared" / "data" / f"lund_{name}.mtx" for name in "ab"]


def _printed(capsys):
    return [float(line) for line in capsys.readouterr().out.split()]


@pytest.mark.parametrize(
    ("script", "expected"),
    [("cca", [0.795608154, 0.200556041, 0.072570286]), ("lda", [32.191929198, 0.285391043])],
)
def test_the_scripts_print_the_known_values(script, expected, capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", [script])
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
def test_lund():
    a, s = map(read_hermitian, LUND)
    values, _ = eigenproblem.lowest_eigenpairs(a, s, 5)
    expected = scipy.linalg.eigh(a.toarray(), s.toarray(), eigvals_only=True)[:5]
    assert values.tolist() == pytest.approx(expected, rel=1e-7)


@pytest.mark.parametrize("name", solver_problems.hard_pairs())
def test_hard_eigenproblems(name):
    a, s, count, shift = solver_problems.hard_pairs()[name]
    values, vectors = (t.numpy() for t in eigenproblem.lowest_eigenpairs(a, s, count))
    # Inverted, even the penalty's problem is within reach of a dense solver.
    inverses = scipy.linalg.eigh(s.toarray(), (a - shift * s).toarray(), eigvals_only=True)
    assert solver_problems.relative_difference(values, shift + 1 / inverses[::-1][:count]) < 1e-7
    np.testing.assert_allclose(vectors.conj().T @ (s @ vectors), np.eye(count), atol=1e-12)


@pytest.mark.parametrize("count", [1, 2, 12])
@pytest.mark.parametrize("offset", [0, 1e4, -1e4])
def test_a_membrane_with_double_and_crowded_eigenvalues(count, offset):
    a, s, *_ = solver_problems.membrane(8)
    values, _ = eigenproblem.lowest_eigenpairs(a + offset * s, s, count)
    expected = scipy.linalg.eigh(a.toarray(), s.toarray(), eigvals_only=True)[:count] + offset
    assert values.tolist() == pytest.approx(expected, rel=1e-7)


def test_a_structure_that_is_mostly_pinned():
    a = solver_problems.string(100).a.toarray()
    a[range(70), range(70)] = 1e20
    values, _ = eigenproblem.lowest_eigenpairs(a, None, 3)
    assert values.tolist() == pytest.approx(scipy.linalg.eigvalsh(a[70:, 70:])[:3], rel=1e-7)


def test_a_free_chain_whose_springs_differ_a_million_times():
    stretch = np.diff(np.eye(100), axis=0)
    a = stretch.T * np.logspace(0, 6, 99) @ stretch
    values, _ = eigenproblem.lowest_eigenpairs(a, None, 4)
    assert solver_problems.relative_difference(values.numpy(), scipy.linalg.eigvalsh(a)[:4]) < 1e-7


@pytest.mark.parametrize("digits", [6, 8, 17])
@pytest.mark.parametrize("count", [1, 4, 6, 7, 16, 20, 108])
def test_a_free_body_as_it_was_saved_at_any_count(count, digits):
    a, s, *_ = solver_problems.elastic_block((4, 3, 3), count, digits)
    values, _ = eigenproblem.lowest_eigenpairs(a, s, count)
    expected = scipy.linalg.eigh(a.toarray(), s.toarray(), eigvals_only=True)
    assert abs(expected[:6]).max() < 1e-4 * expected[6]
    assert values.tolist() == pytest.approx(expected[:count], rel=1e-7, abs=1e-7 * expected[6])


@pytest.mark.parametrize("digits", [8, 17])
@pytest.mark.parametrize("count", [2, 26])
def test_more_zero_modes_than_spare_columns(count, digits):
    a = scipy.sparse.block_diag([solver_problems.spring_ball(14, count, digits).a] * 4)
    values, _ = eigenproblem.lowest_eigenpairs(a, None, count)
    expected = scipy.linalg.eigvalsh(a.toarray())
    assert values.tolist() == pytest.approx(expected[:count], rel=1e-7, abs=1e-7 * expected[24])


@pytest.mark.parametrize("diagonal", [[0] * 20, [1] * 20, range(20), [0, 0, 1e20, 3, 1e20, 2]])
def test_diagonal_matrices(diagonal):
    values, _ = eigenproblem.lowest_eigenpairs(np.diag(diagonal), None, 3)
    assert values.tolist() == pytest.approx(sorted(diagonal)[:3], rel=1e-7, abs=1e-12)


def test_the_bound_states_of_an_atom():
    radii = 0.05 * np.arange(1, 301)
    a = solver_problems.string(300).a / (2 * 0.05**2) - scipy.sparse.diags_array(10 / radii)
    values, _ = eigenproblem.lowest_eigenpairs(a, None, 5)
    assert values.tolist() == pytest.approx(scipy.linalg.eigvalsh(a.toarray())[:5], rel=1e-7)


def test_eigenvalues_that_rounding_hides_are_refused():
    a = solver_problems.string(30).a.toarray()
    a[:2, :2] += 1e15 * np.array([[1, -1], [-1, 1]])
    with pytest.raises(RuntimeError, match="known only to"):
        eigenproblem.lowest_eigenpairs(a, None, 2)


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


def test_the_overlap_defaults_to_the_identity(string, capsys):
    eigenproblem.main(string[0], count=40)
    assert _printed(capsys) == pytest.approx(
        2 - 2 * np.cos(np.pi * np.arange(1, 41) / 41), rel=1e-7
    )
    with pytest.raises(SystemExit, match=r"count must be between 1 and .* 40"):
        eigenproblem.main(string[0], count=41)


def _write(path, kind, entries):
    header = f"%%MatrixMarket matrix coordinate {kind}\n% a comment\n2 2 {len(entries)}\n"
    path.write_text(header + "\n".join(entries) + "\n")
    return path


@pytest.mark.parametrize(
    ("kind", "entries", "expected"),
    [
        ("real symmetric", ["1 1 3.5E+01", "1 2 1.5", "2 2 35"], [[35, 1.5], [1.5, 35]]),
        ("integer general", ["1 1 3", "1 1 4", "2 2 1"], [[7, 0], [0, 1]]),
        ("complex hermitian", ["1 1 3 0", "2 1 1 2"], [[3, 1 - 2j], [1 + 2j, 0]]),
        ("pattern symmetric", ["2 1"], [[0, 1], [1, 0]]),
    ],
)
def test_each_field_of_a_file_is_read(kind, entries, expected, tmp_path):
    assert read_hermitian(_write(tmp_path / "a.mtx", kind, entries)).toarray().tolist() == expected


@pytest.mark.parametrize(
    ("kind", "entries", "cause"),
    [
        ("real symmetric", ["1 1 3.5D+01"], r"3\.5D\+01"),
        ("real symmetric", ["1 1 1,5"], "1,5"),
        ("integer symmetric", ["1 1 1.5"], r"1\.5"),
        ("real symmetric", ["1 1 1 2"], "columns"),
        ("real symmetric", ["2 1 1.5", "1 2 1.5"], "both triangles"),
        ("real general", ["1 1 1e20", "2 1 1.5", "2 2 3"], "symmetric"),
        ("real general", ["1 1 nan"], "finite"),
        ("real general", ["0 0 1"], "numbered from 1 to 2"),
        ("real skew-symmetric", ["2 1 1"], "does not begin like"),
    ],
)
def test_a_file_that_would_be_misread_is_refused(kind, entries, cause, tmp_path):
    with pytest.raises(SystemExit, match=rf"a\.mtx.*{cause}"):
        eigenproblem.main(_write(tmp_path / "a.mtx", kind, entries), count=1)


@pytest.mark.parametrize("layout", [np.array, scipy.sparse.coo_array])
@pytest.mark.parametrize("symmetry", ["general", "hermitian"])
@pytest.mark.parametrize(
    "as_saved",
    [
        lambda text: text.rstrip() + " ",
        lambda text: text + "\n% the end",
        lambda text: text.replace("2.5", "+2.5"),
        lambda text: "\ufeff" + text.replace("\n", "\r\n\r\n").replace(" ", "\t"),
    ],
    ids=["a last space", "a last comment", "a plus", "from Windows"],
)
def test_a_file_is_read_as_saved_unless_it_is_cut(as_saved, symmetry, layout, tmp_path):
    path, a = tmp_path / "a.mtx", np.array([[2.5, 1j, 3], [-1j, 4, 5 - 6j], [3, 5 + 6j, 7]])
    scipy.io.mmwrite(path, layout(a), symmetry=symmetry)
    text = path.read_text()
    path.write_bytes(as_saved(text).encode())
    assert (read_hermitian(path).toarray() == a).all()
    path.write_bytes(as_saved("".join(text.splitlines(keepends=True)[:-1])).encode())
    with pytest.raises(ValueError, match=r"should have \d entries, and has"):
        read_hermitian(path)


def test_a_compressed_file_is_read_unless_it_is_cut(string):
    path, packed = string[0].with_suffix(".mtx.gz"), gzip.compress(string[0].read_bytes())
    path.write_bytes(packed)
    assert read_hermitian(path).sum() == 2
    path.write_bytes(packed[:-20])
    with pytest.raises(SystemExit, match=r"cannot read .*\.gz: Compressed file ended"):
        eigenproblem.main(path)


def test_bad_files_are_named(string):
    stiffness, mass = string
    scipy.io.mmwrite(stiffness, np.triu(np.ones((40, 40))))
    with pytest.raises(SystemExit, match=r"stiffness\.mtx does not hold a finite symmetric"):
        eigenproblem.main(stiffness, mass)
    stiffness.write_text("1 2 3\n")
    with pytest.raises(SystemExit, match=r"cannot read .*stiffness\.mtx"):
        eigenproblem.main(stiffness, mass)
