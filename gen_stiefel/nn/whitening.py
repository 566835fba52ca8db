"""A linear layer whose outputs are decorrelated: XᵀSX = I, with S the covariance of its inputs."""

import math
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import functional_collectives
from torch.nn import functional as F

from gen_stiefel.backend.precision import full_precision, working_dtype
from gen_stiefel.geometry.spectral import with_derivatives_of
from gen_stiefel.manifolds import GeneralizedStiefel
from gen_stiefel.manifolds.layout import Layout
from gen_stiefel.nn.parameters import random_like, register_point
from gen_stiefel.overlaps.running import RunningDense


class WhiteningLinear(nn.Module):
    """y = W(x − μ), whose outputs have zero mean and identity covariance: WSWᵀ = I.

    S is the running covariance of the inputs, so a batch may be smaller than `in_features`. In
    training mode each batch updates it, W moves to the nearest weight that whitens it, and μ is the
    batch's mean. In evaluation mode μ is the running mean, and the layer is a fixed affine map.

    S depends on the layers before this one, so the constraint adds −½·tr(Λ·WSWᵀ) to what they
    descend, with the multipliers Λ = sym(∂L/∂W·Wᵀ) held fixed. That is the gradient of an explicit
    whitening. Λ is averaged over batches just as S is: a small batch's own would cancel much of
    its gradient. W needs an optimizer from `gen_stiefel.optim` or `geoopt.optim`.

    Args:
        memory: the number of samples that the past counts for, beside a new batch. By default it is
            8·out_features or 2·in_features, whichever is more. 0 is the batch alone, and `math.inf`
            an equal average of all samples.
        eps: is added to the diagonal of S.
        process_group: the processes that pool their batches, by default all of them. As with
            `nn.SyncBatchNorm`, each must run every forward pass in training mode.

    Example:
        >>> layer, x = WhiteningLinear(8, 2), torch.randn(100, 8) @ torch.randn(8, 8) + 5
        >>> torch.allclose(layer(x).T.cov(), torch.eye(2), atol=1e-3)
        True
    """

    weight: Tensor
    manifold: GeneralizedStiefel
    running_mean: Tensor
    running_multipliers: Tensor
    samples_tracked: Tensor  # by μ and S, and then by Λ, which sees only backward passes

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        memory: float | None = None,
        eps: float = 1e-5,
        process_group: dist.ProcessGroup | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if not 1 <= out_features <= in_features:
            raise ValueError(
                f"{in_features} inputs can give 1 to {in_features} decorrelated outputs, not "
                f"{out_features}"
            )
        memory = max(8 * out_features, 2 * in_features) if memory is None else memory
        if not (memory >= 0 and 0 < eps < math.inf):
            raise ValueError(f"{memory=} must be at least 0, and {eps=} positive")
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.memory, self.eps, self.process_group = memory, eps, process_group
        weight = torch.empty(out_features, in_features, device=device, dtype=dtype)
        covariance = weight.new_empty(in_features, in_features, dtype=working_dtype(weight.dtype))
        layout = Layout((out_features, in_features))
        manifold = GeneralizedStiefel(RunningDense(covariance), layout=layout)
        register_point(self, "weight", weight, manifold)
        self.register_buffer("running_mean", weight.new_empty(in_features))
        self.register_buffer("running_multipliers", weight.new_empty(out_features, out_features))
        self.register_buffer("samples_tracked", weight.new_empty(2, dtype=torch.long))
        self.reset_parameters()

    @property
    def running_covariance(self) -> Tensor:
        """S, which is the manifold's own."""
        return self.manifold.overlap.tensors[0]

    def reset_running_stats(self) -> None:
        """Forget the past: the next batch replaces μ, S and Λ."""
        self.samples_tracked.zero_()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        for buffer in self.buffers(recurse=False):
            buffer.zero_()
        nn.init.eye_(self.running_covariance)
        self.weight.copy_(random_like(self.weight, GeneralizedStiefel(layout=self.manifold.layout)))

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[-1:] != (self.in_features,):
            raise ValueError(f"expected (..., {self.in_features}) inputs, not {tuple(x.shape)}")
        dtype = working_dtype(self.weight.dtype)
        with full_precision(x.device):  # whitening amplifies rounding
            inputs, mean, weight = (t.to(dtype) for t in (x, self.running_mean, self.weight))
            if self.training:
                mean, weight = self._adapt(inputs.reshape(-1, self.in_features), weight)
            return F.linear(inputs - mean, weight).to(self.weight.dtype)

    def _adapt(self, rows: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        """Take in a batch. Return its mean and the new W, with their derivatives by that batch."""
        if len(rows) < 2 and self._processes == 1:
            raise ValueError("training needs a batch of at least 2: call eval() for single inputs")
        count = self._pooled(rows.new_full((), len(rows)))
        mean = self._pooled(rows.sum(0)) / count
        centred = rows - mean
        covariance = self._pooled(centred.mT @ centred) / (count - 1)
        # The relative part outweighs rounding, which would make a singular S indefinite.
        rounding = 8 * torch.finfo(rows.dtype).eps * math.sqrt(self.in_features)
        covariance = covariance + (self.eps + rounding * covariance.diagonal()).diag()

        with torch.no_grad():
            share = self._share(self.samples_tracked[0], count, covariance)
            _blend_(self.running_mean, mean, share)
            _blend_(self.running_covariance, covariance, share)
            point = self.manifold.projx(weight)
            self.weight.copy_(point)
        weight = with_derivatives_of(weight, point)
        # W is multiplied by (I + E)^(−1/2) at E = 0. No value changes, and E's gradient is −Λ/2.
        gram = weight @ covariance @ weight.mT
        excess = gram - gram.detach()
        if excess.requires_grad:
            excess.register_hook(partial(self._average_multipliers, count))
        return mean, weight + (3 / 8 * excess @ excess - excess / 2) @ weight

    def _average_multipliers(self, count: Tensor, own: Tensor) -> Tensor:
        pooled = self._pooled(own) / self._processes
        share = self._share(self.samples_tracked[1], count, pooled)
        average = self.running_multipliers.to(pooled, copy=True).lerp(pooled, share)
        _blend_(self.running_multipliers, pooled.detach(), share)
        return average

    def _share(self, tracked: Tensor, count: Tensor, values: Tensor) -> Tensor:
        """Count a batch, and return its share in an average. One that overflowed has none."""
        count = count * values.isfinite().all()
        share = count / (count + tracked.to(count.dtype).clamp_max(self.memory)).clamp_min(1)
        tracked += count.long()
        return share

    @property
    def _processes(self) -> int:
        has_world = dist.is_available() and dist.is_initialized()
        return dist.get_world_size(self.process_group) if has_world else 1

    def _pooled(self, values: Tensor) -> Tensor:
        """Sum over the processes, as the gradient will be."""
        if self._processes == 1:
            return values
        group: Any = self.process_group or dist.group.WORLD
        total: Tensor = functional_collectives.all_reduce(values, "sum", group)
        return total

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, memory={self.memory}, eps={self.eps}"


def _blend_(average: Tensor, new: Tensor, share: Tensor) -> None:
    average.copy_(average.to(new.dtype).lerp(new.nan_to_num(0, 0, 0), share))
