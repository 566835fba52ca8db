"""Measuring XᴴSX − I, and getting back to the manifold from near or far."""

import torch
from torch import Tensor

from gen_stiefel.geometry.overlap import IDENTITY, Overlap
from gen_stiefel.geometry.precision import needs_grad
from gen_stiefel.geometry.probes import probes
from gen_stiefel.geometry.products import identity_like, matmul, minus_identity
from gen_stiefel.geometry.spectral import hermitian_function

FAR = 0.1  # more drift than rounding explains
_PROBE_ABOVE = 32  # columns; a smaller Gram matrix costs no more than its probes
_GRAM_CONDITION_LIMIT = 100


def tolerance(dtype: torch.dtype) -> float:
    """The error that is left alone: above rounding, and well below what we promise."""
    return 2e-6 if dtype.to_real() == torch.float32 else 1e-13


def error(x: Tensor, overlap: Overlap) -> Tensor:
    """Return max|XᴴSX − I| for each point, shaped (..., 1, 1)."""
    return minus_identity(overlap.gram(x)).abs().amax((-2, -1), keepdim=True)


def drift(x: Tensor, overlap: Overlap) -> Tensor:
    """Estimate `error` in O(np), from the action of XᴴSX − I on eight fixed directions."""
    x = x.detach()
    if x.shape[-1] <= _PROBE_ABOVE:
        return error(x, overlap)
    z = probes(x.shape[-1], x.dtype, x.device)
    return overlap.cross(x, matmul(x, z)).sub_(z).abs().amax((-2, -1), keepdim=True)


def cholesky_qr(x: Tensor, overlap: Overlap) -> Tensor:
    """Return the Q of X = QT, with QᴴSQ = I and T upper triangular with a positive diagonal."""
    upper = torch.linalg.cholesky_ex(overlap.gram(x), upper=True).L
    inverse = torch.linalg.solve_triangular(upper, identity_like(upper), upper=True)
    return matmul(x, minus_identity(inverse)).add_(x)


def restore(x: Tensor, overlap: Overlap, measured: Tensor | None = None) -> Tensor:
    """Remove the error that rounding has gathered in `x`, whose `drift` may be known already.

    The CPU corrects only the points that need it. Asking would stall a GPU, so it corrects all.
    """
    if not x.is_cpu:
        return cholesky_qr(x, overlap)
    measured = drift(x, overlap) if measured is None else measured
    # Under autograd the correction always counts: nearby inputs would receive it.
    drifted = measured > (-1.0 if needs_grad(x) else tolerance(x.dtype))
    if not drifted.any():
        return x
    if (measured > FAR).any():
        return torch.where(drifted, nearest(x.nan_to_num(0, 0, 0), overlap), x)
    return torch.where(drifted, cholesky_qr(x, overlap), x)


def nearest(x: Tensor, overlap: Overlap) -> Tensor:
    """Return the feasible point nearest to `x` in the metric of S: X(XᴴSX)^(−1/2).

    A feasible point comes back bit for bit. Without full rank, one of the nearest points does.
    """
    feasible = error(x.detach(), overlap) <= (-1.0 if needs_grad(x) else tolerance(x.dtype))
    if feasible.all():
        return x.clone()
    if not x.isfinite().all():
        raise ValueError("cannot project a tensor with non-finite entries")
    q = overlap.whiten(x)
    # The answer does not depend on scale, and this keeps the Gram matrix in range.
    size = q.detach().abs().amax((-2, -1), keepdim=True)
    q = _polar_factor(q / size.masked_fill(size == 0, 1), overlap.whitened)
    return torch.where(feasible, x, overlap.unwhiten(cholesky_qr(q, overlap.whitened)))


def _polar_factor(x: Tensor, overlap: Overlap) -> Tensor:
    gram = overlap.gram(x)
    spectrum = torch.linalg.eigvalsh(gram.detach()).unsqueeze(-1)
    lowest, highest = spectrum[..., :1, :], spectrum[..., -1:, :]
    if (lowest * _GRAM_CONDITION_LIMIT > highest).all():
        return matmul(x, hermitian_function(gram / highest, torch.rsqrt) * highest.rsqrt())
    # The Gram matrix squares the condition number. Householder's QR does not, and it completes
    # the basis where rank is missing.
    basis = torch.linalg.qr(x).Q
    if overlap is not IDENTITY:
        basis = cholesky_qr(cholesky_qr(basis, overlap), overlap)
    left, _, right = torch.linalg.svd(overlap.cross(basis, x))
    return matmul(basis, left @ right)
