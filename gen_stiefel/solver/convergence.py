"""The two things that convergence needs: points that have settled, and no gradient left."""

import math

import torch
from torch import Tensor

from gen_stiefel.solver.objective import Iterate, Objective

_PATIENCE = 30  # steps that lower neither the loss nor the gradient, and a quarter of the others
_PROBES = 4  # one alone would by chance leave some entries of the gradient as they were


class Trail:
    """The records that the loss and the gradient's norm have set since a start."""

    def __init__(self, value: float, norm: float, eps: float) -> None:
        self._lowest_value, self._eps = value, eps
        self._norms = [(norm, -math.inf)]  # each with the path until then
        self._path, self._steps, self._last_record = 0.0, 0, 0

    def extend(self, value: float, norm: float, reach: float) -> None:
        self._path += reach
        self._steps += 1
        if value < self._lowest_value - self._eps * abs(self._lowest_value):
            self._lowest_value, self._last_record = value, self._steps
        if norm < self._norms[-1][0]:
            self._norms.append((norm, self._path))
            self._last_record = self._steps

    def is_idle(self) -> bool:
        return self._steps >= 1.25 * self._last_record + _PATIENCE

    def last_move(self) -> float:
        """Return how far the points moved while the gradient fell by its last factor of ten.

        This measures the error where the gradient cannot, since a small gradient may only mean a
        flat loss. It is infinite if the gradient has yet to fall that far.
        """
        lowest, since = self._norms[-1]
        for norm, path in reversed(self._norms):
            if norm > 10 * lowest:
                break
            since = path
        return self._path - since


def is_stationary(objective: Objective, at: Iterate, rtol: float, *, to_rounding: bool) -> bool:
    """Whether each mode of each frame has a gradient below `rtol` of its own force.

    A free number has no such force, so its gradient must be less than a move of `rtol` causes.
    With `to_rounding`, any entry passes that is less than a move in the last digits causes. Entries
    are judged one by one, so that a stiff one cannot excuse the others.
    """
    # The probes go much further than this, so the noise of evaluating the loss excuses nothing.
    move = objective.probe**2 if to_rounding else rtol
    all_modes, excesses = objective.modes(at), []
    for index, (*_, g) in enumerate(objective.parts(at, at.gradient)):
        if not (modes := all_modes[index]):
            excesses.append(g.reshape(1, 1, -1).abs())
            continue
        whole = at.euclidean[index] / objective.unit
        unbalanced = modes.are_unbalanced(g, whole, max(move, rtol))
        if unbalanced.any() and not to_rounding:
            return False
        # In an exact fit the force is rounding too, and only the whole gradient shows that.
        either = [modes.separated(g), modes.separated(whole)]
        excesses.append(torch.stack(either).abs() * unbalanced)
    for seed in range(_PROBES):
        if all(map(_is_explained, excesses)):
            break
        products = objective.hessian_products(at, seed)
        for modes, excess, product in zip(all_modes, excesses, products, strict=True):
            caused = move * (modes.response(product) if modes else product.ravel()).abs()
            excess.masked_fill_(excess <= caused, 0)
    return all(map(_is_explained, excesses))


def _is_explained(excess: Tensor) -> bool:
    """Whether each column of (alternatives, ..., rows, columns) is zero in some alternative."""
    return bool((excess == 0).all(-2).any(0).all())
