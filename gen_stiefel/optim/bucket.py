"""Weights that step together: all that a pure step needs done before it, and after it.

Writes to a weight are noticed by its version counter, and what that misses shows in the step's own
error. That is read a step late, so that nothing waits, unless reading is free.
"""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gen_stiefel.backend import fusion
from gen_stiefel.backend.device import LateRead, largest, reads_freely
from gen_stiefel.backend.precision import (
    fastest_dtype,
    full_precision,
    roundoff,
    without_autocast,
)
from gen_stiefel.geometry import great_circles
from gen_stiefel.geometry.feasibility import FAR, drift, restore, tolerance, warn_of_far_point
from gen_stiefel.geometry.metric import EUCLIDEAN, Metric
from gen_stiefel.optim.functional import Rates, State, Step, Update, adam, correct
from gen_stiefel.optim.options import DEFAULT_CLIP, DEFAULT_Q, RateTensors
from gen_stiefel.optim.plan import LEAST_PLANNED_LR, Plan, with_curve
from gen_stiefel.optim.weight_map import Part, WeightMap

GAIN_KEYS = ("gains", "gain_exp_avg", "gain_exp_avg_sq")


class Rule(NamedTuple):
    """An optimizer's step on each geometry, and the names of its state."""

    on_frames: Step
    on_spheres: Step
    momentum_key: str = "momentum_buffer"
    second_moment_key: str | None = None
    is_spectral: bool = False
    momentum_dtype: torch.dtype | None = None
    gain_scale: float = 0.05  # the gains' rate over the points'


class Bucket:
    """Parts of one shape and one group. Their state is stacked for each step, like the weights."""

    def __init__(self, parts: Sequence[Part], rule: Rule, capturable: bool, may_fuse: bool) -> None:
        self.parts, self.group, self.rule, self.capturable = parts, parts[0].group, rule, capturable
        self.map = WeightMap(parts)
        self.like = torch.empty(0, dtype=self.map.dtype, device=parts[0].param.device)
        self.has_overlap = parts[0].has_overlap
        self.next_metric: Metric | None = None  # while S is being learned
        self.is_idle = False
        self._is_written = self._has_new_metric = False
        self._fuses = may_fuse and not self.map.is_frame and not rule.is_spectral
        self._rates = RateTensors(self.like, len(Rates._fields) - 1)
        self._late: LateRead | None = None
        self._max_lr, self._entries = 0.0, parts[0].points_shape()[-2:].numel()
        stored = parts[0].param, parts[0].state[rule.momentum_key]
        self._stored_noise = max(
            50 * tolerance(self.like), *(torch.finfo(tensor.dtype).eps for tensor in stored)
        )
        self.plan = self._plan()

    def tensors(self) -> list[Tensor]:
        """Return all that `prepare` and `restore_` may write to."""
        own = (value for part in self.parts for value in (part.checksum, *part.state.values()))
        return [*self._rates.tensors, *self.map.params(), *filter(torch.is_tensor, own)]

    def prepare(self, *, for_graph: bool = False) -> bool:
        """Take the group's rates, look for writes, and say whether there is anything to do."""
        group = self.group
        betas = group["betas"] if self.rule.second_moment_key else (group["momentum"], 0.0)
        clip = group.get("clip", DEFAULT_CLIP) or math.inf
        gain_lr = group["lr"] * group.get("gain_scale", self.rule.gain_scale)
        self._rates.fill_(group["lr"], *betas, group.get("eps", 0.0), clip, gain_lr)
        self.is_idle = not (for_graph or self.capturable) and group["lr"] == 0
        if self.is_idle and not self.parts[0].search:
            return False
        self.plan = self._plan()
        self.read_errors()
        # A graph's own writes move the version counters, after anything here could note them.
        written = [p for p in self.parts if p.stamp is None or not (for_graph or _is_stamped(p))]
        if self.map.is_kept and not written and self._reads_at_once():
            written = list(self.parts) if largest(self.map.overwritten()) else []
        self._is_written |= bool(written)
        if written and self.map.is_kept:
            for part in written:
                part.refresh_copy()
            self.map.note_checksums()
        if self.map.has_gains:
            for part in written:
                part.refresh_gains()
            self.map.follow_gains_()
        self.stamp()
        return True

    def use_metric(self, metric: Metric) -> None:
        self._has_new_metric |= metric is not self.map.metric
        self.map.metric = metric
        self.plan = self._plan()

    def restore_(self) -> None:
        """Bring back the points that a write or a new S has left too far for a correction."""
        is_written, metric = self._is_written, self.map.metric.whitened
        if not (is_written or self._has_new_metric) or self.plan.iterations is not None:
            return
        is_new_s = self._has_new_metric and any(p.manifold.was_given_new_s for p in self.parts)
        self._is_written = self._has_new_metric = False
        with full_precision(self.like.device):
            x = self.map.points()
            if not self.map.is_frame:
                if largest(great_circles.error(x)) > FAR:
                    warn_of_far_point()
                    self.map.store(great_circles.nearest(x))
            elif not largest(drift(x, metric)) <= math.sqrt(tolerance(x)) / 6:
                self.map.store(restore(x, metric, warn=is_written and not is_new_s))

    def step_(self) -> Tensor | None:
        """Move the weights, and return the error of each part, if any was measured."""
        with self._precision():
            update = self._update()
            if self._reads_at_once() and update.error is not None and self._is_off(update.error):
                self._is_written = True
                self.restore_()
                update = self._update()
            error = update.error
            overwritten = None
            if self.map.is_kept and not self._reads_at_once():
                overwritten = self.map.overwritten()
                error = torch.where(overwritten, torch.nan, 0.0 if error is None else error)
            if self.map.has_gains and not self.is_idle:
                self._step_gains_()
            if self.next_metric is not None:
                self.map.metric, self.next_metric = self.next_metric, None
            self.map.store(update.point, unless=overwritten)
            if not self.is_idle:
                self._store_state(update.state)
        return None if error is None else error.reshape(len(self.parts), -1).amax(1)

    def stamp(self) -> None:
        for part in self.parts:
            part.stamp = _stamp(part.param)

    def send_errors(self, errors: Tensor | None) -> None:
        if errors is not None and not self.capturable:
            self._late = LateRead(errors)

    def read_errors(self) -> None:
        if self._late is None:
            return
        errors, self._late = self._late.tolist(), None
        for part, error in zip(self.parts, errors, strict=True):
            if self._is_off(error):
                part.stamp = None
            if error > FAR**3:  # then projecting there has made nonsense of the momentum
                warn_of_far_point()
                part.view(part.state[self.rule.momentum_key]).zero_()

    def _update(self) -> Update:
        x, plan = self.map.points(), self.plan._replace(metric=self.map.metric)
        if self.is_idle:  # only S moves
            return Update(correct(x, plan)[0], State(x))
        g, state = self.map.gradients(plan.dtype, plan.euclidean_gradient), self._state(x)
        rates = self._rates_at(x)
        if self.map.is_frame:
            if plan.metric.whitened is EUCLIDEAN and not self._reads_at_once():
                x = _bounded(x)
            return self.rule.on_frames(x, g, state, rates, plan)
        if self._fuses and not torch.compiler.is_compiling() and x.numel() > x.shape[-1] > 1:
            return _fused_update(self.rule.on_spheres, x, g, state, rates)
        return self.rule.on_spheres(
            _bounded(x) if self.rule.is_spectral else x, g, state, rates, plan
        )

    def _step_gains_(self) -> None:
        gains, *moments = olds = [self.map.own(key) for key in GAIN_KEYS]
        rates = self._rates_at(gains)
        news = adam(gains, self.map.gain_gradients(), *moments, rates.step, rates.gain_lr)  # type: ignore[call-arg]
        for key, new, old in zip(GAIN_KEYS, news, olds, strict=True):
            self.map.store_own(key, torch.where(rates.lr != 0, new, old))

    def _state(self, x: Tensor) -> State:
        m = self.map.gather(self.map.state(self.rule.momentum_key))
        if not (key := self.rule.second_moment_key):
            return State(m)
        shape = (*x.shape[:-2], 1, 1) if self.map.is_frame else (*x.shape[:-1], 1)
        return State(m, self.map.own(key).reshape(shape))

    def _rates_at(self, x: Tensor) -> Rates:
        step = lr = self._rates.tensors[0]
        if self.rule.second_moment_key or self.map.has_gains:  # only Adam looks at the count
            step = (self.map.own("step").to(lr.dtype) + 1).reshape(-1, *[1] * (x.dim() - 1))
        return Rates(*self._rates.tensors, step)  # type: ignore[call-arg]

    def _store_state(self, new: State) -> None:
        steps: list[Tensor] = [part["step"] for part in self.parts]
        if self.capturable or torch.compiler.is_compiling():  # too late to skip a rate of 0
            moves = self._rates.tensors[0] != 0
            pairs: Any = zip(new, self._state(new.momentum), strict=True)
            new = State(*(torch.where(moves, a, b) for a, b in pairs if a is not None))
            torch.foreach.add_(steps, [moves.long()] * len(steps))
        else:
            torch.foreach.add_(steps, 1)
        self.map.scatter(self.map.state(self.rule.momentum_key), new.momentum)
        if (key := self.rule.second_moment_key) and new.second_moment is not None:
            self.map.store_own(key, new.second_moment)

    def _plan(self) -> Plan:
        group, dtype, device = self.group, self.map.dtype, self.like.device
        if self.rule.is_spectral:
            if not (self.capturable and self._max_lr):
                rates = [abs(float(group.get(key, 0))) for key in ("lr", "initial_lr", "max_lr")]
                self._max_lr = max(self._max_lr, LEAST_PLANNED_LR, *rates)
            if self.map.metric.whitened is EUCLIDEAN:
                dtype = fastest_dtype(dtype, device, self._entries)
            plan = Plan(dtype, roundoff(dtype, device), self._max_lr)
            rough = plan.roundoff if self.map.is_frame else 0.0  # the sphere projects exactly
            plan = plan._replace(noise=max(2.5 * rough, self._stored_noise))
        else:
            plan = Plan(dtype, roundoff(dtype, device), q=group.get("q", DEFAULT_Q))
        if not self.map.is_frame:
            return plan
        plan = plan._replace(
            iterations=group.get("iterations"),
            subspace=self.map.manifold.subspace,
            euclidean_gradient=group.get("gradient") == "euclidean",
        )
        plan = with_curve(plan, self.map.dtype)
        if self.capturable and plan.corrections is None:
            raise ValueError(
                "a capturable step must be short: it needs iterations=None and q of at most 0.7, "
                "or for the Muon pair an lr of at most 0.8"
            )
        return plan

    def _precision(self) -> AbstractContextManager[Any]:
        is_exact = self.has_overlap or self.plan.corrections is None
        return (full_precision if is_exact else without_autocast)(self.like.device)

    def _reads_at_once(self) -> bool:
        return reads_freely(self.like) and not self.capturable

    def _is_off(self, error: Tensor | float) -> bool:
        worst = largest(error) if isinstance(error, Tensor) else error
        return not worst <= 2.5 * tolerance(self.like)


def _bounded(x: Tensor) -> Tensor:
    """No entry of a feasible point is affected, and none of a far one can then overflow."""
    if x.is_complex():
        return torch.complex(_bounded(x.real), _bounded(x.imag))
    return x.clamp(-2, 2)


def _fused_update(step: Step, y: Tensor, g: Tensor, state: State, rates: Rates) -> Update:
    """Take a step that goes row by row in place, in one pass over memory."""

    def rows(batch: Tensor) -> Tensor:
        # Detached, so that one kernel serves parameters and views alike.
        return batch.detach().reshape(-1, batch.shape[-1]).contiguous()

    steps = rows(rates.step.expand(*y.shape[:-1], 1))
    flat, own = rows(y), [rows(tensor) for tensor in state if tensor is not None]
    fusion.run_fused(_update_rows_, step, flat, rows(g), own, rates._replace(step=steps))
    return Update(flat.view(y.shape), State(*(t.view(*y.shape[:-1], -1) for t in own)))


def _update_rows_(step: Step, y: Tensor, g: Tensor, state: list[Tensor], rates: Rates) -> None:
    update = step(y, g, State(*state), rates, Plan(y.dtype, 0.0))
    for old, new in zip([y, *state], [update.point, *update.state], strict=False):
        old.copy_(new)  # type: ignore[arg-type]


def _stamp(param: Tensor) -> tuple[int, int]:
    return getattr(param, "_version", 0), param.data_ptr()


def _is_stamped(part: Part) -> bool:
    return part.stamp == _stamp(part.param)
