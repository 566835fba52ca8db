"""Stopping any optimizer that would train a constrained weight as if it were not.

One global hook notes the points that a step has left off their manifolds. The other refuses the
next step if nothing has brought them back. Our own optimizers need neither.
"""

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from gen_stiefel.backend.precision import is_double
from gen_stiefel.layers.binding import is_constrained, take_grams, values_of
from gen_stiefel.layers.first_step import check_first_step, params_of
from gen_stiefel.optim.optimizer import ManifoldOptimizer
from gen_stiefel.optim.search import is_overlap_group
from gen_stiefel.overlaps.stored import is_part_of_overlap

# A measurement waits for the device, so after this many steps only one in as many is measured.
_PERIOD = 16


@dataclass
class _Watch:
    """What is known of an optimizer that holds points, and is not one of ours."""

    steps: int = 0
    had_gradient: dict[Any, bool] = field(default_factory=dict)  # some optimizers free them
    strays: dict[Any, float] = field(default_factory=dict)


_WATCHES: weakref.WeakKeyDictionary[Optimizer, _Watch] = weakref.WeakKeyDictionary()


def install() -> None:
    register_optimizer_step_pre_hook(check_first_step)
    register_optimizer_step_pre_hook(_as_hook(_before_step))
    register_optimizer_step_post_hook(_as_hook(_after_step))


def _as_hook(check: Callable[[Optimizer], None]) -> Callable[..., None]:
    """A check cannot be compiled, and must not break the graph of a step that it has no part in."""
    outside_the_graph = torch.compiler.disable(check)

    def hook(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if not isinstance(optimizer, ManifoldOptimizer) and any(
            hasattr(param, "manifold") or hasattr(param, "is_part_of_overlap")
            for param in params_of(optimizer)
        ):
            outside_the_graph(optimizer)

    return hook


def _before_step(optimizer: Optimizer) -> None:
    watch, name = _WATCHES.setdefault(optimizer, _Watch()), type(optimizer).__name__
    for group in optimizer.param_groups:
        for factor in filter(is_part_of_overlap, group["params"]):
            factor.grad, factor.requires_grad = None, False
            if is_overlap_group(group) and group["lr"] != 0:
                raise TypeError(
                    f"{name} cannot learn an overlap, which needs each kernel and its factors in "
                    "one optimizer from gen_stiefel.optim. Leave out overlap_lr to keep S fixed."
                )
    watch.had_gradient = {p: p.grad is not None for p in params_of(optimizer) if is_constrained(p)}
    for point in watch.had_gradient:
        take_grams(point.manifold)
    watch.strays = _excess_errors(filter(is_constrained, watch.strays))
    for point, error in watch.strays.items():
        layer = point.manifold.layer_name
        raise TypeError(
            f"{name} moved {repr(layer) if layer else 'a parameter'} off its manifold, by "
            f"{error:.1e}. Use an optimizer from gen_stiefel.optim or geoopt.optim, call "
            "gen_stiefel.project_ after each step, or call gen_stiefel.release first."
        )


def _after_step(optimizer: Optimizer) -> None:
    watch = _WATCHES.setdefault(optimizer, _Watch())
    watch.steps += 1
    if watch.steps < _PERIOD or watch.steps % _PERIOD == 0:
        moved = (p for p, had in watch.had_gradient.items() if had or p.grad is not None)
        watch.strays = _excess_errors(moved)


@torch.no_grad()
def _excess_errors(points: Iterable[Any]) -> dict[Any, float]:
    """Return the errors that are more than we promise."""
    errors = {point: float(point.manifold.weight_error(values_of(point))) for point in points}
    return {point: error for point, error in errors.items() if error > _promise(point.dtype)}


def _promise(dtype: torch.dtype) -> float:
    return 1e-10 if is_double(dtype) else max(1e-5, 2 * torch.finfo(dtype).eps)
