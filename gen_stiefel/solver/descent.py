"""Riemannian L-BFGS, one step at a time, and what it tries before it gives up."""

import math

from gen_stiefel.solver.convergence import Trail, is_stationary
from gen_stiefel.solver.curvature import InverseHessian
from gen_stiefel.solver.line_search import search_line
from gen_stiefel.solver.modes import NEGLIGIBLE
from gen_stiefel.solver.objective import Iterate, Objective
from gen_stiefel.solver.preconditioner import Preconditioner
from gen_stiefel.solver.solution import Reason, Solution
from gen_stiefel.solver.spaces import FrameSpace, norm


class Descent:
    """The present iterate, and what has been learned on the way to it."""

    def __init__(
        self, objective: Objective, preconditioner: Preconditioner, memory: int, rtol: float | None
    ) -> None:
        # A gradient of `rtol` hides a saddle between two modes that are a few `rtol` apart, so
        # single precision is taken close to its rounding.
        usual, settled = (1e-8, 1e-4) if objective.eps < 1e-8 else (1e-6, 1e-2)
        self.rtol = usual if rtol is None else rtol
        self._settled = max(math.sqrt(self.rtol), settled)  # the longest last move that converges
        self._objective, self._preconditioner = objective, preconditioner
        self.steps, self._next_review, self._was_nudged = 0, 16, False
        start = objective.start()
        self._hessian = InverseHessian(memory, start.gradient)
        self._restart(start)

    def _restart(self, start: Iterate) -> None:
        self.here, self._last_reach = start, 1.0
        self._steepest, self._norm = self._preconditioner(start)
        self._trail = Trail(start.value, self._norm, self._objective.eps)
        self._hessian.forget()

    def gradient_norm(self) -> float:
        here, size = self.here, self._norm
        if self._steepest is not here.gradient:
            size = abs(self._objective.riemannian_gradient(here).dot(here.gradient).item()) ** 0.5
        return size * self._objective.unit

    def solution(self, reason: Reason | None = None) -> Solution:
        objective, tangent = self._objective, self.gradient_norm()
        normal = math.hypot(*map(norm, objective.multipliers(self.here))) * objective.unit
        whole = math.hypot(tangent, normal)
        share = tangent / whole if whole else 1.0  # 0/0 may be an underflow, and proves nothing
        evaluations = objective.loss.evaluations
        return Solution(self.here.value, tangent, share, self.steps, evaluations, reason)

    def meets_tolerance(self) -> bool:
        return (
            self.rtol > 0
            and self._trail.last_move() <= self._settled
            and self.solution().relative_gradient_norm < self.rtol
            and is_stationary(self._objective, self.here, self.rtol, to_rounding=False)
        )

    def step(self) -> Reason | None:
        """Take a step, or say why there is none to take."""
        if self._last_reach < 10 * self._objective.eps and self._meets_rounding():
            return "rounding"
        if not self.steps and self._is_special():
            self._nudge()
        if self.steps == self._next_review:
            self._next_review *= 4
            self._adapt()
        if not self._trail.is_idle():
            if self._advance():
                return None
            if self._hessian.pairs:
                self._hessian.forget()
                if self._advance():
                    return None
        self._objective.write(self.here.positions)
        if self._meets_rounding():
            return "rounding"
        if (self._trail.last_move() == math.inf and self._nudge()) or self._adapt():
            return self.step()
        return "stalled"

    def _advance(self) -> bool:
        origin, steepest, hessian = self.here, self._steepest, self._hessian
        direction = self._objective.direction(origin, hessian.descent(origin.gradient, steepest))
        if not 0 < direction.reach < math.inf:
            return False
        length = 1.0 if hessian.pairs else self._last_reach / direction.reach
        found = search_line(self._objective, origin, direction, length)
        if not found:
            return False
        length, _, self.here = found
        self._steepest, self._norm = self._preconditioner(self.here)
        change = self.here.gradient - origin.gradient
        hessian.learn(
            direction.flat if length == 1 else direction.flat * length,
            change,
            change if steepest is origin.gradient else self._steepest - steepest,
        )
        self._last_reach = length * direction.reach
        self._trail.extend(self.here.value, self._norm, self._last_reach)
        self.steps += 1
        return True

    def _meets_rounding(self) -> bool:
        last_move = self._trail.last_move()
        if last_move == math.inf and self._was_nudged:  # is the loss constant on the manifold?
            return self.solution().relative_gradient_norm < NEGLIGIBLE
        return last_move <= self._settled and is_stationary(
            self._objective, self.here, self.rtol, to_rounding=True
        )

    def _adapt(self) -> bool:
        if start := self._preconditioner.adapt(self.here):
            self._restart(start)
        return start is not None

    def _is_special(self) -> bool:
        """Whether the points are stationary, or have zeros that a symmetry may preserve."""
        parts = zip(self._objective.spaces, self.here.positions, strict=True)
        return self.solution().relative_gradient_norm < self._objective.probe**2 or any(
            isinstance(space, FrameSpace) and not at.x.all() for space, at in parts
        )

    def _nudge(self) -> bool:
        """Move a little, once, in case the start is a saddle or leads to one."""
        if self._was_nudged:
            return False
        self._was_nudged, near = True, self._objective.shake(self.here, self._objective.probe)
        if math.isfinite(near.value) and near.gradient.isfinite().all():
            self._restart(near)
        return True
