"""The one pair of maps between weights and the points that are stepped.

A weight is R⁻¹Q·P, laid out by its view and rounded to its dtype. Q is the point, and S = RᴴR. P is
a radius, the gains, or the factor of a kept Gram matrix. Half precision is too coarse to hold Q,
and gains and factors cannot be inverted, so with those the state holds R⁻¹Q in full precision.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gen_stiefel.backend.batching import stacked, unstack_into
from gen_stiefel.backend.precision import is_half, within_range, working_dtype
from gen_stiefel.backend.products import exact_product, probes
from gen_stiefel.geometry.feasibility import FAR, warn_of_far_point
from gen_stiefel.geometry.metric import EUCLIDEAN, Metric
from gen_stiefel.manifolds.scales import Gains, Radius, along, follow, inputs_dim
from gen_stiefel.optim.options import Group

_SAME_GRAM = 1e-4


class Weight(NamedTuple):
    """A constrained parameter, as an optimizer knows it."""

    param: Tensor
    manifold: Any
    state: dict[str, Any]
    group: Group
    search: Group | None  # the group of its overlap, while that is learned

    def parts(self) -> list[Part]:
        layout = self.manifold.layout
        if layout and self.param.shape[-self.manifold.ndim :] != layout.shape:
            raise RuntimeError(
                f"the weight of constrained layer {self.manifold.layer_name!r} has been flattened "
                "or resized, so its constraint cannot be kept. For FSDP, use fully_shard."
            )
        shared = self.param, self.state, self.group, self.search
        return [
            Part(view, manifold, f"_{index}" * bool(index), *shared)
            for index, (view, manifold) in enumerate(self.manifold.parts)
        ]

    def cost(self) -> int:
        """Return the multiply-adds of one product with each of its matrices."""
        shapes = [part.points_shape() for part in self.parts()]
        return sum(shape.numel() * min(shape[-2:]) for shape in shapes)


@dataclass(eq=False)
class Part:
    """A piece of a parameter that steps as a weight of its own. Nearly always it is all of it."""

    view: Callable[[Tensor], Tensor]
    manifold: Any
    suffix: str  # of the keys in the state that are this part's alone
    param: Tensor
    state: dict[str, Any]
    group: Group
    search: Group | None
    stamp: tuple[int, int] | None = None  # of the parameter, as the last step left it
    checksum: Tensor | None = None  # of a kept weight, as the last step left it

    def __getitem__(self, key: str) -> Tensor:
        own: Tensor = self.state[key + self.suffix]
        return own

    def identity(self) -> tuple[Any, ...]:
        """Return what must stay the same for a stamp to stay true."""
        step = self.state.get("step" + self.suffix)  # which `release` takes away
        owners = self.param, self.manifold, self.manifold.kept_gram, step
        return (*map(id, owners), self.param.dtype)

    def shape(self) -> torch.Size:
        return self.view(torch.empty(self.param.shape, device="meta")).shape

    def points_shape(self) -> torch.Size:
        shape: torch.Size = self.manifold.to_points(torch.empty(self.shape(), device="meta")).shape
        return shape

    @property
    def weight(self) -> Tensor:
        return self.view(self.param)

    @property
    def is_kept(self) -> bool:
        return self.manifold.kept_gram is not None

    @property
    def has_overlap(self) -> bool:
        return bool(self.manifold.is_frame and self.manifold.overlap.kind != "identity")

    @property
    def has_gains(self) -> bool:
        return isinstance(self.manifold.scale, Gains)

    @property
    def has_copy(self) -> bool:
        return self.is_kept or self.has_gains or is_half(self.param.dtype)

    def refresh_gains(self) -> None:
        """Keep Q if the weight's filters are still multiples of its own, and else start again."""
        manifold, point = self.manifold, self.view(self.state["point"])
        weight, q = self.weight.to(point.dtype), manifold.to_points(point)
        gains = follow(manifold.to_points(weight), q, inputs_dim(manifold))[1]
        if not (q.any() and _rounds_to(manifold.from_points(q * gains), weight, self.param.dtype)):
            q, gains = manifold.scale.split(manifold, weight)
            torch.foreach.copy_([point, self["gains"]], [manifold.from_points(q), gains])

    def refresh_copy(self) -> None:
        """Keep a kept weight's Q and P if they still give it, and else start again from it."""
        manifold, point, factor = self.manifold, self.view(self.state["point"]), self["factor"]
        weight, written = self.weight.to(point.dtype), manifold.compose(point, factor)
        if _rounds_to(written, weight, self.param.dtype):
            return
        same = max(_SAME_GRAM, torch.finfo(self.param.dtype).eps)
        error = manifold.weight_error(weight)
        if error > FAR:
            warn_of_far_point()
        if manifold.weight_error(written) < _SAME_GRAM:
            point.copy_(manifold.nearest_point(weight, factor))
        else:
            nearest = weight if error < same else manifold.nearest_weight(weight)
            torch.foreach.copy_([point, factor], manifold.polar(nearest))


class WeightMap:
    """Maps parts of one shape to a batch of points, and back."""

    def __init__(self, parts: Sequence[Part]) -> None:
        first = parts[0]
        self.parts, self.manifold = parts, first.manifold
        self.dtype = working_dtype(first.param.dtype)
        self.is_kept, self.has_gains, self.has_copy = first.is_kept, first.has_gains, first.has_copy
        self.radius = self.manifold.scale.value if isinstance(self.manifold.scale, Radius) else None
        self.is_frame = self.manifold.is_frame
        self.metric: Metric = EUCLIDEAN
        self._order = self.manifold.free_order(first.weight)
        if self.is_kept:
            self._probe = probes(first.points_shape()[-1], self.dtype, first.param.device)[:, 0]

    def gather(self, tensors: Sequence[Tensor]) -> Tensor:
        """Return a tensor of each parameter's shape as a batch of points: a view where possible."""
        points: Tensor = self.manifold.to_points(stacked(self._views(tensors))).to(self.dtype)
        return points

    def scatter(self, targets: Sequence[Tensor], points: Tensor) -> None:
        unstack_into(self._views(targets), self.manifold.from_points(points))

    def params(self) -> list[Tensor]:
        return [part.param for part in self.parts]

    def state(self, key: str) -> list[Tensor]:
        return [part.state[key] for part in self.parts]

    def own(self, key: str) -> Tensor:
        return stacked([part[key] for part in self.parts])

    def store_own(self, key: str, values: Tensor) -> None:
        unstack_into([part[key] for part in self.parts], values)

    def unwhitened_points(self) -> Tensor:
        if self.is_kept or self.has_gains:
            return self.gather(self.state("point"))
        points = self.gather(self.params())
        if self.has_copy:
            points = merged(self.gather(self.state("point")), points, self.parts[0].param.dtype)
        return points / self.radius if self.radius else points

    def follow_gains_(self) -> None:
        """Take Q and the gains from the weights, whatever has been written to those."""
        q, weights = self.unwhitened_points(), self.gather(self.params())
        if is_half(dtype := self.parts[0].param.dtype):
            weights = merged(q * self.own("gains"), weights, dtype)
        q, gains = follow(weights, q, inputs_dim(self.manifold))
        self.scatter(self.state("point"), q)
        self.store_own("gains", gains)

    def gain_gradients(self) -> Tensor:
        g = within_range(self._raw_gradients(), (-2, -1))
        return along(g, self.unwhitened_points(), inputs_dim(self.manifold))

    def points(self) -> Tensor:
        return self.metric.whiten(self.unwhitened_points())

    def unwhitened_gradients(self, rough: torch.dtype | None = None) -> Tensor:
        """Return the gradients by R⁻¹Q, which are GPᴴ."""
        g = self._raw_gradients()
        if self.has_gains or self.radius:
            g = g * (self.radius or self.own("gains"))
        elif self.is_kept:
            dtype = rough if rough and self.is_frame and self.metric is EUCLIDEAN else self.dtype
            factors = self.own("factor").to(dtype)
            g = self.manifold.times(g.to(dtype), factors, adjoint=True).to(self.dtype)
        return within_range(g, (-2, -1)) if self.is_frame else g

    def gradients(self, rough: torch.dtype, euclidean: bool) -> Tensor:
        """Return S⁻¹G, whitened, or if `euclidean` G itself."""
        g = self.unwhitened_gradients(rough)
        if euclidean or self.metric is EUCLIDEAN:
            return self.metric.whiten(g)
        return within_range(self.metric.whiten_gradient(g), (-2, -1))

    def store(self, points: Tensor, unless: Tensor | None = None) -> None:
        """Write the points, but for kept weights that `unless` marks."""
        points = self.metric.unwhiten(points)
        if self.radius:
            points = points * self.radius
        if self.has_copy:
            self.scatter(self.state("point"), points)
        if not self.is_kept:
            self.scatter(self.params(), points * self.own("gains") if self.has_gains else points)
            return
        factors = self.own("factor")
        weights = exact_product(points, factors) if self.is_frame else points * factors
        if unless is not None:
            weights = torch.where(unless, self.gather(self.params()), weights)
        self.scatter(self.params(), weights)
        checksums = self._checksums()
        if unless is not None:  # so that the write still shows
            checksums = checksums.masked_fill(unless[..., 0], torch.nan)
        unstack_into(self._last_checksums(), checksums)

    def overwritten(self) -> Tensor:
        """Tell which kept weights are no longer those that QP gave, since Q cannot show that."""
        now, last = self._checksums(), stacked(self._last_checksums())
        slack = 64 * torch.finfo(self.dtype).eps * last.abs().amax(-1, keepdim=True)
        return ~((now - last).abs() <= slack).all(-1, keepdim=True)[..., None]

    def note_checksums(self) -> None:
        checksums = self._checksums()
        for part, own in zip(self.parts, checksums if self.parts[1:] else [checksums], strict=True):
            part.checksum = own.clone() if part.checksum is None else part.checksum.copy_(own)

    def _checksums(self) -> Tensor:
        return (self.gather(self.params()) * self._probe).sum(-1)

    def _last_checksums(self) -> list[Any]:
        return [part.checksum for part in self.parts]

    def _raw_gradients(self) -> Tensor:
        return self.gather([dense_gradient(part.param) for part in self.parts])

    def _views(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        views = [part.view(tensor) for part, tensor in zip(self.parts, tensors, strict=True)]
        return [view.permute(self._order) for view in views] if self._order else views


def merged(copy: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the copy of a weight of this dtype, with whatever has since been written to that."""
    if not torch.compiler.is_compiling():
        return torch.where(copy.to(dtype) == weight, copy, weight)
    # A compiler may skip a rounding whose result it does not store.
    limits = torch.finfo(dtype)
    slack = (weight.abs() + limits.tiny) * (limits.eps / 2)
    return torch.where((copy - weight).abs() <= slack, copy, weight)


def dense_gradient(param: Tensor) -> Tensor:
    assert param.grad is not None
    return param.grad.to_dense() if param.grad.is_sparse else param.grad


def _rounds_to(exact: Tensor, weight: Tensor, dtype: torch.dtype) -> bool:
    limits = torch.finfo(dtype)
    # The product may be summed in another order than the step's.
    slack = 64 * torch.finfo(weight.dtype).eps * weight.abs().max() + limits.tiny * limits.eps
    return bool(((exact - weight).abs() <= limits.eps * weight.abs() + slack).all())
