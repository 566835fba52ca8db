"""A sparse S, factored once by SciPy's SuperLU and never made dense."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import scipy.sparse
import scipy.sparse.linalg
import threadpoolctl
import torch
from torch import Tensor

from gen_stiefel.backend.precision import convert_like, require_precision, widen
from gen_stiefel.backend.sharding import whole
from gen_stiefel.overlaps import validation
from gen_stiefel.overlaps.operator import Implicit, LinearMap, map_columns, on_host
from gen_stiefel.overlaps.stored import Overlap


class CompressedRows(Implicit):
    """The work is done on the host, in double precision."""

    def __init__(self, values: Tensor, columns: Tensor, row_starts: Tensor) -> None:
        n = len(row_starts) - 1
        arrays = tuple(t.cpu().numpy() for t in (widen(values), columns, row_starts))
        matrix = scipy.sparse.csr_array(arrays, shape=(n, n))
        self._is_complex = values.is_complex()
        self._lu = _factor_symmetrically(matrix)
        super().__init__(
            self._on_tensors(matrix.dot), self._on_tensors(partial(solve_by, self._lu))
        )

    def _on_tensors(self, function: Callable[[Any], Any]) -> LinearMap:
        return partial(on_host, function, self._is_complex)

    def isotropic(self, noise: Tensor) -> Tensor:
        # S = BBᴴ with B = PᵀL√D, so S⁻¹B has the covariance that R⁻¹ would give.
        lower, scales = self._lu.L, np.sqrt(self._lu.U.diagonal().real)[:, None]
        root = self._on_tensors(lambda z: (lower @ (scales * z))[self._lu.perm_r])
        return self.solve(map_columns(root, noise))


class FixedSparse(Overlap):
    kind, parts = "fixed_sparse", ("values", "columns", "row_starts")
    can_stack = False

    def __init__(self, S: Any) -> None:
        values, *indices = _checked(S)
        # Integer parameters would break requires_grad_ and weight averaging.
        super().__init__(S.shape[0], values, *(index.double() for index in indices))
        self.follow(S, S)

    @staticmethod
    def accepts(S: Any) -> bool:
        return scipy.sparse.issparse(S) or getattr(S, "layout", torch.strided) != torch.strided

    def build(self, tensors: list[Tensor], like: Tensor, is_learning: bool) -> CompressedRows:
        values, *indices = tensors
        return CompressedRows(values, *(index.round().long() for index in indices))

    def as_given(self) -> Tensor:
        values, *indices = (whole(tensor).detach() for tensor in self.tensors)
        columns, row_starts = (index.round().long() for index in indices)
        positions = torch.stack([torch.repeat_interleave(row_starts.diff()), columns])
        shape = (len(row_starts) - 1,) * 2
        return torch.sparse_coo_tensor(positions, values.clone(), shape, check_invariants=False)

    def multiply(self, S: Tensor, x: Tensor) -> Tensor:
        entries = S.to_sparse_coo().coalesce()
        rows, columns = entries.indices().to(x.device)
        halves = convert_like(entries.values(), x).unsqueeze(-1) / 2
        product = torch.zeros_like(x).index_add(-2, rows, halves * x.index_select(-2, columns))
        return product.index_add(-2, columns, halves.conj() * x.index_select(-2, rows))

    def _may_become(self, tensor: Tensor, dtype: torch.dtype) -> bool:
        is_index = any(tensor is index for index in self.tensors[1:])
        return dtype == tensor.dtype if is_index else super()._may_become(tensor, dtype)


def _checked(matrix: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Return the values, columns and row starts of a sparse S, made exactly Hermitian."""
    validation.require_square(tuple(matrix.shape), "S")
    if isinstance(matrix, Tensor):
        require_precision(matrix.dtype, "S")
        entries = matrix.detach().cpu().to_sparse_coo().coalesce()
        positions = tuple(entries.indices().numpy())
        matrix = scipy.sparse.coo_array((entries.values().numpy(), positions), tuple(matrix.shape))
    s = scipy.sparse.csr_array(matrix, copy=True)
    values = torch.from_numpy(s.data)
    validation.require_finite(values, "S")

    diagonal = torch.from_numpy(s.diagonal().copy())
    scales = scipy.sparse.diags(validation.unit_scales(diagonal, "S").numpy())
    unit = scales @ s @ scales
    validation.require_hermitian(float(abs(unit - unit.conj().T).max()), values.dtype, "S")
    unit = (unit + unit.conj().T) / 2

    def is_definite(shift: float) -> bool:
        return definite_factors(unit + shift * scipy.sparse.identity(len(diagonal))) is not None

    validation.require_definite(is_definite, int(np.diff(s.indptr).max()), values.dtype, "S")
    s = scipy.sparse.csr_array(s / 2 + s.conj().T / 2)
    return torch.tensor(s.data, dtype=values.dtype), torch.tensor(s.indices), torch.tensor(s.indptr)


def definite_factors(hermitian: Any) -> Any:
    """Return SuperLU's factors of a sparse matrix, or None if it is not positive definite."""
    try:
        lu = _factor_symmetrically(hermitian)
    except RuntimeError:  # a zero pivot
        return None
    return lu if (lu.perm_r == lu.perm_c).all() and (lu.U.diagonal().real > 0).all() else None


def solve_by(lu: Any, columns: Any) -> Any:
    """Solve with SuperLU's factors, on one thread: SciPy's others would spin against torch's."""
    with _thread_pools().limit(limits=1, user_api="blas"):
        return lu.solve(columns)


@cache
def _thread_pools() -> Any:
    return threadpoolctl.ThreadpoolController()


def _factor_symmetrically(matrix: Any) -> Any:
    """Factor PSPᵀ = LDLᴴ. S is positive definite if no rows were swapped and D is positive."""
    return scipy.sparse.linalg.splu(
        matrix.tocsc(),
        permc_spec="MMD_AT_PLUS_A",
        diag_pivot_thresh=0.0,
        options={"SymmetricMode": True},
    )
