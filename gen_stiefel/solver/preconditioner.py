"""The map from a gradient to a first guess at the step, which L-BFGS then corrects."""

import math

from torch import Tensor

from gen_stiefel.solver.loss import Function, like_points
from gen_stiefel.solver.modes import Modes
from gen_stiefel.solver.objective import Iterate, Objective

_WORTHWHILE = 30  # the factor in a curvature that pays for a restart, and for finding the modes


class Preconditioner:
    """The user's own, or else S⁻¹. That also evens out the modes, once they prove to be uneven."""

    def __init__(self, objective: Objective, function: Function | None) -> None:
        self._objective, self._function = objective, function
        self._unit = 0.0  # a factor is free, and this one keeps the lengths of steps in range
        self._softest: dict[int, Tensor] = {}  # for each uneven point

    def __call__(self, at: Iterate) -> tuple[Tensor, float]:
        """Return Pg, and the gradient's norm under P."""
        vector = self._users(self._function, at) if self._function else self._own(at)
        square = vector.dot(at.gradient).item()
        if self._function and not 0 <= square < math.inf:
            raise ValueError("the preconditioner must be finite and positive definite, and is not")
        return vector, math.sqrt(abs(square))

    def adapt(self, at: Iterate) -> Iterate | None:
        """Look for modes far softer than was known. If there are any, return where to restart."""
        if self._function:
            return None
        objective, positions = self._objective, list(at.positions)
        uneven = {
            index: modes
            for index, modes in enumerate(objective.modes(at))
            if modes and self._would_gain(index, modes, softest=at.gradient.new_zeros(()))
        }
        products, has_changed = objective.hessian_products(at) if uneven else [], False
        for index, modes in uneven.items():
            softest = modes.softest(products[index])
            if self._would_gain(index, modes, softest):
                self._softest[index] = softest.minimum(self._softest.get(index, softest))
                positions[index], has_changed = modes.aligned(), True
        return objective.evaluate(positions) if has_changed else None

    def _would_gain(self, index: int, modes: Modes, softest: Tensor) -> bool:
        before = modes.curvatures(self._softest[index]) if index in self._softest else 1
        return bool((_WORTHWHILE * modes.curvatures(softest) < before).any())

    def _own(self, at: Iterate) -> Tensor:
        objective = self._objective
        vector = objective.riemannian_gradient(at)
        if not self._softest:
            return vector
        parts = [u for *_, u in objective.parts(at, vector)]
        for index, modes in enumerate(objective.modes(at)):
            if modes and index in self._softest:
                parts[index] = modes.evened(parts[index], self._softest[index])
        return objective.flatten(parts)

    def _users(self, function: Function, at: Iterate) -> Tensor:
        objective = self._objective
        gradients = [s.covector_out(g).clone() for s, _, g in objective.parts(at, at.gradient)]
        steps = like_points(function(*gradients), objective.loss.points, "the preconditioner")
        parts = zip(objective.spaces, steps, strict=True)
        vector = objective.flatten([space.vector_in(u) for space, u in parts])
        self._unit = self._unit or vector.abs().max().item()
        return vector / (self._unit or 1.0)
