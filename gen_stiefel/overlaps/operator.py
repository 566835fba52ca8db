"""An S known only by its action."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
import scipy.sparse.linalg
import torch
from torch import Tensor

from gen_stiefel.backend.precision import convert_like, needs_grad, widen
from gen_stiefel.backend.products import probes
from gen_stiefel.geometry.metric import Metric
from gen_stiefel.overlaps.stored import Overlap
from gen_stiefel.overlaps.validation import require_finite, require_square

LinearMap = Callable[[Tensor], Tensor]


@dataclass(frozen=True, eq=False)
class Operator:
    """An n×n overlap known by its action: `apply` gives SX and `solve` gives S⁻¹X.

    Both receive (n, k) tensors, may return tensors or arrays, and need not support autograd.
    If `apply` does, whatever it uses that requires a gradient receives one.
    """

    n: int
    apply: LinearMap
    solve: LinearMap

    def __post_init__(self) -> None:
        if not isinstance(self.n, Integral) or self.n < 1:
            raise ValueError(f"an operator's size n must be a positive integer, not {self.n!r}")
        if not (callable(self.apply) and callable(self.solve)):
            raise TypeError("an operator's apply and solve must be callable")


class Implicit(Metric):
    """S by two maps of (n, k) matrices, which know nothing of batches or autograd."""

    def __init__(self, apply: LinearMap, solve: LinearMap) -> None:
        self._apply = apply
        self._solve = solve

    def apply(self, x: Tensor) -> Tensor:
        return map_columns(self._apply, x)

    def solve(self, x: Tensor) -> Tensor:
        return map_columns(self._solve, x)


class FixedOperator(Overlap):
    kind = "operator"

    def __init__(self, S: Any) -> None:
        if not isinstance(S, Operator):
            require_square(S.shape, "S")
            maps = _SciPyOperator(S)
            S = Operator(S.shape[0], maps.apply, maps.solve)
        super().__init__(int(S.n))
        self.operator: Operator = S

    @staticmethod
    def accepts(S: Any) -> bool:
        return isinstance(S, Operator | scipy.sparse.linalg.LinearOperator)

    def build(self, tensors: list[Tensor], like: Tensor, is_learning: bool) -> Implicit:
        """Try the operator on a few directions, which catches the usual slips."""
        metric = Implicit(self.operator.apply, self.operator.solve)
        z = probes(self.operator.n, like.dtype, like.device)
        with torch.enable_grad():
            image = torch.as_tensor(self.operator.apply(z))
        self.follow(self.operator, image)
        gram = metric.gram(z)
        require_finite(gram, "the operator's result")
        if (gram - gram.mH).abs().max() > 1e-3 * gram.abs().max():
            raise ValueError("the operator's apply is not symmetric (Hermitian)")
        if (gram.diagonal().real <= 0).any():
            raise ValueError("the operator's apply is not positive definite")
        if not (metric.apply(metric.solve(z)) - z).norm() < 0.1 * z.norm():
            raise ValueError("the operator's solve is not the inverse of its apply")
        return metric

    def as_given(self) -> Operator:
        return self.operator

    def multiply(self, S: Operator, x: Tensor) -> Tensor:
        return _by_columns(lambda columns: convert_like(S.apply(columns), columns), x)


class _SciPyOperator:
    """A SciPy `LinearOperator`. It has no inverse, so conjugate gradients supply one."""

    def __init__(self, S: Any) -> None:
        self._S, self._is_complex = S, S.dtype.kind == "c"

    def apply(self, x: Tensor) -> Tensor:
        if self._is_complex and not x.is_complex():
            raise TypeError(f"S is complex, so points must be complex too, not {x.dtype}")
        return on_host(self._S.matmat, self._is_complex, x)

    def solve(self, x: Tensor) -> Tensor:
        return on_host(partial(np.apply_along_axis, self._solve_column, 0), self._is_complex, x)

    def _solve_column(self, column: Any) -> Any:
        if not np.isfinite(column).all():  # NaN must show, and is not the operator's fault
            return column * np.nan
        solution, failure = scipy.sparse.linalg.cg(self._S, column, rtol=1e-14)
        if failure:
            raise ValueError(
                "conjugate gradients could not invert the LinearOperator S: it is ill-conditioned "
                "or not positive definite. Give your own solve, in Operator(n, apply, solve)."
            )
        return solution


def on_host(function: Callable[[Any], Any], is_complex: bool, x: Tensor) -> Tensor:
    """Apply a linear map of NumPy arrays in double precision. A real map gets real arrays."""
    if x.is_complex() and not is_complex:
        return torch.complex(on_host(function, False, x.real), on_host(function, False, x.imag))
    if not x.numel():
        return x
    return torch.from_numpy(np.asarray(function(widen(x.cpu()).numpy())))


def map_columns(hermitian_map: LinearMap, x: Tensor) -> Tensor:
    # A Function with `setup_context` is slow to call.
    run = _SelfAdjoint.apply if needs_grad(x) else _SelfAdjoint.forward
    return _by_columns(lambda columns: run(columns, hermitian_map), x)


def _by_columns(function: LinearMap, x: Tensor) -> Tensor:
    rows_first = x.movedim(-2, 0)
    columns = rows_first.reshape(len(rows_first), math.prod(rows_first.shape[1:]))
    return function(columns).reshape(rows_first.shape).movedim(0, -2)


class _SelfAdjoint(torch.autograd.Function):
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, LinearMap], output: Tensor) -> None:
        ctx.hermitian_map = inputs[1]

    @staticmethod
    def forward(columns: Tensor, hermitian_map: LinearMap) -> Tensor:
        result = torch.as_tensor(hermitian_map(columns.detach().resolve_conj()))
        if result.shape != columns.shape:
            raise ValueError(
                f"the operator turned shape {tuple(columns.shape)} into {tuple(result.shape)}: "
                "apply and solve must map (n, k) matrices to (n, k) matrices"
            )
        return convert_like(result.detach(), columns)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return map_columns(ctx.hermitian_map, grad), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        return map_columns(ctx.hermitian_map, tangent)

    @staticmethod
    def vmap(
        info: Any, in_dims: tuple[int, None], columns: Tensor, hermitian_map: LinearMap
    ) -> tuple[Tensor, int]:
        return map_columns(hermitian_map, columns.movedim(in_dims[0], 0)), 0
