"""The lowest eigenvalues of A x = λ S x, from two Matrix Market files.

    python recipes/eigenproblem.py stiffness.mtx mass.mtx --count 5

They minimise tr XᵀAX over the subspaces with XᵀSX = I. Neither matrix is ever made dense.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import geoopt
import scipy.io
import scipy.sparse
import torch
import tyro
from torch import Tensor

import gen_stiefel as gs


def minimise(points: list[Any], loss: Callable[[], Tensor], max_steps: int = 20_000) -> None:
    """Run conjugate gradients until the loss has stopped falling."""
    optimizer = geoopt.optim.RiemannianLineSearch(
        points, line_search_method="armijo", cg_method="polak-ribiere"
    )

    @torch.enable_grad()
    def closure() -> float:
        optimizer.zero_grad()
        value = loss()
        value.backward()
        return value.item()

    history: list[float] = []
    for _ in range(max_steps):
        with torch.no_grad():  # or geoopt would keep the graph of every step
            optimizer.step(closure)
            history.append(loss().item())
        if len(history) > 20 and history[-21] - history[-1] <= 1e-14 * abs(history[-1]):
            return
    raise RuntimeError(f"the loss was still falling after {max_steps} steps")


def lowest_eigenpairs(a: Tensor, s: Any, count: int) -> tuple[Tensor, Tensor]:
    """Return the lowest eigenvalues of (A, S), and eigenvectors with XᴴSX = I."""
    x = geoopt.ManifoldParameter(gs.GeneralizedGrassmann(s).random(len(a), count, dtype=a.dtype))
    minimise([x], lambda: (x.conj() * (a @ x)).real.sum())
    values, rotation = torch.linalg.eigh(x.detach().mH @ (a @ x.detach()))
    return values, x.detach() @ rotation


def read(path: Path) -> Any:
    """Return a Hermitian matrix from a Matrix Market file, sparse and in double precision."""
    try:
        matrix = 1.0 * scipy.sparse.coo_array(scipy.io.mmread(path))
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot read {path}: {error}") from None
    rows, columns = matrix.shape
    if rows != columns or not abs(matrix - matrix.conj().T).max() <= 1e-6 * abs(matrix).max():
        raise ValueError(f"{path} does not hold a finite symmetric matrix")
    return matrix


def to_torch(matrix: Any) -> Tensor:
    positions = torch.stack([torch.tensor(matrix.row), torch.tensor(matrix.col)])
    with torch.sparse.check_sparse_tensor_invariants():
        return torch.sparse_coo_tensor(positions, matrix.data, matrix.shape).coalesce()


def main(a: Path, s: Path, /, count: int = 5) -> None:
    """Print the `count` lowest eigenvalues of A x = λ S x, for a positive definite S."""
    torch.manual_seed(0)
    try:
        values, _ = lowest_eigenpairs(to_torch(read(a)), read(s), count)
    except (TypeError, ValueError, RuntimeError) as error:
        raise SystemExit(f"Error: {error}") from None
    print(*(f"{value:.9g}" for value in values), sep="\n")


if __name__ == "__main__":
    tyro.cli(main)
