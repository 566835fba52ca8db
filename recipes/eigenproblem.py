"""The lowest eigenvalues of A x = λ S x, from Matrix Market files.

    python recipes/eigenproblem.py stiffness.mtx mass.mtx --count 5

They minimise tr XᴴAX over the subspaces with XᴴSX = I. The preconditioner is a sparse factorisation
of A − σS, for a shift σ below the spectrum. Neither matrix is ever made dense.
"""

import warnings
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

import geoopt

ACCURACY = 1e-7  # of each eigenvalue; a zero one is judged against the first that is not
ROUNDS = 6
FIRST_ROUNDS_STEPS = 60


class Pencil:
    """A and S, with the factors of A − σS. That is positive definite, so σ is below every λ."""

    def __init__(self, a: Any, s: Any) -> None:
        self.a, self.s = a, s
        # The softest row sets the scale, since others may be huge penalties that pin it down.
        sizes = abs(a).sum(1) / s.diagonal().real
        self.negligible = 1e-12 * (sizes[sizes > 0].min() if sizes.any() else 1.0)
        shift = -self.negligible
        while not self._try_shift(shift):
            shift *= 16
            if not np.isfinite(shift):
                raise ValueError("the eigenvalues are beyond the range of double precision")

    def place_shift(self, values: Tensor, may_approach: bool) -> None:
        """Keep σ a little below the estimates. Further off it is blunt, and nearer it is wild."""
        goal = float(values[0] - (values[-1] - values[0]) / 50) - self.negligible
        if goal < self.shift - self.negligible or may_approach:
            for share in (1, 0.99, 0.9, 0.5):
                if self._try_shift(self.shift + share * (goal - self.shift)):
                    return

    def solve(self, x: Tensor) -> Tensor:
        return torch.from_numpy(solve_by(self._factors, x.numpy())).contiguous()

    def smoothed(self, x: Tensor, known: Tensor) -> Tensor:
        """Return one step of inverse iteration, away from the `known` vectors and of unit size."""
        x = self.solve(_times(self.s, x))
        x = x - known @ (known.mH @ _times(self.s, x))
        x = x / x.abs().amax(0)
        return x / (x.conj() * _times(self.s, x)).sum(0).sqrt()

    def trace(self, x: Tensor) -> Tensor:
        """Return tr XᴴAX, with SciPy's product. Its gradient is 2AX."""
        half = (x.conj() * _times(self.a, x)).real.sum()
        return 2 * half - half.detach()

    def ritz_pairs(self, x: Tensor) -> tuple[Tensor, Tensor]:
        values, rotation = torch.linalg.eigh(x.mH @ _times(self.a, x))
        return values, x @ rotation

    def relative_errors(self, values: Tensor, vectors: Tensor) -> Tensor:
        """Bound the distance from each value to an eigenvalue, by the pair's residual."""
        residuals = _times(self.a, vectors) - _times(self.s, vectors) * values
        energies = (residuals.conj() * self.solve(residuals)).real.sum(0)
        errors = energies.abs().sqrt() * (values - self.shift).abs().sqrt()
        terms = (vectors.abs() * _times(abs(self.a), vectors.abs())).sum(0)
        rounding = 10 * torch.finfo(values.dtype).eps * terms + self.negligible / 1000
        nonzero = values.abs()[values.abs() > rounding]
        least = nonzero.min() if len(nonzero) else self.negligible / ACCURACY
        return errors / values.abs().clamp_min(least)

    def _try_shift(self, shift: float) -> bool:
        factors = definite_factors(self.a - shift * self.s)
        if factors is not None:
            self.shift, self._factors = shift, factors
        return factors is not None


def _times(matrix: Any, x: Tensor) -> Tensor:
    return torch.from_numpy(matrix @ x.detach().numpy())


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
    manifold = gs.GeneralizedGrassmann(s)
    s = scipy.sparse.identity(n) if s is None else s
    precision = np.result_type(a.dtype, s.dtype, float)
    pencil = Pencil(*(scipy.sparse.csr_array(matrix, dtype=precision) for matrix in (a, s)))
    dtype = torch.complex128 if precision.kind == "c" else torch.float64
    generator = torch.Generator().manual_seed(0)
    vectors = torch.empty(n, 0, dtype=dtype)
    for attempt in range(ROUNDS):
        # Each new round adds columns, in case the last one cut through a cluster of eigenvalues.
        added = min(2 if attempt else count, n - vectors.shape[1])
        noise = torch.randn(n, added, dtype=dtype, generator=generator)
        for _ in range(2):  # inverse iteration clears the stiffest modes out of it
            x = manifold.projx(torch.cat([vectors, pencil.smoothed(noise, vectors)], 1))
            noise = x[:, vectors.shape[1] :]
        pencil.place_shift(pencil.ritz_pairs(x)[0], may_approach=attempt > 0)
        with warnings.catch_warnings():  # the residuals are the judge
            warnings.filterwarnings("ignore", "minimize did not converge")
            gs.minimize(
                pencil.trace,
                geoopt.ManifoldTensor(x, manifold=manifold),
                precondition=pencil.solve,
                rtol=ACCURACY / 10 ** (1 + 2 * attempt),
                max_steps=FIRST_ROUNDS_STEPS * 2**attempt,
            )
        values, vectors = pencil.ritz_pairs(x)
        errors = pencil.relative_errors(values, vectors)[:count]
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
