"""The problems that the solver is timed and tested on."""

import io
from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
import scipy.io
import scipy.sparse
import scipy.spatial


class Smooth(NamedTuple):
    """A cost of (*data, x) that NumPy, autograd and torch can all run, and its derivatives."""

    name: str
    subspace: bool
    data: tuple[np.ndarray, ...]
    start: np.ndarray
    cost: Callable
    gradient: Callable
    hessian: Callable
    both: Callable  # the cost and the gradient, from shared products


class Pair(NamedTuple):
    a: Any
    s: Any
    count: int
    shift: float = 0.0  # below the spectrum, for eigsh


def smooth_problems() -> list[Smooth]:
    return [
        *(brockett(n, p) for n, p in ((50, 3), (500, 10))),
        *(procrustes(n, p) for n, p in ((30, 5), (500, 50))),
        *(nonlinear_eigenproblem(n, p) for n, p in ((50, 4), (500, 20))),
    ]


def _start(rng: np.random.Generator, n: int, p: int) -> np.ndarray:
    return np.linalg.qr(rng.normal(size=(n, p))).Q


def _inner(a: Any, b: Any) -> Any:
    return a.ravel().dot(b.ravel())


def brockett(n: int, p: int) -> Smooth:
    """tr XᵀAXN, whose minimum is the lowest eigenvectors of A, in order."""
    rng = np.random.default_rng(0)
    noise = rng.normal(size=(n, n))

    def both(a: Any, weights: Any, x: Any) -> tuple[Any, Any]:
        gradient = (a @ x) * (2 * weights)
        return _inner(x, gradient) / 2, gradient

    return Smooth(
        f"Brockett {n}×{p}",
        False,
        ((noise + noise.T) / (2 * n) ** 0.5, np.arange(p, 0, -1) / p),
        _start(rng, n, p),
        lambda a, weights, x: (x * (a @ x) * weights).sum(),
        lambda a, weights, x: 2 * (a @ x) * weights,
        lambda a, weights, x, u: 2 * (a @ u) * weights,
        both,
    )


def procrustes(n: int, p: int) -> Smooth:
    """‖AX − B‖² for a tall X, which has no closed form."""
    rng = np.random.default_rng(0)
    a = rng.normal(size=(2 * n, n)) / (2 * n) ** 0.5
    b = a @ _start(rng, n, p) + 0.1 * rng.normal(size=(2 * n, p)) / (2 * n) ** 0.5

    def both(a: Any, b: Any, x: Any) -> tuple[Any, Any]:
        residual = a @ x - b
        return _inner(residual, residual), 2 * (a.T @ residual)

    return Smooth(
        f"Procrustes {n}×{p}",
        False,
        (a, b),
        _start(rng, n, p),
        lambda a, b, x: ((a @ x - b) ** 2).sum(),
        lambda a, b, x: 2 * (a.T @ (a @ x - b)),
        lambda a, b, x, u: 2 * (a.T @ (a @ u)),
        both,
    )


def nonlinear_eigenproblem(n: int, p: int) -> Smooth:
    """½·tr XᵀLX + ¼·ρᵀL⁻¹ρ with the density ρ = diag XXᵀ: Kohn-Sham's energy in one dimension."""
    laplacian = _tridiagonal(n, -1, 2).toarray()

    def cost(laplacian: Any, inverse: Any, x: Any) -> Any:
        density = (x * x).sum(1)
        return (x * (laplacian @ x)).sum() / 2 + (density * (inverse @ density)).sum() / 4

    def hamiltonian(laplacian: Any, inverse: Any, x: Any, u: Any) -> Any:
        return laplacian @ u + (inverse @ (x * x).sum(1))[:, None] * u

    def hessian(laplacian: Any, inverse: Any, x: Any, u: Any) -> Any:
        return hamiltonian(laplacian, inverse, x, u) + 2 * (inverse @ (x * u).sum(1))[:, None] * x

    def both(laplacian: Any, inverse: Any, x: Any) -> tuple[Any, Any]:
        density, kinetic = (x * x).sum(1), laplacian @ x
        potential = inverse @ density
        return _inner(x, kinetic) / 2 + density @ potential / 4, kinetic + potential[:, None] * x

    return Smooth(
        f"nonlinear eigenproblem {n}×{p}",
        True,
        (laplacian, np.linalg.inv(laplacian)),
        _start(np.random.default_rng(0), n, p),
        cost,
        lambda laplacian, inverse, x: hamiltonian(laplacian, inverse, x, x),
        hessian,
        both,
    )


def _tridiagonal(n: int, beside: float, on: float) -> Any:
    diagonals = [np.conj(beside), float(on), beside]
    return scipy.sparse.diags_array(diagonals, offsets=[-1, 0, 1], shape=(n, n), format="csc")


def string(n: int) -> Pair:
    """A string held at both ends, in linear elements."""
    return Pair(_tridiagonal(n, -1, 2), _tridiagonal(n, 1, 4) / 6, 5)


def membrane(side: int) -> Pair:
    """A square membrane in bilinear elements, with side² rows."""
    k, m, *_ = string(side)
    kron = scipy.sparse.kron
    return Pair((kron(k, m) + kron(m, k)).tocsc(), kron(m, m).tocsc(), 8)


def beam(elements: int, *, clamped: bool = True) -> Pair:
    """An Euler-Bernoulli beam of one metre in SI units. If free, it has two zero modes."""
    h = 1 / elements
    stiffness = [[12, 6, -12, 6], [6, 4, -6, 2], [-12, -6, 12, -6], [6, 2, -6, 4]]
    mass = [[156, 22, 54, -13], [22, 4, 13, -3], [54, 13, 156, -22], [-13, -3, -22, 4]]
    units = np.outer([1, h, 1, h], [1, h, 1, h])  # deflections and slopes
    k, m = np.zeros((2, 2 * elements + 2, 2 * elements + 2))
    for first in range(0, 2 * elements, 2):
        block = np.s_[first : first + 4, first : first + 4]
        k[block] += 1e4 / h**3 * units * stiffness
        m[block] += h / 420 * units * mass
    free = np.s_[2:, 2:] if clamped else np.s_[:, :]
    shift = 0.0 if clamped else -1e5
    return Pair(scipy.sparse.csc_array(k[free]), scipy.sparse.csc_array(m[free]), 5, shift)


def elastic_block(nodes: tuple[int, int, int], count: int, digits: int = 8) -> Pair:
    """A free block of steel in trilinear cubes, rounded as a file's numbers are.

    It has six zero modes, which the rounding splits and moves to either side of zero.
    """
    h, lame, shear, density = 0.0137, 1.15e11, 7.69e10, 7850

    def line(n: int, element: list[list[float]]) -> Any:
        ends = [scipy.sparse.eye_array(n - 1, n, k=k) for k in (0, 1)]
        return sum(element[i][j] * ends[i].T @ ends[j] for i in (0, 1) for j in (0, 1))

    def integral(i: int | None, j: int | None) -> Any:
        """∫ ∂ᵢφ ∂ⱼψ over the block, for every two shape functions."""
        elements = {
            (False, False): [[h / 3, h / 6], [h / 6, h / 3]],
            (True, False): [[-0.5, -0.5], [0.5, 0.5]],
            (False, True): [[-0.5, 0.5], [-0.5, 0.5]],
            (True, True): [[1 / h, -1 / h], [-1 / h, 1 / h]],
        }
        lines = (line(n, elements[axis == i, axis == j]) for axis, n in enumerate(nodes))
        return reduce(partial(scipy.sparse.kron, format="csr"), lines)

    laplacian = sum(integral(k, k) for k in range(3))
    blocks = [
        [lame * integral(i, j) + shear * (integral(j, i) + (i == j) * laplacian) for j in range(3)]
        for i in range(3)
    ]
    k = scipy.sparse.block_array(blocks, format="csc")
    m = scipy.sparse.block_diag([density * integral(None, None)] * 3, format="csc")
    return Pair(_rounded(k, digits), _rounded(m, digits), count, shift=-1e6)


def spring_ball(nodes: int, count: int, digits: int = 8) -> Pair:
    """Unit masses scattered in a free ball, each tied to its twelve nearest by unit springs."""
    rng = np.random.default_rng(0)
    places = rng.normal(size=(nodes, 3))
    places *= np.cbrt(rng.random((nodes, 1))) / np.linalg.norm(places, axis=1, keepdims=True)
    far = scipy.spatial.KDTree(places).query(places, 13)[1][:, 1:].ravel()
    near = np.arange(nodes).repeat(12)
    axes = places[far] - places[near]
    axes /= np.linalg.norm(axes, axis=1, keepdims=True)
    columns = np.c_[3 * far[:, None] + range(3), 3 * near[:, None] + range(3)]
    starts = 6 * np.arange(len(axes) + 1)
    stretches = scipy.sparse.csr_array((np.c_[axes, -axes].ravel(), columns.ravel(), starts))
    return Pair(_rounded(stretches.T @ stretches, digits), None, count, shift=-1e-4)


def _rounded(symmetric: Any, digits: int) -> Any:
    file = io.BytesIO()
    scipy.io.mmwrite(file, symmetric, precision=digits, symmetry="symmetric")
    return scipy.io.mmread(io.BytesIO(file.getvalue()), spmatrix=False).tocsc()


def hard_pairs() -> dict[str, Pair]:
    """Small eigenproblems that are stiff, oddly scaled, singular, indefinite or complex."""
    k, m, count, _ = string(100)
    pinned = k.copy()
    pinned[0, 0] = 1e20
    return {
        "beam": beam(20),
        "A × 1e-19": Pair(k * 1e-19, m, count),
        "A × 1e15": Pair(k * 1e15, m, count),
        "a penalty of 1e20": Pair(pinned, m, count),
        "free beam": beam(20, clamped=False),
        "complex S": Pair(k, _tridiagonal(100, 1 + 1j, 4), count),
        "indefinite A": Pair(k - 0.01 * m, m, count, -0.01),
    }


def large_pairs() -> dict[str, Pair]:
    pairs = {"membrane, 10,000 rows": membrane(100)}
    for count in (16, 20):
        pairs[f"free steel block, {count} pairs"] = elastic_block((21, 8, 8), count)
        pairs[f"free steel cube, {count} pairs"] = elastic_block((11, 11, 11), count)
        pairs[f"free ball of springs, {count} pairs"] = spring_ball(1333, count)
    return pairs


def relative_difference(values: np.ndarray, expected: np.ndarray) -> float:
    """Return the largest, with each zero mode judged against the first mode that is not one."""
    sizes = abs(expected)
    return float(
        (abs(values - expected) / sizes.clip(sizes[sizes > 1e-5 * sizes.max()].min())).max()
    )
