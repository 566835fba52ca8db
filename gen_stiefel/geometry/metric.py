"""The overlap S as the equations see it: a linear map on (..., n, p) tensors.

Every formula needs only `apply` and `solve`. Where S = RᴴR with R at hand, the optimizers save work
by stepping Q = RX, the whitened point, on the ordinary Stiefel manifold.
"""

from abc import ABC, abstractmethod

from torch import Tensor

from gen_stiefel.backend.products import adjoint_product, trace_inner


class Metric:
    """⟨U, V⟩ = Re tr(UᴴSV), for a Hermitian positive definite S. In this class S = I."""

    def apply(self, x: Tensor) -> Tensor:
        """Return Sx."""
        return x

    def solve(self, x: Tensor) -> Tensor:
        """Return S⁻¹x."""
        return x

    def cross(self, x: Tensor, y: Tensor) -> Tensor:
        """Return xᴴSy."""
        return adjoint_product(x, self.apply(y))

    def gram(self, x: Tensor, *, precise: bool = False) -> Tensor:
        """Return xᴴSx. If `precise`, its rounding does not grow with n."""
        return adjoint_product(x, self.apply(x), precise=precise, hermitian=True)

    def inner(self, u: Tensor, v: Tensor) -> Tensor:
        """Return ⟨u, v⟩, shaped (..., 1, 1)."""
        return trace_inner(u, self.apply(v))

    @property
    def whitened(self) -> Metric:
        """The metric of whitened points. With no factor R, whitening changes nothing."""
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


EUCLIDEAN = Metric()


class Factored(Metric, ABC):
    """S = RᴴR."""

    @abstractmethod
    def whiten(self, x: Tensor, adjoint: bool = False) -> Tensor:
        """Return Rx, or Rᴴx."""

    @abstractmethod
    def unwhiten(self, q: Tensor, adjoint: bool = False) -> Tensor:
        """Return R⁻¹q, or R⁻ᴴq."""

    @property
    def whitened(self) -> Metric:
        return EUCLIDEAN

    def whiten_gradient(self, g: Tensor) -> Tensor:
        return self.unwhiten(g, adjoint=True)

    def apply(self, x: Tensor) -> Tensor:
        return self.whiten(self.whiten(x), adjoint=True)

    def solve(self, x: Tensor) -> Tensor:
        return self.unwhiten(self.whiten_gradient(x))

    def gram(self, x: Tensor, *, precise: bool = False) -> Tensor:
        return EUCLIDEAN.gram(self.whiten(x), precise=precise)
