"""A frame's gradient, seen one mode at a time.

The constraint holds a frame with the force SXΛ, where Λ = sym(XᴴG) are the Lagrange multipliers.
Their eigenvectors are the frame's modes: for a trace, the Ritz vectors. The forces on the modes may
differ by many orders, as in the PCA of raw data, and one norm over all of them sees only the
strongest. So each mode is judged, and if need be stepped, on its own scale.
"""

import math

import torch
from torch import Tensor

from gen_stiefel.solver.spaces import FrameSpace, Position

NEGLIGIBLE = 100 * torch.finfo(torch.float64).eps  # a share that not even LAPACK tells from zero
_AUDIBLE = 1e-3  # less than this share may be left over from a subtraction


class Modes:
    """Values for each mode are shaped (..., 1, p)."""

    def __init__(self, space: FrameSpace, at: Position, multipliers: Tensor) -> None:
        self._space, self._at, self._multipliers = space, at, multipliers
        values, basis = torch.linalg.eigh(multipliers)
        self._basis: Tensor = basis
        self._forces: Tensor = values.abs().unsqueeze(-2)

    def separated(self, g: Tensor) -> Tensor:
        """Return a covector with one column for each mode, and the user's rows."""
        return self._space.unwhitened(self._columns(g))

    def response(self, hessian_product: Tensor) -> Tensor:
        """Return the same, with zeros for a mode that a stronger one's response drowns."""
        columns = self._columns(hessian_product)
        is_heard = self._norms(columns) > _AUDIBLE * self._norms(hessian_product @ self._basis)
        return self._space.unwhitened(columns) * is_heard

    def are_unbalanced(self, tangent: Tensor, whole: Tensor, rtol: float) -> Tensor:
        """Whether each mode's share of the tangent gradient exceeds `rtol` of its own force.

        A mode on which the whole gradient vanishes, as beyond the rank of the data, does not.
        """
        weights = self._basis.abs()
        terms = (weights * (self._multipliers.abs() @ weights)).sum(-2, keepdim=True)
        certain = (self._forces - 10 * torch.finfo(terms.dtype).eps * terms).clamp_min(0)
        pulls = (whole @ self._basis).abs()
        is_pulled = (pulls > NEGLIGIBLE * pulls.amax(-1, keepdim=True)).any(-2, keepdim=True)
        return is_pulled & (self._norms(self._columns(tangent)) > rtol * certain)

    def softest(self, hessian_product: Tensor) -> Tensor:
        """Estimate the loss's own curvature along the softest mode, from a random unit move."""
        norms = self._norms(self._columns(hessian_product))
        return norms.amin(-1, keepdim=True) * math.sqrt(norms.shape[-1])

    def curvatures(self, softest: Tensor) -> Tensor:
        """Return each mode's curvature, over the largest. The constraint adds U ↦ −SUΛ to it."""
        curvatures = self._forces.maximum(softest)
        shares = curvatures / curvatures.amax(-1, keepdim=True)
        return torch.where(shares > 0, shares, 1)

    def evened(self, u: Tensor, softest: Tensor) -> Tensor:
        """Divide a tangent vector by the curvatures: Newton's step, if the loss is linear."""
        at, basis, curvatures = self._at, self._basis, self.curvatures(softest)
        u = u @ basis
        along = at.sxh @ u
        u = (u - at.x @ along) / curvatures
        if not self._space.subspace:
            rotation = basis.mH @ along
            u += at.x @ (basis @ ((rotation - rotation.mH) / (curvatures + curvatures.mT)))
        return u @ basis.mH

    def aligned(self) -> Position:
        """Make a subspace's columns its modes, so that a strong one's rounding spares the rest."""
        return self._space.retract(self._at.x @ self._basis) if self._space.subspace else self._at

    def _columns(self, g: Tensor) -> Tensor:
        """What lies along a stronger mode is left out: it is counted with that one."""
        at, basis = self._at, self._basis
        g = g @ basis
        along, is_stronger = basis.mH @ (at.xh @ g), self._forces.mT > self._forces
        if g.shape[-2] == g.shape[-1]:  # a square frame only rotates, and this leaves no rounding
            return at.sx @ (basis @ ((along - along.mH) / 2 * ~is_stronger))
        return g - at.sx @ (basis @ (along * is_stronger))

    def _norms(self, g: Tensor) -> Tensor:
        sizes = g.abs().amax(-2, keepdim=True)
        g = g / torch.where(sizes > 0, sizes, 1)  # a weak mode's squares would underflow
        return sizes * (g.conj() * self._space.metric.solve(g)).sum(-2, keepdim=True).abs().sqrt()
