"""Measuring XᴴSX − I, and getting back to the manifold from near or far."""

import warnings

import torch
from torch import Tensor

from gen_stiefel.geometry.overlap import IDENTITY, Overlap
from gen_stiefel.geometry.per_point import largest
from gen_stiefel.geometry.precision import needs_grad
from gen_stiefel.geometry.probes import probes
from gen_stiefel.geometry.products import add_product, identity_like, matmul, minus_identity
from gen_stiefel.geometry.spectral import hermitian_function

_FAR = 0.1  # more drift than rounding explains
_PROBE_ABOVE = 32  # columns; a smaller Gram matrix costs no more than its probes
_GRAM_CONDITION_LIMIT = 100


def tolerated(x: Tensor) -> float:
    """Return the error that is left alone: above rounding, and well below what we promise."""
    return 2e-6 if x.dtype.to_real() == torch.float32 else 1e-13


def unless(is_sound: Tensor, x: Tensor, corrected: Tensor) -> Tensor:
    """Return `corrected`, but with the very bits of `x` where that is sound already.

    A line search needs a zero step to change nothing. The gradient is always the correction's,
    because nearby points do receive it.
    """
    if needs_grad(corrected):
        x = x.detach() + (corrected - corrected.detach())
    return torch.where(is_sound, x, corrected)


def _has_long_sums(x: Tensor) -> bool:
    # BLAS adds up a thin product in one run, and a wide one in blocks. In float32, rounding then
    # grows with the run's length when the entries are alike, as in a smooth eigenvector.
    n, p = x.shape[-2:]
    return x.is_cpu and x.dtype.to_real() == torch.float32 and n > (256 if p <= 16 else 2**14)


def error(x: Tensor, overlap: Overlap) -> Tensor:
    """Return max|XᴴSX − I| for each point, shaped (..., 1, 1)."""
    gram = overlap.gram(x, precise=_has_long_sums(x))
    return minus_identity(gram).abs().amax((-2, -1), keepdim=True)


def drift(x: Tensor, overlap: Overlap) -> Tensor:
    """Estimate `error` in O(np), from the action of XᴴSX − I on eight fixed directions."""
    x = x.detach()
    if x.shape[-1] <= _PROBE_ABOVE or _has_long_sums(x):
        return error(x, overlap)
    z = probes(x.shape[-1], x.dtype, x.device)
    return overlap.cross(x, matmul(x, z)).sub_(z).abs().amax((-2, -1), keepdim=True)


def cholesky_qr(x: Tensor, overlap: Overlap) -> Tensor:
    """Return the Q of X = QT, with QᴴSQ = I and T upper triangular with a positive diagonal."""
    # Any error in this Gram matrix ends up in the point, so precision is spent more freely.
    gram = overlap.gram(x, precise=_has_long_sums(x) or (x.is_cpu and x.shape[-1] < 128))
    upper = torch.linalg.cholesky_ex(gram, upper=True).L
    inverse = torch.linalg.solve_triangular(upper, identity_like(upper), upper=True)
    return add_product(x, x, minus_identity(inverse).to(x.dtype))


def q_factor(x: Tensor, overlap: Overlap) -> Tensor:
    """Return `cholesky_qr`, repeated if rounding calls for it. A feasible point is left alone."""
    feasible = error(x.detach(), overlap) <= tolerated(x)
    return unless(feasible, x, restore(cholesky_qr(x, overlap), overlap))


def restore(x: Tensor, overlap: Overlap) -> Tensor:
    """Remove the error that rounding has gathered in `x`.

    The CPU corrects only the points that need it. Asking would stall a GPU, so it corrects all.
    """
    if not x.is_cpu or not x.numel():
        return cholesky_qr(x, overlap)
    measured = drift(x, overlap)
    if largest(measured) <= tolerated(x) and not needs_grad(x):
        return x
    is_left = ~(measured > tolerated(x))  # NaN too: it must show, not be mended
    if not (measured > _FAR).any():
        corrected = cholesky_qr(x, overlap)
        return unless(is_left, x, corrected) if is_left.any() else corrected
    warnings.warn(
        "a step strayed far from the manifold, and was moved to the nearest feasible point. Call "
        "gen_stiefel.project_ after loading, averaging or resetting weights.",
        RuntimeWarning,
        stacklevel=2,
    )
    return unless(is_left, x, nearest(x.nan_to_num(0, 0, 0), overlap))


def nearest(x: Tensor, overlap: Overlap) -> Tensor:
    """Return the feasible point nearest to `x` in the metric of S: X(XᴴSX)^(−1/2).

    A feasible point comes back bit for bit. Without full rank, one of the nearest points does.
    """
    feasible = error(x.detach(), overlap) <= tolerated(x)
    if feasible.all() and not needs_grad(x):
        return x.clone()
    if not x.isfinite().all():
        raise ValueError("cannot project a tensor with non-finite entries")
    q = overlap.whiten(x)
    # The answer does not depend on scale, and this keeps the Gram matrix in range.
    size = q.detach().abs().amax((-2, -1), keepdim=True)
    q = _polar_factor(q / size.masked_fill(size == 0, 1), overlap.whitened)
    return unless(feasible, x, overlap.unwhiten(cholesky_qr(q, overlap.whitened)))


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
