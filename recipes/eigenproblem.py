"""The lowest eigenvalues of A x = λ S x, from Matrix Market files.

    python recipes/eigenproblem.py stiffness.mtx mass.mtx --count 5

They minimise tr XᴴAX over the subspaces with XᴴSX = I. The preconditioner is a sparse factorisation
of A − σS, for a shift σ below the spectrum. Neither matrix is ever made dense.
"""

import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse
import torch
import tyro
from matrix_market import read_hermitian
from torch import Tensor

import gen_stiefel as gs
from gen_stiefel.overlaps.sparse import definite_factors, solve_by

ACCURACY = 1e-7  # of each eigenvalue; a zero mode's is judged against the first that is not one
# Spare columns keep the wanted ones clear of a cluster. Each attempt has more, and more steps.
ATTEMPTS = [(8, 10), (20, 30), (40, 100)]
ROUNDS = 5  # in each attempt


class Pencil:
    """A and S, with the factors of A − σS. That is positive definite, so σ is below every λ."""

    def __init__(self, a: Any, s: Any) -> None:
        self.manifold = gs.GeneralizedGrassmann(s)
        s = scipy.sparse.eye_array(a.shape[0]) if s is None else s
        precision = np.result_type(a.dtype, s.dtype, float)
        self.a, self.s = a, s = [
            scipy.sparse.csr_array(matrix, dtype=precision) for matrix in (a, s)
        ]
        # The softest row sets the scale, since others may be huge penalties that pin it down.
        self._row_sizes = sizes = np.sort(abs(a).sum(1) / s.diagonal().real)
        self._scale = sizes[sizes > 0].min() if sizes.any() else 1.0
        shift = -1e-5 * self._scale  # this clears the zero modes of a file with six digits
        while not self._try_shift(shift):
            shift *= 16
            if not np.isfinite(shift):
                raise ValueError("the eigenvalues are beyond the range of double precision")

    def room(self, count: int) -> int:
        """Return how many columns fit below the pinned rows, whose rounding would swamp them."""
        return int((self._row_sizes <= 1e8 * max(self._row_sizes[count - 1], self._scale)).sum())

    def place_shift(self, values: Tensor) -> None:
        """Keep σ a little below the estimates. Further off it is blunt, and nearer it is wild."""
        lowest, spread = float(values[0]), float(values[-1] - values[0])
        if spread > 0 and not spread / 1000 < lowest - self.shift < spread:
            for share in (1, 0.99, 0.9, 0.5):
                if self._try_shift(self.shift + share * (lowest - spread / 50 - self.shift)):
                    return

    def solve(self, x: Tensor) -> Tensor:
        return torch.from_numpy(solve_by(self._factors, x.numpy())).contiguous()

    def widened(self, known: Tensor, noise: Tensor) -> Tensor:
        """Add columns. Inverse iteration first clears the stiffest modes out of the noise."""
        for _ in range(2):
            x = self.solve(_times(self.s, noise))
            x = x - known @ (known.mH @ _times(self.s, x))
            x = x / x.abs().amax(0)
            x = x / (x.conj() * _times(self.s, x)).sum(0).sqrt()
            noise = self.manifold.projx(torch.cat([known, x], 1))[:, known.shape[1] :]
        return torch.cat([known, noise], 1)

    def trace(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return ½·tr XᴴAX, and its gradient."""
        product = _times(self.a, x)
        return (x.conj() * product).real.sum() / 2, product

    def ritz_pairs(self, x: Tensor) -> tuple[Tensor, Tensor]:
        x = self.manifold.projx(x)
        values, rotation = torch.linalg.eigh(x.mH @ _times(self.a, x))
        return values, x @ rotation

    def relative_errors(self, values: Tensor, vectors: Tensor, count: int) -> Tensor:
        """Bound the distance from each wanted value to an eigenvalue, by the pair's residual."""
        least = self._first_nonzero(values, vectors)
        values, vectors = values[:count], vectors[:, :count]
        residuals = _times(self.a, vectors) - _times(self.s, vectors) * values
        energies = (residuals.conj() * self.solve(residuals)).real.sum(0)
        errors = (energies * (values - self.shift)).abs().sqrt()
        return errors / values.abs().clamp_min(least)

    def _first_nonzero(self, values: Tensor, vectors: Tensor) -> float:
        """A zero mode is what remains of far larger terms, and lies far below the next value."""
        sizes, order = values.abs().sort()
        terms = (vectors.abs() * _times(abs(self.a), vectors.abs())).sum(0)[order]
        terms += 1e-10 * self._scale  # a mode of empty rows has none
        if (sizes <= 1e-15 * (terms + self._scale)).all():  # there are more than the columns hold
            return float(1e-5 * self._scale)
        is_zero = (sizes <= 1e-5 * terms)[:-1] & (sizes[:-1] < sizes[1:] / 100)
        return float(sizes[1:][is_zero].max()) if is_zero.any() else 0.0

    def _try_shift(self, shift: float) -> bool:
        factors = definite_factors(self.a - shift * self.s)
        if factors is not None:
            self.shift, self._factors = shift, factors
        return factors is not None


def _times(matrix: Any, x: Tensor) -> Tensor:
    return torch.from_numpy(matrix @ x.numpy())


def _estimates(pencil: Pencil, count: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield ever better Ritz pairs, of which the first `count` are wanted."""
    generator = torch.Generator().manual_seed(0)
    vectors = torch.from_numpy(np.empty((pencil.a.shape[0], 0), pencil.a.dtype))
    for spare, steps in ATTEMPTS:
        n, known = vectors.shape
        width = min(count + spare, pencil.room(count))
        noise = torch.randn(n, width - known, dtype=vectors.dtype, generator=generator)
        values, vectors = pencil.ritz_pairs(pencil.widened(vectors, noise))
        yield values, vectors
        # The spare columns would set the pace, so they move only in the first round.
        for moving in [width] + [count] * (ROUNDS - 1):
            pencil.place_shift(values)
            with warnings.catch_warnings():  # the residuals are the judge
                warnings.filterwarnings("ignore", "minimize did not converge")
                gs.minimize(
                    pencil.trace,
                    vectors[:, :moving],
                    manifold=pencil.manifold,
                    gradient=True,
                    precondition=pencil.solve,
                    rtol=0,
                    max_steps=steps,
                )
            values, vectors = pencil.ritz_pairs(vectors)
            yield values, vectors


def lowest_eigenpairs(a: Any, s: Any, count: int) -> tuple[Tensor, Tensor]:
    """Return the lowest eigenvalues of (A, S), and eigenvectors with XᴴSX = I.

    A and S are arrays or SciPy's sparse matrices, and S may be None for the identity. If the values
    cannot be shown to be right, this raises a RuntimeError.
    """
    n = a.shape[0]
    if not 1 <= count <= n:
        raise ValueError(f"count must be between 1 and the matrix's {n} rows, not {count}")
    if s is not None and s.shape != a.shape:
        raise ValueError(f"A has shape {a.shape}, but S has shape {s.shape}")
    pencil = Pencil(a, s)
    for values, vectors in _estimates(pencil, count):
        errors = pencil.relative_errors(values, vectors, count)
        if errors.max() <= ACCURACY:
            return values[:count], vectors[:, :count]
    raise RuntimeError(
        f"eigenvalue {errors.argmax() + 1} is known only to {errors.max():.0e} of its size, and "
        f"not to {ACCURACY:g}: the problem is too ill-conditioned, or its eigenvalues too crowded"
    )


def main(a: Path, s: Path | None = None, /, count: int = 5) -> None:
    """Print the `count` lowest eigenvalues of A x = λ S x.

    Args:
        a: a symmetric or Hermitian matrix.
        s: a positive definite one, by default the identity.
    """
    try:
        values, _ = lowest_eigenpairs(read_hermitian(a), read_hermitian(s) if s else None, count)
    except (TypeError, ValueError, RuntimeError) as error:
        raise SystemExit(f"Error: {error}") from None
    print(*(f"{value:.9g}" for value in values), sep="\n")


if __name__ == "__main__":
    tyro.cli(main)
