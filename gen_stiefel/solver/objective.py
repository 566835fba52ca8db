"""The user's loss and points, as one function of one flat, real vector."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gen_stiefel.geometry.metric import EUCLIDEAN
from gen_stiefel.solver.loss import Loss
from gen_stiefel.solver.modes import Modes
from gen_stiefel.solver.spaces import FlatSpace, FrameSpace, Position, norm

_SEED = 7_919  # not one of the small ones, which may have drawn the points themselves


class Iterate(NamedTuple):
    """A place where the loss was evaluated."""

    positions: list[Position]
    value: float
    gradient: Tensor  # the tangent parts, as one covector, divided by the objective's `unit`
    euclidean: list[Tensor]  # each point's whole gradient G, undivided
    along: list[Tensor]  # XᴴG


class Direction(NamedTuple):
    parts: list[Tensor]  # a tangent vector for each point
    flat: Tensor
    reach: float  # the most that it moves a point, for that point's size


class Objective:
    """Evaluates the loss by writing into the user's points, so that a closure sees them too."""

    def __init__(self, loss: Loss) -> None:
        self.loss, self.spaces = loss, [point.space for point in loss.points]
        first = loss.points[0].tensor
        self._is_one_real_tensor = len(loss.points) == 1 and not first.is_complex()
        self._is_euclidean = all(space.metric is EUCLIDEAN for space in self.spaces)
        self.eps = torch.finfo(first.dtype).eps
        self.probe: float = self.eps ** (1 / 3)  # a move that is small, yet far above rounding
        self.unit = 0.0  # the first gradient's largest entry; dividing by it keeps squares in range

    def start(self) -> Iterate:
        positions = [s.retract(s.vector_in(x.detach().clone())) for _, x, s in self.loss.points]
        start = self.evaluate(positions)
        self.require_fixed_overlaps()
        if not math.isfinite(start.value):
            raise ValueError(f"the loss is not finite at the starting points: it is {start.value}")
        if not start.gradient.isfinite().all():
            raise ValueError("the loss's gradient is not finite at the starting points")
        try:
            self._require_dependence(start)
            if self.loss.is_by_hand:
                self._require_true_gradient(start, self.shake(start, self.probe))
        finally:
            self.write(positions)
        return start

    def evaluate(self, positions: list[Position]) -> Iterate:
        self.write(positions)
        value, gradients = self.loss()
        self.unit = self.unit or max(g.abs().max().item() for g in gradients) or 1.0
        tangents, products = [], []
        for index, space in enumerate(self.spaces):
            gradients[index] = space.covector_in(gradients[index])
            tangent, along = space.split(positions[index], gradients[index], self.unit)
            tangents.append(tangent)
            products.append(along)
        return Iterate(positions, value, self.flatten(tangents), gradients, products)

    def write(self, positions: Sequence[Position]) -> None:
        for index, (_, x, space) in enumerate(self.loss.points):
            x.copy_(space.vector_out(positions[index].x))

    def direction(self, origin: Iterate, vector: Tensor) -> Direction:
        """Return the tangent part of a vector."""
        tangents, reach = [], 0.0
        for space, at, u in self.parts(origin, vector):
            tangents.append(space.tangent(at, u))
            reach = max(space.reach(at, tangents[-1]), reach)
        return Direction(tangents, self.flatten(tangents), reach)

    def move(self, origin: Iterate, tangents: list[Tensor], length: float) -> Iterate:
        parts = zip(self.spaces, origin.positions, tangents, strict=True)
        return self.evaluate([space.retract(at.x.add(u, alpha=length)) for space, at, u in parts])

    def shake(self, origin: Iterate, reach: float, seed: int = 0) -> Iterate:
        """Move in no special direction, sparing torch's generator."""
        generator, tangents = torch.Generator().manual_seed(_SEED + seed), []
        for space, at in zip(self.spaces, origin.positions, strict=True):
            noise = torch.randn(at.x.shape, dtype=at.x.dtype, device="cpu", generator=generator)
            u = space.metric.isotropic(noise.to(at.x.device))
            tangents.append(space.tangent(at, u / space.reach(at, u)))
        return self.move(origin, tangents, reach)

    def riemannian_gradient(self, at: Iterate) -> Tensor:
        if self._is_euclidean:
            return at.gradient
        return self.flatten([s.metric.solve(g) for s, _, g in self.parts(at, at.gradient)])

    def multipliers(self, at: Iterate) -> list[Tensor]:
        return [(along + along.mH) / (2 * self.unit) for along in at.along]

    def modes(self, at: Iterate) -> list[Modes | None]:
        """Return each point's modes. Free numbers have none."""
        parts = zip(self.spaces, at.positions, self.multipliers(at), strict=True)
        return [Modes(s, x, own) if isinstance(s, FrameSpace) else None for s, x, own in parts]

    def hessian_products(self, at: Iterate, seed: int = 0) -> list[Tensor]:
        """Return the Euclidean Hessian times a random tangent of unit reach, by a difference."""
        near = self.shake(at, self.probe, seed)
        self.write(at.positions)
        pairs = zip(at.euclidean, near.euclidean, strict=True)
        return [(moved - g) / self.unit / self.probe for g, moved in pairs]

    def flatten(self, parts: Sequence[Tensor]) -> Tensor:
        if self._is_one_real_tensor:
            return parts[0].ravel()
        real = (torch.view_as_real(t.resolve_conj()) if t.is_complex() else t for t in parts)
        return torch.cat([t.ravel() for t in real])

    def parts(self, at: Iterate, flat: Tensor) -> list[tuple[FlatSpace, Position, Tensor]]:
        """Undo `flatten`, and give each part its space and its position."""
        if self._is_one_real_tensor:
            return [(self.spaces[0], at.positions[0], flat.view_as(at.positions[0].x))]
        parts, start = [], 0
        for space, position in zip(self.spaces, at.positions, strict=True):
            x = position.x
            stop = start + x.numel() * (2 if x.is_complex() else 1)
            part, start = flat[start:stop], stop
            if x.is_complex():  # a copy, since a complex view needs an even offset
                part = torch.complex(part[::2], part[1::2])
            parts.append((space, position, part.view_as(x)))
        return parts

    def require_fixed_overlaps(self) -> None:
        for name, x, space in self.loss.points:
            if space.has_changed(x):
                raise ValueError(
                    f"the S of {name} changed while minimize ran, and it must stay fixed. If a "
                    "layer keeps a running S, call eval() first."
                )

    def _require_dependence(self, at: Iterate) -> None:
        """Refuse a loss that is flat both here and far away, such as 0·x."""
        for index, (name, *_) in enumerate(self.loss.points):
            if not (at.euclidean[index].any() or self.shake(at, 1).euclidean[index].any()):
                raise ValueError(f"the loss does not depend on {name}: its gradient is zero")

    def _require_true_gradient(self, a: Iterate, b: Iterate) -> None:
        """By the trapezoid rule, the gradients at two close points give the change in the loss."""
        x, y = (self.flatten([position.x for position in at.positions]) for at in (a, b))
        g, h = (self.flatten(at.euclidean) / self.unit for at in (a, b))
        step = y - x
        promised, actual = (g + h).dot(step).item() / 2, (b.value - a.value) / self.unit
        rounding = 100 * self.eps * (abs(a.value) / self.unit + norm(g * x))
        allowance = self.eps**0.25 * norm(g * step) + norm((h - g) * step) + rounding
        if abs(actual - promised) > allowance:
            raise ValueError(
                "the gradient is not that of the loss: on a short step it gives a change of "
                f"{promised * self.unit:.6g}, and the loss changes by {actual * self.unit:.6g}. "
                "Give the Euclidean gradient, as autograd would."
            )
