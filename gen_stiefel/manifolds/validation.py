"""Checks that a user's S is Hermitian and positive definite, with errors that name the cause.

Matrices are judged after scaling to a unit diagonal, so units of measurement do not matter.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from gen_stiefel.geometry.overlap import Overlap
from gen_stiefel.geometry.precision import require_precision, widen
from gen_stiefel.geometry.probes import probes
from gen_stiefel.geometry.sparse import factor_symmetrically


def is_sparse(matrix: Any) -> bool:
    return scipy.sparse.issparse(matrix) or getattr(matrix, "layout", None) not in (
        None,
        torch.strided,
    )


def checked_dense(matrix: Any, name: str = "S") -> Tensor:
    """Return a copy of a diagonal (1-D) or dense S, made exactly Hermitian."""
    if not isinstance(matrix, Tensor):
        array = np.array(matrix)
        if array.dtype.kind not in "biufc":
            raise TypeError(
                f"{name} must be a tensor, an array, a sparse matrix, Kronecker or Operator, "
                f"not {type(matrix).__name__}"
            )
        matrix = torch.from_numpy(array)
    s: Tensor = matrix.detach()
    if s.dim() != 1 or not len(s):
        _require_square(tuple(s.shape), name)
    _require_finite(s, name)
    if s.dim() == 1:
        _unit_scales(s, name)
        return s.real.clone()

    scales = _unit_scales(s.diagonal(), name)
    unit = widen(s) * scales * scales.unsqueeze(-1)
    _require_hermitian(float((unit - unit.mH).abs().max()), s.dtype, name)
    unit = (unit + unit.mH) / 2

    def is_definite(shift: float) -> bool:
        unit.diagonal().fill_(1 + shift)
        return bool(torch.linalg.cholesky_ex(unit).info == 0)

    _require_definite(is_definite, len(s), s.dtype, name)
    return (s / 2 + s.mH / 2).contiguous()


def checked_sparse(matrix: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Return the values, columns and row starts of a sparse S, made exactly Hermitian."""
    _require_square(tuple(matrix.shape), "S")
    if isinstance(matrix, Tensor):
        require_precision(matrix.dtype, "S")
        entries = matrix.detach().cpu().to_sparse_coo().coalesce()
        positions = tuple(entries.indices().numpy())
        matrix = scipy.sparse.coo_array((entries.values().numpy(), positions), tuple(matrix.shape))
    s = scipy.sparse.csr_array(matrix, copy=True)
    values = torch.from_numpy(s.data)
    _require_finite(values, "S")

    scales = scipy.sparse.diags(_unit_scales(torch.from_numpy(s.diagonal().copy()), "S").numpy())
    unit = scales @ s @ scales
    _require_hermitian(float(abs(unit - unit.conj().T).max()), values.dtype, "S")
    unit = (unit + unit.conj().T) / 2

    def is_definite(shift: float) -> bool:
        try:
            lu = factor_symmetrically(unit + shift * scipy.sparse.identity(len(s.indptr) - 1))
        except RuntimeError:  # a zero pivot
            return False
        return bool((lu.perm_r == lu.perm_c).all() and (lu.U.diagonal().real > 0).all())

    _require_definite(is_definite, int(np.diff(s.indptr).max()), values.dtype, "S")
    s = scipy.sparse.csr_array(s / 2 + s.conj().T / 2)
    return torch.tensor(s.data, dtype=values.dtype), torch.tensor(s.indices), torch.tensor(s.indptr)


def check_operator(overlap: Overlap, n: int, like: Tensor) -> None:
    """Try an operator on a few directions, which catches the usual slips."""
    z = probes(n, like.dtype, like.device)
    gram = overlap.gram(z)
    _require_finite(gram, "the operator's result")
    if (gram - gram.mH).abs().max() > 1e-3 * gram.abs().max():
        raise ValueError("the operator's apply is not symmetric (Hermitian)")
    if (gram.diagonal().real <= 0).any():
        raise ValueError("the operator's apply is not positive definite")
    if not (overlap.apply(overlap.solve(z)) - z).norm() < 0.1 * z.norm():
        raise ValueError("the operator's solve is not the inverse of its apply")


def _require_square(shape: tuple[int, ...], name: str) -> None:
    if len(shape) != 2 or shape[0] != shape[1] or not shape[0]:
        raise ValueError(
            f"{name} must be a square matrix, or the diagonal of one, but has shape {shape}"
        )


def _require_finite(values: Tensor, name: str) -> None:
    require_precision(values.dtype, name)
    if not values.isfinite().all():
        raise ValueError(f"{name} has non-finite entries (NaN or infinity)")


def _require_hermitian(asymmetry: float, dtype: torch.dtype, name: str) -> None:
    if asymmetry > (1e-4 if dtype.to_real() == torch.float32 else 1e-6):
        raise ValueError(
            f"{name} is not symmetric (Hermitian): it differs from its transpose by "
            f"{asymmetry:.1e} of its diagonal, more than rounding explains"
        )


def _unit_scales(diagonal: Tensor, name: str) -> Tensor:
    diagonal = widen(diagonal)
    if (diagonal.real < 0).any():
        raise _indefinite(name)
    if (diagonal.real == 0).any():
        raise _singular(name)
    _require_hermitian(
        float(((diagonal - diagonal.conj()) / diagonal).abs().max()), diagonal.dtype, name
    )
    return diagonal.real.rsqrt()


def _require_definite(
    is_definite: Callable[[float], bool], row_entries: int, dtype: torch.dtype, name: str
) -> None:
    # How far rounding the entries can move an eigenvalue of the scaled matrix.
    noise = 4 * torch.finfo(dtype).eps * row_entries**0.5
    if not is_definite(-noise):
        raise _singular(name) if is_definite(100 * noise) else _indefinite(name)


def _singular(name: str) -> ValueError:
    return ValueError(
        f"{name} is singular to working precision, so it is not positive definite. "
        f"Add a ridge: {name} + εI, with ε about 1e-6 of its mean diagonal in float64."
    )


def _indefinite(name: str) -> ValueError:
    return ValueError(f"{name} is indefinite, not positive definite: it has a negative eigenvalue")
