"""What our optimizers share: their groups, and the outline of a step."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, overload

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from gen_stiefel._geoopt import Euclidean
from gen_stiefel.backend.batching import stacks
from gen_stiefel.backend.device import is_capturing
from gen_stiefel.backend.precision import full_precision
from gen_stiefel.optim import checkpoints, plain, search
from gen_stiefel.optim.options import check_option, check_options
from gen_stiefel.optim.rule import Group, Rule
from gen_stiefel.optim.stack import Stack, Traces
from gen_stiefel.overlaps.stored import is_part_of_overlap


class ManifoldOptimizer(torch.optim.Optimizer):
    """Moves points by a rule for each geometry, and plain parameters as torch.optim does."""

    rules: ClassVar[Mapping[type[Stack], Rule]]
    move_plain: ClassVar[staticmethod[..., None]]  # a plain.Update
    default_lr: ClassVar[float] = 0.1
    # The most that plain parameters get when nobody gives them a rate. None is the points' rate.
    default_euclidean_lr: ClassVar[float | None] = None

    def __init__(
        self, params: ParamsT, lr: float | None, euclidean_lr: float | None = None, **options: Any
    ) -> None:
        options["lr"] = self.default_lr if lr is None else lr
        check_options(options)
        check_option("lr", euclidean_lr or 0, called="euclidean_lr")
        self._traces: Traces = {}
        self._has_stepped = False
        self._euclidean_lr = euclidean_lr
        self._has_one_rate = lr is not None and euclidean_lr is None
        super().__init__(params, {**options, "format_version": checkpoints.FORMAT_VERSION})

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._traces = {}
        self.__dict__.setdefault("_has_stepped", False)
        self.__dict__.setdefault("_euclidean_lr", None)
        self._has_one_rate = False  # a loaded state keeps its rates

    def add_param_group(self, param_group: Group) -> None:
        has_own_rate = "lr" in param_group
        super().add_param_group(param_group)
        try:
            check_options(param_group)
            has_points = any([self._geometry_of(param) for param in param_group["params"]])  # noqa: C419
            is_shared = param_group.pop("borrows_lr", False) or has_points or not has_own_rate
            param_group.setdefault(
                "euclidean_scale", self._scale(param_group) if is_shared else 1.0
            )
        except TypeError, ValueError:
            self.param_groups.pop()
            raise

    def _scale(self, group: Group) -> float:
        """Return the plain rate as a multiple of the points', so that any scheduler scales both."""
        lr, given = float(group["lr"]), self._euclidean_lr
        if given and not lr and not all(map(self._geometry_of, group["params"])):
            raise ValueError("with lr=0, plain parameters need a group and an lr of their own")
        lr = lr or self.default_lr  # a warm-up by hand is yet to set it
        return (min(lr, self.default_euclidean_lr or lr) if given is None else given) / lr

    def state_dict(self) -> dict[str, Any]:
        return checkpoints.pack(self, super().state_dict())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        unpacked = checkpoints.unpack(self, state_dict)
        with torch.optim.preserve_state_dtype_on_load():
            super().load_state_dict(unpacked)
        checkpoints.convert_to_working_dtype(self)

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], float]) -> float: ...

    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Take one step. `closure`, if given, is called once and its loss returned."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step()
        return loss

    # A step is a few large products, and the bookkeeping around them would only break a graph.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _step(self) -> None:
        if is_capturing():
            raise RuntimeError(
                f"Attempting CUDA graph capture of step(), but {type(self).__name__} is not "
                "capturable: a replay would freeze its rate and its count of steps. Capture the "
                "forward and backward passes only."
            )
        searched = search.searched_kernels(self.param_groups)
        if not self._has_stepped:
            self._has_stepped = True
            self._warn_of_idle_parts()
            if self._has_one_rate and not self._holds_points():
                for group in self.param_groups:  # the rate can only have been meant for them
                    group["euclidean_scale"] = 1.0
        moves: list[Stack] = []
        with torch.no_grad():
            groups = [group for group in self.param_groups if not search.is_overlap_group(group)]
            plain_moves = [(self._sort(group, searched, moves), group) for group in groups]
            if moves:
                with full_precision(moves[0].params[0].device):
                    # All that can fail comes first, so a failed step changes nothing.
                    search.move_overlaps(moves, searched)
                    while moves:
                        moves.pop().step_()
            for params, group in plain_moves:
                if params:
                    plain.move_(self.move_plain, params, self.state, group)
        search.free_idle_moments(self.param_groups, self.state)

    def _sort(self, group: Group, searched: dict[int, Group], moves: list[Stack]) -> list[Tensor]:
        """Add the group's points that will move to `moves`, and return its plain parameters."""
        others: list[Tensor] = []
        points: list[Tensor] = []
        keys: list[Any] = []
        for param in group["params"]:
            if param.grad is None or not param.numel() or is_part_of_overlap(param):
                continue
            geometry, own = self._geometry_of(param), self.state.get(param)
            # Only points count their steps in an int. State of the other kind dates from before
            # `constrain` or `release`, and no longer applies.
            if own and isinstance(own.get("step"), int) == (geometry is None):
                own.clear()
            if geometry is None:
                others.append(param)
            # A point at rest still gets its state, which torch.distributed.checkpoint looks for.
            elif group["lr"] != 0 or id(param) in searched or not own:
                steps = own["step"] if own else 0
                points.append(param)
                keys.append((geometry, geometry.key(param), steps, id(searched.get(id(param)))))

        for (geometry, *_), params in stacks(points, keys):
            stack = geometry(params, group, self.rules[geometry], self.state, self._traces)
            if group["lr"] != 0 or id(params[0]) in searched:
                moves.append(stack)
        return others

    def _geometry_of(self, param: Tensor) -> type[Stack] | None:
        """Tell a point from a plain parameter, and refuse what is neither."""
        manifold = getattr(param, "manifold", None)
        if manifold is None:
            return None
        for geometry in self.rules:
            if isinstance(manifold, geometry.manifold_type):
                return geometry
        if isinstance(manifold, Euclidean):
            return None
        raise TypeError(
            f"{type(self).__name__} cannot move a parameter on the {manifold}. It takes the "
            "manifolds of gen_stiefel: use geoopt's optimizers for any other."
        )

    def _holds_points(self) -> bool:
        return any(self._geometry_of(p) for group in self.param_groups for p in group["params"])

    def _warn_of_idle_parts(self) -> None:
        name = type(self).__name__
        if not self._holds_points():
            message = f"{name} holds no constrained parameter: call gen_stiefel.constrain first."
            warnings.warn(message, stacklevel=2)
        elif layer := search.overlap_stuck_at_identity(self.param_groups):
            warnings.warn(
                f"the overlap of {layer!r} can be learned, but {name} has no group for it, so it "
                "stays at I: use gen_stiefel.param_groups(model, lr, overlap_lr=...).",
                stacklevel=2,
            )
