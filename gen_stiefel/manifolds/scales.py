"""A weight as a point of its manifold times a scale: one fixed radius, or a gain for each output.

The weight holds the product. So the model computes, saves and loads as if it were unconstrained,
and the gains are read back from the weight wherever they are needed.
"""

import zlib
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gen_stiefel.backend.device import largest
from gen_stiefel.backend.precision import widen
from gen_stiefel.backend.products import adjoint_product, identity_like, matmul, minus_identity
from gen_stiefel.geometry.metric import EUCLIDEAN, Metric

type Scale = Radius | Gains

_MOST_ITERATIONS = 50
_LEAST_SHARE = 0.01  # of the mean, so that no gain is more than ten times its row's length suggests


@dataclass(frozen=True)
class Radius:
    """X = rQ."""

    value: float

    def error(self, manifold: Any, x: Tensor) -> Tensor:
        return minus_identity(manifold.gram(widen(x) / self.value)).abs().max()

    def split(self, manifold: Any, x: Tensor) -> tuple[Tensor, Tensor | float]:
        """Return the nearest Q, as `to_points` would, and its scale."""
        return manifold._polar(x)[0], self.value

    def __str__(self) -> str:
        return f"radius {self.value:g}"


@dataclass(frozen=True)
class Gains:
    """Each output's filter is that of Q, times its gain. A gain of zero hides its filter."""

    def error(self, manifold: Any, x: Tensor) -> Tensor:
        q, _ = _divided(manifold, widen(x), least_share=0)
        gram: Tensor = manifold.gram(manifold.from_points(q))
        return (gram - identity_like(gram) * (gram != 0)).abs().max()

    def split(self, manifold: Any, x: Tensor) -> tuple[Tensor, Tensor | float]:
        """A point that is wholly hidden is drawn by its layer's name, the same in every process."""
        q, gains = _divided(manifold, x, _LEAST_SHARE)
        is_hidden = ~q.any((-2, -1) if manifold.is_frame else -1, keepdim=True)
        if largest(is_hidden):
            generator = torch.Generator().manual_seed(zlib.crc32(manifold.layer_name.encode()))
            q = q + is_hidden * torch.randn(q.shape, generator=generator, device="cpu").to(q)
        return manifold._polar(manifold.from_points(q))[0], gains

    def __str__(self) -> str:
        return "gains"


def inputs_dim(manifold: Any) -> int:
    """Return the dimension of `to_points` along which one output's filter lies."""
    return -2 if manifold.is_frame and not manifold.layout.transposed else -1


def along(weight: Tensor, q: Tensor, dim: int) -> Tensor:
    """Return Re⟨q, weight⟩ for each filter."""
    return (q.conj() * weight).real.sum(dim, keepdim=True)


def follow(weight: Tensor, q: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Return Q and the gains of a weight that may have been written to. It reads no value.

    Q's filters keep their lengths and sides, so scaling a filter changes its gain alone.
    """
    new, old = (torch.linalg.vector_norm(t, dim=dim, keepdim=True) for t in (weight, q))
    gains = torch.where(old > 0, new / old, 1).copysign(along(weight, q, dim))
    return torch.where(gains != 0, weight / gains, q), gains


def _divided(manifold: Any, x: Tensor, least_share: float) -> tuple[Tensor, Tensor]:
    """Return the weight over its gains, as `to_points` would, and the gains."""
    dim = inputs_dim(manifold)

    def gains_of(x: Tensor, metric: Metric = EUCLIDEAN) -> Tensor:
        lengths = along(x, metric.apply(x), dim).sqrt()
        if not (manifold.is_frame and manifold.layout.transposed):
            return lengths
        if metric is not EUCLIDEAN:
            raise ValueError("it has more outputs than inputs, where gains allow no overlap")
        shares = _squared_row_lengths(x / torch.where(lengths > 0, lengths, 1))
        least = max(least_share * x.shape[-1] / x.shape[-2], torch.finfo(x.dtype).eps ** 2)
        return lengths * shares.clamp_min(least).rsqrt()

    points = manifold.to_points(x)
    gains = manifold._evaluate(gains_of, points)
    return points / torch.where(gains > 0, gains, 1), gains


def _squared_row_lengths(rows: Tensor) -> Tensor:
    """Return the h for which unit rows U have Uᴴ·diag(h)·U nearest to I, by conjugate gradients.

    Unlike its columns, the rows of a tall point have lengths of their own.
    """

    def normal_map(h: Tensor) -> Tensor:
        return along(rows, matmul(rows, adjoint_product(rows, h * rows)), -1)

    def dot(a: Tensor, b: Tensor) -> Tensor:
        return (a * b).sum(-2, keepdim=True)

    n, p = rows.shape[-2:]
    target = along(rows, rows, -1)
    h = torch.full_like(target, p / n)
    direction = residual = target - normal_map(h)
    size, enough = dot(residual, residual), n * (4 * torch.finfo(h.dtype).eps) ** 2
    for _ in range(_MOST_ITERATIONS):
        if not largest(is_open := size > enough):
            break
        image = normal_map(direction)
        step = torch.where(is_open, size / dot(direction, image), 0)
        h, residual, last = h + step * direction, residual - step * image, size
        size = dot(residual, residual)
        direction = residual + torch.where(is_open, size / last, 0) * direction
    return h
