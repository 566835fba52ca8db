"""A sparse overlap, factored once by SciPy's SuperLU and never made dense."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse
import scipy.sparse.linalg
import torch
from torch import Tensor

from gen_stiefel.geometry.overlap import Implicit, LinearMap, map_columns
from gen_stiefel.geometry.precision import widen


class Sparse(Implicit):
    """S from its compressed rows. The work is done on the CPU, in double precision."""

    def __init__(self, values: Tensor, columns: Tensor, row_starts: Tensor) -> None:
        n = len(row_starts) - 1
        arrays = tuple(t.cpu().numpy() for t in (widen(values), columns, row_starts))
        matrix = scipy.sparse.csr_array(arrays, shape=(n, n), copy=True)
        self._is_complex = values.is_complex()
        self._lu = factor_symmetrically(matrix)
        super().__init__(self._on_tensors(matrix.dot), self._on_tensors(self._lu.solve))

    def _on_tensors(self, function: Callable[[Any], Any]) -> LinearMap:
        def mapped(x: Tensor) -> Tensor:
            if x.is_complex() and not self._is_complex:
                return torch.complex(mapped(x.real), mapped(x.imag))
            return torch.from_numpy(function(widen(x).cpu().numpy()))

        return mapped

    def isotropic(self, noise: Tensor) -> Tensor:
        # S = BBᴴ with B = PᵀL√D, so S⁻¹B has the covariance that R⁻¹ would give.
        lower, scales = self._lu.L, np.sqrt(self._lu.U.diagonal().real)[:, None]
        root = self._on_tensors(lambda z: (lower @ (scales * z))[self._lu.perm_r])
        return self.solve(map_columns(root, noise))


def factor_symmetrically(matrix: Any) -> Any:
    """Factor PSPᵀ = LDLᴴ. S is positive definite if no rows were swapped and D is positive."""
    return scipy.sparse.linalg.splu(
        matrix.tocsc(),
        permc_spec="MMD_AT_PLUS_A",
        diag_pivot_thresh=0.0,
        options={"SymmetricMode": True},
    )
