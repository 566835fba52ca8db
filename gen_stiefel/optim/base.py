"""What the four optimizers share: checks, the stored format, and the outline of a step."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, overload

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from gen_stiefel._geoopt import Euclidean
from gen_stiefel.geometry.precision import full_precision, require_precision
from gen_stiefel.manifolds.base import ConstraintManifold
from gen_stiefel.optim.options import check_options
from gen_stiefel.optim.plain import Group

FORMAT_VERSION = 1

Moves = list[tuple[Group, list[Tensor]]]


class ManifoldOptimizer(torch.optim.Optimizer, ABC):
    """Moves the points of one family of manifolds, and plain parameters as torch.optim does."""

    manifold_type: type[ConstraintManifold]
    momentum_key: str
    learns_overlap = False

    def __init__(self, params: ParamsT, **options: Any) -> None:
        check_options(options)
        super().__init__(params, {**options, "format_version": FORMAT_VERSION})

    @abstractmethod
    def _move_points(self, moves: Moves) -> None:
        """Update each group's points that have a gradient."""

    @abstractmethod
    def _move_plain(self, params: list[Tensor], group: Group) -> None:
        """Update one group's plain parameters that have a gradient."""

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        try:
            check_options(param_group)
            if is_overlap_group(param_group) and not self.learns_overlap:
                raise TypeError(f"{type(self).__name__} cannot learn an overlap: use CayleySGD")
            for param in param_group["params"]:
                self._is_point(param)
        except (TypeError, ValueError):
            self.param_groups.pop()
            raise

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for group in state_dict["param_groups"]:
            if group.get("format_version", FORMAT_VERSION) > FORMAT_VERSION:
                raise ValueError(
                    f"the optimizer was saved in format version {group['format_version']}, and "
                    f"this gen_stiefel reads up to {FORMAT_VERSION}: upgrade gen_stiefel"
                )
            if missing := sorted(self.defaults.keys() - group.keys() - {"differentiable"}):
                raise ValueError(
                    f"this state was not saved by {type(self).__name__}: it lacks {missing}"
                )
            if group.get("has_moments") and not state_dict["state"].keys() & set(group["params"]):
                raise ValueError(
                    "this state has lost the overlap's Adam moments. torch.distributed.checkpoint "
                    "drops those of frozen parameters: save optimizer.state_dict() instead."
                )
        super().load_state_dict(state_dict)

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], float]) -> float: ...

    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Take one step. `closure`, if given, is called once and its loss returned."""
        with torch.enable_grad():
            loss = None if closure is None else closure()

        groups = [group for group in self.param_groups if not is_overlap_group(group)]
        work = [(group, *self._split(group)) for group in groups]
        moves = [(group, points) for group, points, _ in work if points]
        with torch.no_grad():
            # Points go first: if one fails, nothing has been overwritten.
            with full_precision(moves[0][1][0].device if moves else torch.device("cpu")):
                self._move_points(moves)
            for group, _, plain in work:
                if plain:
                    self._move_plain(plain, group)
        return loss

    def _split(self, group: Group) -> tuple[list[Tensor], list[Tensor]]:
        """Return a group's points, and its plain parameters, that have a gradient."""
        points: list[Tensor] = []
        plain: list[Tensor] = []
        for param in group["params"]:
            if param.grad is not None and param.numel():
                is_point = self._is_point(param)
                (points if is_point else plain).append(param)
                # Only points count their steps in an int. State of the other kind dates from
                # before `constrain` or `release`, and no longer applies.
                state = self.state.get(param)
                if state and isinstance(state.get("step"), int) != is_point:
                    del self.state[param]
        return points, plain

    def _steps_taken(self, point: Tensor) -> int:
        steps: int = self.state.get(point, {}).get("step", 0)
        return steps

    def _advance(
        self, point: Tensor, layout: torch.memory_format = torch.preserve_format
    ) -> Tensor:
        """Count a step of this point, and return its momentum, which starts at zero."""
        state = self.state[point]
        if not state:
            state["step"] = 0
            state[self.momentum_key] = torch.zeros_like(point, memory_format=layout)
        state["step"] += 1
        momentum: Tensor = state[self.momentum_key]
        return momentum

    def _is_point(self, param: Tensor) -> bool:
        """Tell a point from a plain parameter, and refuse what is neither."""
        manifold = getattr(param, "manifold", None)
        if isinstance(manifold, self.manifold_type):
            require_precision(param.dtype, manifold.layer_name or "a constrained parameter")
            if param.grad is not None and param.grad.is_sparse:
                raise TypeError(f"{type(self).__name__} needs dense gradients on {manifold.name}")
            return True
        if manifold is not None and not isinstance(manifold, Euclidean):
            raise TypeError(
                f"{type(self).__name__} cannot move a parameter on the {manifold}. Use CayleySGD "
                "or CayleyAdam on gen_stiefel's GeneralizedStiefel and GeneralizedGrassmann, "
                "GrassmannSGD or GrassmannAdam on its Sphere and Grassmann, or geoopt's optimizers."
            )
        return False


def is_overlap_group(group: Group) -> bool:
    return group.get("name") == "overlap"


def manifold_of(point: Tensor) -> Any:
    return point.manifold  # type: ignore[attr-defined]
