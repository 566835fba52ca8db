"""L-BFGS's estimate of the inverse Hessian, from the last few steps.

This is the compact form of Byrd, Nocedal and Schnabel, so its cost in calls does not grow with the
memory. With steps s and changes of gradient y as the rows of S and Y, T the upper triangle of SYᵀ,
D its diagonal, and P the preconditioner:

    a = T⁻¹Sg        b = T⁻ᵀ(Da + γYPYᵀa − γYPg)        Hg = γPg − γPYᵀa + Sᵀb

Only the products with S and YP need the device. The rest is small, and NumPy is quicker to call.

Old pairs are not transported. They stay in the ambient space, and only Hg is projected: the
difference is of second order, and transport would cost more than all the rest of a step.
"""

import numpy as np
import torch
from torch import Tensor


class InverseHessian:
    """The newest pair overwrites the oldest, and T⁻¹ is kept in the order of those rows."""

    def __init__(self, memory: int, gradient: Tensor) -> None:
        self._history = gradient.new_zeros(2 * memory, len(gradient))  # S, and then YP
        self._rows, self._columns = self._history.unbind(), self._history.T
        self._inverse_triangle, self._gram = np.zeros((2, memory, memory))  # T⁻¹ and YPYᵀ
        self._diagonal = np.zeros(memory)
        self._scale = 1.0  # γ
        self._tiny = torch.finfo(gradient.dtype).tiny
        self.memory, self.pairs = memory, 0

    def forget(self) -> None:
        self._inverse_triangle.fill(0)
        self.pairs = 0

    def learn(self, step: Tensor, change: Tensor, preconditioned_change: Tensor) -> None:
        """Take in s, y and Py, unless they show no positive curvature."""
        memory, inverse, row = self.memory, self._inverse_triangle, self.pairs % self.memory
        inverse[row] = 0  # T⁻¹ is triangular, so the oldest pair has only this to take with it
        self._rows[row].copy_(step)
        self._rows[memory + row].copy_(preconditioned_change)
        products = self._history.mv(change).tolist()
        curvature, size = products[row], products[memory + row]
        if not min(curvature, size) > self._tiny:
            return
        self._gram[row] = self._gram[:, row] = products[memory:]
        column = inverse.dot(products[:memory])
        column[row] = -1
        inverse[:, row] = column / -curvature
        self._diagonal[row], self._scale = curvature, curvature / size
        self.pairs += 1

    def descent(self, gradient: Tensor, preconditioned: Tensor) -> Tensor:
        """Return −Hg, given g and Pg."""
        if not self.pairs:
            return -preconditioned
        memory, inverse, scale = self.memory, self._inverse_triangle, self._scale
        products = np.array(self._history.mv(gradient).tolist())
        a = inverse.dot(products[:memory])
        minus_b = (scale * (products[memory:] - self._gram.dot(a)) - self._diagonal * a).dot(
            inverse
        )
        weights = torch.from_numpy(np.concatenate([minus_b, scale * a])).to(gradient)
        return preconditioned.addmv(self._columns, weights, beta=-scale)
