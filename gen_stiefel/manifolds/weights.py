"""What a manifold needs to hold a weight: a kept Gram matrix, and its parts."""

from abc import abstractmethod
from collections.abc import Callable, Sequence

from torch import Tensor

from gen_stiefel.backend.precision import full_precision, widen
from gen_stiefel.manifolds.base import ConstraintManifold


class WeightManifold(ConstraintManifold):
    """With a `kept_gram`, a weight is X = QP: a point Q of the manifold, times a fixed factor P.

    Real checkpoints have dead filters, so nothing inverts P.
    """

    kept_gram: Tensor | None = None

    @property
    def parts(self) -> Sequence[tuple[Callable[[Tensor], Tensor], WeightManifold]]:
        """The pieces that step apart: a view of any weight-shaped tensor, and its manifold."""
        return [(_all_of, self)]

    @abstractmethod
    def gram(self, x: Tensor) -> Tensor:
        """Return XᴴSX for each point, or on the sphere ‖y‖², shaped (..., 1)."""

    @abstractmethod
    def times(self, points: Tensor, factor: Tensor, adjoint: bool = False) -> Tensor:
        """Return QP, or QPᴴ, for what `to_points` gives."""

    @abstractmethod
    def _root(self, gram: Tensor) -> Tensor:
        """Return the Hermitian P with P² = gram."""

    @abstractmethod
    def _polar(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return Q, as `to_points` would, and P."""

    def polar(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return Q, shaped like `x`, and the factor P of X = QP."""
        q, factor = self._polar(x)
        return self.from_points(q), factor

    def compose(self, q: Tensor, factor: Tensor, adjoint: bool = False) -> Tensor:
        """Undo `polar`."""
        with full_precision(q.device):
            return self.from_points(self.times(self.to_points(q), factor, adjoint))

    def weight_error(self, x: Tensor) -> Tensor:
        """Return the largest violation of the constraint: of a kept one, relative to its size."""
        if self.kept_gram is None:
            return self.constraint_error(x).max()
        gram = widen(self.gram(x))
        kept = widen(self.kept_gram).to(gram.device)
        return (gram - kept).abs().max() / kept.abs().max()

    def nearest_weight(self, x: Tensor) -> Tensor:
        """Return the nearest weight that satisfies the constraint."""
        if self.kept_gram is None:
            nearest: Tensor = self.projx(x)
            return nearest
        factor = self._root(self.kept_gram.to(x))
        return self.compose(self.nearest_point(x, factor), factor)

    def nearest_point(self, x: Tensor, factor: Tensor) -> Tensor:
        """Return the Q for which QP is nearest to `x`."""
        return self.polar(self.compose(x, factor))[0]

    def _map_to_many(
        self, formula: Callable[..., Sequence[Tensor]], *tensors: Tensor
    ) -> Sequence[Tensor]:
        if self.kept_gram is not None:
            raise TypeError(
                f'{self.layer_name!r} keeps its Gram matrix (init="keep"), which geoopt\'s '
                "optimizers and manifold methods cannot do. Use one from gen_stiefel.optim."
            )
        return super()._map_to_many(formula, *tensors)


def _all_of(weight: Tensor) -> Tensor:
    return weight
