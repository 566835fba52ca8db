"""What a manifold needs to hold a weight: a kept Gram matrix or a scale, and its parts."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from gen_stiefel.backend.precision import full_precision, widen
from gen_stiefel.geometry.feasibility import tolerance
from gen_stiefel.manifolds.base import ConstraintManifold
from gen_stiefel.manifolds.layout import Layout
from gen_stiefel.manifolds.scales import Scale

type Part = tuple[Callable[[Tensor], Tensor], WeightManifold]


class WeightManifold(ConstraintManifold):
    """With a `kept_gram`, a weight is X = QP: a point Q of the manifold, times a fixed factor P.

    Real checkpoints have dead filters, so nothing inverts P.
    """

    is_frame = False  # whether the points are matrices
    scale: Scale | None = None

    def __init__(self, layout: Layout | None) -> None:
        super().__init__(layout)
        self.kept_gram = None

    @property
    def parts(self) -> Sequence[Part]:
        """The pieces that step apart: a view of any weight-shaped tensor, and its manifold."""
        return [(all_of, self)]

    @cached_property
    def kept_gram(self) -> Tensor | None:
        """What XᴴSX stays equal to, if not to I. Reading it may take it from the weight."""
        with torch.inference_mode(False), torch.no_grad():
            if (weight := self._read_weight()) is None:
                raise RuntimeError(f"{self.layer_name!r} has no values: fill the model first")
            return self.gram(weight)

    @property
    def keeps_gram(self) -> bool:
        """Whether there is a `kept_gram`, or will be."""
        return self.awaits_gram or self.kept_gram is not None

    @property
    def awaits_gram(self) -> bool:
        return "kept_gram" not in self.__dict__

    def keep_gram_of(self, read_weight: Callable[[], Tensor | None]) -> None:
        """Keep the Gram matrix that the weight has when that is first asked for.

        Until then it costs no memory, and the weight may still be sharded, filled or loaded.
        """
        self.__dict__.pop("kept_gram", None)
        self._read_weight = read_weight

    def __getstate__(self) -> dict[str, Any]:
        # A copy, such as an average, keeps what the original does, whatever is written to it.
        if self.awaits_gram and self._read_weight() is not None:
            _ = self.kept_gram
        return {k: v for k, v in super().__getstate__().items() if k != "_read_weight"}

    def named_modules(
        self, memo: Any = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Module]]:
        # Tensor parallelism takes every module inside a layer for a layer. So a manifold shows
        # itself only when it has an S to be saved and moved.
        inside = list(super().named_modules(memo, prefix, remove_duplicate))
        if not prefix or any(module._parameters or module._buffers for _, module in inside):
            yield from inside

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
        if self.scale:
            return self.scale.error(self, x)
        if self.kept_gram is None:
            return self.constraint_error(x).max()
        gram = widen(self.gram(x))
        kept = widen(self.kept_gram).to(gram.device)
        return (gram - kept).abs().max() / kept.abs().max().clamp_min(1e-30)

    def nearest_weight(self, x: Tensor) -> Tensor:
        """Return the nearest weight that satisfies the constraint."""
        if self.scale:
            return self.from_points(torch.mul(*self.scale.split(self, x)))
        if self.kept_gram is None:
            nearest: Tensor = self.projx(x)
            return nearest
        if self.weight_error(x) <= tolerance(x):
            return x.clone()
        factor = self._root(self.kept_gram.to(x))
        return self.compose(self.nearest_point(x, factor), factor)

    def nearest_point(self, x: Tensor, factor: Tensor) -> Tensor:
        """Return the Q for which QP is nearest to `x`."""
        return self.polar(self.compose(x, factor))[0]

    def _map_to_many(
        self, formula: Callable[..., Sequence[Tensor]], *tensors: Tensor
    ) -> Sequence[Tensor]:
        if self.keeps_gram or self.scale:
            what = f"has {self.scale}" if self.scale else 'keeps its Gram matrix (init="keep")'
            raise TypeError(
                f"{self.layer_name!r} {what}, which geoopt's optimizers and manifold methods "
                "cannot do. Use one from gen_stiefel.optim."
            )
        return super()._map_to_many(formula, *tensors)


def all_of(weight: Tensor) -> Tensor:
    return weight
