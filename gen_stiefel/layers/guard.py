"""Stopping any optimizer that would train a constrained weight as if it were not.

Two global hooks look at the stepping optimizer's own parameters, and at what became of them. An
optimizer that holds none of ours is only glanced at.
"""

import traceback
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from gen_stiefel.backend.precision import is_double
from gen_stiefel.layers.binding import fits, lost_weight, values_of
from gen_stiefel.manifolds.weights import WeightManifold
from gen_stiefel.optim.optimizer import ManifoldOptimizer
from gen_stiefel.optim.search import is_overlap_group
from gen_stiefel.overlaps.stored import is_part_of_overlap


@dataclass
class _Watch:
    """What is known of an optimizer that holds points, and is not one of ours."""

    points: list[Any] = field(default_factory=list)
    # Until it has once moved its points rightly, every parameter is copied so as to undo a step.
    is_proven: bool = False
    before: dict[Tensor, Tensor] = field(default_factory=dict)
    had_gradient: set[Tensor] = field(default_factory=set)  # some optimizers free them
    our_steps: int = 0


_WATCHES: weakref.WeakKeyDictionary[Optimizer, _Watch] = weakref.WeakKeyDictionary()
_HOOKED_STEP = Optimizer.profile_hook_step(print).__code__
_our_steps = 0


def install() -> None:
    register_optimizer_step_pre_hook(_unless_compiling_a_stranger(_before_step))
    register_optimizer_step_post_hook(_unless_compiling_a_stranger(_after_step))


def _unless_compiling_a_stranger(check: Callable[[Optimizer], None]) -> Callable[..., None]:
    """A check cannot be compiled, and must not break the graph of a step that it has no part in."""
    outside_the_graph = torch.compiler.disable(check)

    def hook(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        is_ours = isinstance(optimizer, ManifoldOptimizer)
        if (
            is_ours
            or not torch.compiler.is_compiling()
            or any(
                hasattr(param, "manifold") or hasattr(param, "is_part_of_overlap")
                for group in optimizer.param_groups
                for param in group["params"]
            )
        ):
            outside_the_graph(optimizer)

    return hook


def _before_step(optimizer: Optimizer) -> None:
    global _our_steps
    is_ours = isinstance(optimizer, ManifoldOptimizer)
    _our_steps += is_ours
    points = []
    for group in optimizer.param_groups:
        for param in group["params"]:
            if not param.__dict__:
                continue
            if isinstance(manifold := param.__dict__.get("manifold"), WeightManifold):
                if not fits(param, manifold):
                    raise lost_weight(manifold)
                points.append(param)
            elif is_part_of_overlap(param):
                param.grad, param.requires_grad = None, False
                if is_overlap_group(group) and group["lr"] != 0 and not is_ours:
                    raise TypeError(
                        f"{type(optimizer).__name__} cannot learn an overlap, which needs each "
                        "kernel and its factors in one optimizer from gen_stiefel.optim. Leave out "
                        "overlap_lr to keep S fixed."
                    )
    if points and not is_ours and not _is_inner_step(optimizer):
        watch = _WATCHES.setdefault(optimizer, _Watch())
        watch.points, watch.our_steps = points, _our_steps
        watch.had_gradient = {point for point in points if point.grad is not None}
        for point in points:
            point.manifold.__dict__["has_placed_a_point"] = False
        if not watch.is_proven:
            params = (param for group in optimizer.param_groups for param in group["params"])
            watch.before = {p: p.detach().clone() for p in params if p.requires_grad}


def _after_step(optimizer: Optimizer) -> None:
    watch = _WATCHES.get(optimizer) if _WATCHES else None
    if watch is None or _is_inner_step(optimizer):
        return
    points, before, watch.points, watch.before = watch.points, watch.before, [], {}
    if watch.our_steps != _our_steps:  # it is a wrapper around one of ours
        watch.is_proven = True
        return
    with torch.no_grad():
        for point in points:
            is_idle = point.grad is None and point not in watch.had_gradient
            if is_idle or (point in before and torch.equal(point, before[point])):
                continue
            if not point.manifold.has_placed_a_point and (error := _excess_error(point)):
                for param, values in before.items():
                    param.copy_(values)
                name = point.manifold.layer_name
                raise TypeError(
                    f"{type(optimizer).__name__} moved {repr(name) if name else 'a parameter'} off "
                    f"its manifold, by {error:.1e}{', and its step was undone' if before else ''}. "
                    "Use an optimizer from gen_stiefel.optim or geoopt.optim, or call "
                    "gen_stiefel.release first."
                )
            watch.is_proven = True


def _is_inner_step(optimizer: Optimizer) -> bool:
    """Whether this is a subclass's `super().step()`, after which it may yet mend the points."""
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code is _HOOKED_STEP)
    return sum(frame.f_locals.get("self") is optimizer for frame in frames) > 1


def _excess_error(point: Any) -> float | None:
    """Return a point's error, if that is more than we promise."""
    error = float(point.manifold.weight_error(values_of(point)))
    return None if error <= (1e-10 if is_double(point.dtype) else 1e-5) else error
