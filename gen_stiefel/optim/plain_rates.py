"""The rate of plain parameters, which under Adam and Muon is far below the points'.

A group without points moves at its own `lr`. Beside points, or where those are yet to come or are
on another rank, the plain rate is `euclidean_scale` times theirs, so that a scheduler scales both.
"""

import math
import traceback
from typing import Any

import torch
from torch import Tensor

from gen_stiefel.optim.assembly import is_point
from gen_stiefel.optim.options import Group

_SLACK = 1 + 1e-6


class PlainRates:
    def __init__(self, given: float | None, default: float, usual_lr: float) -> None:
        """`given` is `euclidean_lr`, and `default` the most that they get without one."""
        self._given, self._usual_lr = given, usual_lr
        self._ceiling = default if given is None else given
        self._ceilings: list[float] = []  # one for each group
        # Such as one rank's share of a ZeroRedundancyOptimizer, which is built within that.
        callers = {id(caller) for caller in _callers() if isinstance(caller, torch.optim.Optimizer)}
        self.is_shard = len(callers) > 1

    def settle(self, groups: list[Group], default_lr: Tensor | float) -> None:
        """Give the groups that are new their plain rate."""
        have_points = [any(map(is_point, group["params"])) for group in groups]
        for index in range(len(self._ceilings), len(groups)):
            group, has_points = groups[index], have_points[index]
            lr, borrows = float(group["lr"]), group.pop("borrows_lr", None)
            # A sharding optimizer fills in its default, which then looks like the group's own.
            is_default = borrows is not None or (self.is_shard and lr == float(default_lr))
            if "euclidean_scale" in group or not (has_points or is_default):
                group.setdefault("euclidean_scale", 1.0)
                self._ceilings.append(math.inf)
                continue
            is_plain = not has_points and bool(borrows if self.is_shard else any(have_points))
            if self._given and not lr and not is_plain and not all(map(is_point, group["params"])):
                raise ValueError("with lr=0, plain parameters need a group and an lr of their own")
            lr = lr or self._usual_lr  # a warm-up by hand is yet to set it
            rate = min(lr, self._ceiling) if self._given is None else self._given
            group["euclidean_scale"] = 1.0 if is_plain else rate / lr
            self._ceilings.append(math.inf if is_plain else self._ceiling)
            if is_plain and rate != lr:
                group["lr"] = group["lr"] * 0 + rate

    def keep_loaded(self, groups: list[Group]) -> None:
        """A loaded state keeps its rates, even those above what this optimizer was given."""
        for index, group in enumerate(groups):
            peak = max(float(group["lr"]), float(group.get("initial_lr", 0)))
            if peak * group["euclidean_scale"] > self._ceilings[index] * _SLACK:
                self._ceilings[index] = math.inf

    def now(self, groups: list[Group], may_read: bool) -> dict[int, Tensor | float]:
        """Return the plain rate of each group, by its id."""
        rates = {}
        for group, ceiling in zip(groups, self._ceilings, strict=True):
            rate = group["lr"] * group["euclidean_scale"]
            if isinstance(rate, Tensor) and not may_read:
                rate = rate.clamp_max(ceiling)
            elif rate > ceiling * _SLACK:  # the points' rate has warmed up past the one first given
                group["euclidean_scale"], rate = ceiling / float(group["lr"]), ceiling
            rates[id(group)] = rate
        return rates


def _callers() -> list[Any]:
    frames = (frame for frame, _ in traceback.walk_stack(None))
    return [frame.f_locals.get("self") for frame in frames if frame.f_code.co_name == "__init__"]
