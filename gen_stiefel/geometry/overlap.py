"""The forms of the overlap S, as linear maps on (..., n, p) tensors.

Every formula of the library needs only `apply` and `solve`. Where S = RᴴR with R at hand, the
optimizers save work by stepping Q = RX, the whitened point, on the ordinary Stiefel manifold.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gen_stiefel.geometry.precision import widen
from gen_stiefel.geometry.products import adjoint_product, hermitian_product, trace_inner

LinearMap = Callable[[Tensor], Tensor]


class Overlap(ABC):
    """A Hermitian positive definite S."""

    @abstractmethod
    def apply(self, x: Tensor) -> Tensor:
        """Return Sx."""

    @abstractmethod
    def solve(self, x: Tensor) -> Tensor:
        """Return S⁻¹x."""

    def cross(self, x: Tensor, y: Tensor) -> Tensor:
        """Return xᴴSy."""
        return adjoint_product(x, self.apply(y))

    def gram(self, x: Tensor, *, precise: bool = False) -> Tensor:
        """Return xᴴSx. If `precise`, its sums are taken and returned in double precision."""
        mapped = self.apply(x)
        return (
            hermitian_product(widen(x), widen(mapped)) if precise else hermitian_product(x, mapped)
        )

    def inner(self, u: Tensor, v: Tensor) -> Tensor:
        """Return the metric Re tr(uᴴSv), shaped (..., 1, 1)."""
        return trace_inner(u, self.apply(v))

    @property
    def whitened(self) -> "Overlap":
        """The overlap that whitened points satisfy. With no factor, whitening changes nothing."""
        return self

    def whiten(self, x: Tensor) -> Tensor:
        return x

    def unwhiten(self, q: Tensor) -> Tensor:
        return q

    def whiten_gradient(self, g: Tensor) -> Tensor:
        """Return S⁻¹g, whitened."""
        return self.solve(g)

    def isotropic(self, noise: Tensor) -> Tensor:
        """Give white noise the covariance S⁻¹, as far as this form can."""
        return self.unwhiten(noise)


class Identity(Overlap):
    def apply(self, x: Tensor) -> Tensor:
        return x

    def solve(self, x: Tensor) -> Tensor:
        return x

    def gram(self, x: Tensor, *, precise: bool = False) -> Tensor:
        return super().gram(widen(x) if precise else x)


IDENTITY = Identity()


class Factored(Overlap):
    """S = RᴴR."""

    @abstractmethod
    def whiten(self, x: Tensor, adjoint: bool = False) -> Tensor:
        """Return Rx, or Rᴴx."""

    @abstractmethod
    def unwhiten(self, q: Tensor, adjoint: bool = False) -> Tensor:
        """Return R⁻¹q, or R⁻ᴴq."""

    @property
    def whitened(self) -> Overlap:
        return IDENTITY

    def whiten_gradient(self, g: Tensor) -> Tensor:
        return self.unwhiten(g, adjoint=True)

    def apply(self, x: Tensor) -> Tensor:
        return self.whiten(self.whiten(x), adjoint=True)

    def solve(self, x: Tensor) -> Tensor:
        return self.unwhiten(self.whiten_gradient(x))

    def gram(self, x: Tensor, *, precise: bool = False) -> Tensor:
        return IDENTITY.gram(self.whiten(x), precise=precise)


class Implicit(Overlap):
    """S known only by its action on (n, k) matrices."""

    def __init__(self, apply: LinearMap, solve: LinearMap) -> None:
        self._apply = apply
        self._solve = solve

    def apply(self, x: Tensor) -> Tensor:
        return map_columns(self._apply, x)

    def solve(self, x: Tensor) -> Tensor:
        return map_columns(self._solve, x)


def map_columns(hermitian_map: LinearMap, x: Tensor) -> Tensor:
    """Apply a map that knows nothing of batches or autograd."""
    stacked = x.movedim(-2, 0)
    columns = stacked.reshape(len(stacked), math.prod(stacked.shape[1:]))
    mapped: Tensor = _SelfAdjoint.apply(columns, hermitian_map)
    return mapped.reshape(stacked.shape).movedim(0, -2)


class _SelfAdjoint(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, columns: Tensor, hermitian_map: LinearMap) -> Tensor:
        ctx.hermitian_map = hermitian_map
        result = torch.as_tensor(hermitian_map(columns.detach().resolve_conj()))
        if result.shape != columns.shape:
            raise ValueError(
                f"the operator turned shape {tuple(columns.shape)} into {tuple(result.shape)}: "
                "apply and solve must map (n, k) matrices to (n, k) matrices"
            )
        return result.to(columns)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return map_columns(ctx.hermitian_map, grad), None
