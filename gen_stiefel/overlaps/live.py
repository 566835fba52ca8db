"""An S that requires a gradient, whatever its form."""

from collections.abc import Callable

from torch import Tensor

from gen_stiefel.geometry.metric import Metric
from gen_stiefel.geometry.spectral import with_derivatives_of

_ORDERS = 4  # to which the derivatives of S⁻¹ by S are right


class Live(Metric):
    """Values come from S's `frozen` factors, and derivatives from a plain product with S.

    So nothing is factored again, and no factorisation is differentiated.
    """

    def __init__(self, frozen: Metric, multiply: Callable[[Tensor], Tensor]) -> None:
        self._frozen, self._multiply = frozen, multiply

    def apply(self, x: Tensor) -> Tensor:
        return with_derivatives_of(self._multiply(x), self._frozen.apply(x.detach()))

    def solve(self, x: Tensor) -> Tensor:
        y = self._frozen.solve(x.detach()).detach()
        for _ in range(_ORDERS):  # iterative refinement, which here changes only the derivatives
            residual = x - self._multiply(y)
            y = y + self._frozen.solve(residual - residual.detach())
        return y

    def gram(self, x: Tensor, *, precise: bool = False) -> Tensor:
        exact = self._frozen.gram(x.detach(), precise=precise)
        return with_derivatives_of(x.mH @ self._multiply(x), exact)

    def isotropic(self, noise: Tensor) -> Tensor:
        return self._frozen.isotropic(noise)
