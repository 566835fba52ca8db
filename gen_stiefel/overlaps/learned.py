"""What the learnable forms share: S = RᴴR, with R made of free factors that start at I."""

from abc import abstractmethod
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from gen_stiefel.backend.device import largest
from gen_stiefel.backend.products import minus_identity, probes
from gen_stiefel.backend.sharding import whole, write_
from gen_stiefel.geometry.metric import Factored
from gen_stiefel.overlaps.stored import Overlap


class Learnable(Factored):
    """R as a map. Factors with a leading dimension are a stack, one for each layer of a batch."""

    stack_shape: tuple[int, ...]

    @abstractmethod
    def factor_gradients(self, x: Tensor, g: Tensor) -> list[Tensor]:
        """Return ∂L/∂R = −R⁻ᴴGXᴴ, pulled back to each factor and summed over a layer's blocks."""

    @abstractmethod
    def distance_from_identity(self) -> tuple[Tensor, list[Tensor]]:
        """Return ‖S − I‖²_F, shaped to broadcast, and a quarter of its gradient by each factor."""

    def is_invertible(self, n: int, like: Tensor) -> Tensor:
        """Whether each R, which began as the identity, is still finite and far from singular."""
        z = probes(n, like.dtype, like.device).expand(*self.stack_shape, -1, -1)
        stretch, shrink = (
            torch.linalg.vector_norm(image, dim=(-2, -1))
            for image in (self.whiten(z), self.unwhiten(z))
        )
        length = (z.shape[-2:].numel() / 3) ** 0.5
        # A probe sees 1/√n of the worst direction.
        limit = 0.1 / torch.finfo(like.dtype).eps / n**0.5
        verdicts: Tensor = stretch.clamp_min(length) * shrink < limit * length**2
        return verdicts

    def columns(self, x: Tensor) -> Tensor:
        """Return all the columns that one R acts on, as the rows of one matrix."""
        return x.mT.reshape(*self.stack_shape, -1, x.shape[-2])


class LearnedOverlap(Overlap):
    """An overlap whose tensors an "overlap" group can learn."""

    def __init__(self, n: int, channels: int, dtype: torch.dtype, device: torch.device) -> None:
        shapes = self.factor_shapes(n, channels)
        super().__init__(n, *(torch.empty(shape, dtype=dtype, device=device) for shape in shapes))
        self.reset_parameters()

    @staticmethod
    def factor_shapes(n: int, channels: int) -> list[tuple[int, ...]]:
        """Return the factors' shapes, for columns that are images with this many channels."""
        raise NotImplementedError

    def build(self, tensors: list[Tensor], like: Tensor, is_learning: bool) -> Learnable:
        raise NotImplementedError

    @property
    def stacking_key(self) -> Hashable:
        return self.kind

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Go back to S = I."""
        for factor in self.tensors:
            ones = torch.ones(len(factor), dtype=factor.dtype, device=factor.device)
            write_(factor, ones.diag() if factor.dim() == 2 else ones)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Overlap:
        had_no_values = self.tensors[0].is_meta
        super()._apply(fn, recurse)
        if had_no_values:
            self.reset_parameters()
        return self

    def _may_go_to(self, tensor: Tensor, device: torch.device) -> bool:
        return device.type == "meta" or super()._may_go_to(tensor, device)

    def is_identity(self) -> bool:
        """Whether R is still as it began. This waits for the device."""
        factors = [whole(factor) for factor in self.tensors]
        return not any(
            largest((minus_identity(f) if f.dim() == 2 else f - 1) != 0) for f in factors
        )
