"""Measuring E = XᴴSX − I, and getting back to the manifold from near or far."""

import warnings

import torch
from torch import Tensor

from gen_stiefel.backend.device import largest
from gen_stiefel.backend.precision import convert_like, is_double, needs_grad, widen
from gen_stiefel.backend.products import add_product, identity_like, matmul, minus_identity, probes
from gen_stiefel.geometry.metric import EUCLIDEAN, Metric
from gen_stiefel.geometry.spectral import (
    inverse_root,
    inverse_root_near_identity,
    unitary_factor,
    with_derivatives_of,
)

FAR = 0.1  # more than rounding explains
_MOST_CORRECTIONS = 10
_GRAM_CONDITION_LIMIT = 100


def tolerance(x: Tensor) -> float:
    """Return the error that is left alone: above rounding, and well below what we promise."""
    return 1e-13 if is_double(x.dtype) else 2e-6


def keep_where(is_sound: Tensor, x: Tensor, corrected: Tensor) -> Tensor:
    """Return `corrected`, but with the very bits of `x` where that is sound already.

    A line search needs a zero step to change nothing. The gradient is always the correction's,
    because nearby points do receive it.
    """
    if needs_grad(corrected):
        x = with_derivatives_of(corrected, x)
    return torch.where(is_sound, x, corrected)


def error(x: Tensor, metric: Metric) -> Tensor:
    """Return max|E| for each point, shaped (..., 1, 1)."""
    return _largest_entry(minus_identity(metric.gram(x, precise=True)))


def drift(x: Tensor, metric: Metric) -> Tensor:
    """Estimate `error` in O(np), from the action of E on a few fixed directions."""
    x = x.detach()
    z = probes(x.shape[-1], x.dtype, x.device)
    if x.shape[-1] <= 4 * z.shape[-1]:  # then the estimate would save nothing
        return error(x, metric)
    return _largest_entry(metric.cross(x, matmul(x, z)) - z)


def restore(x: Tensor, metric: Metric, *, triangular: bool = False, warn: bool = True) -> Tensor:
    """Remove the error that has gathered in `x`, however much. This reads values.

    If `triangular`, it goes to the Q of X = QT, and not to the nearest point.
    """
    for _ in range(_MOST_CORRECTIONS):
        errors = drift(x, metric)
        worst = largest(errors)
        if worst <= tolerance(x):
            break
        if not worst <= FAR and not (triangular and worst < 1):
            return _bring_back(x, errors, metric, warn)
        excess = minus_identity(metric.gram(x, precise=True))
        excess = excess / norm_above(excess.detach()).clamp_min(1)
        if triangular:
            excess = excess.triu() + excess.triu(1)
        x = keep_where(errors <= tolerance(x), x, add_product(x, x, excess, -0.5))
        if 36 * worst**2 <= tolerance(x):  # Newton's step has squared it
            break
    if needs_grad(x):  # nearby points get as many corrections as they need, even if x gets none
        root = inverse_root_near_identity(metric.gram(x, precise=True))
        return with_derivatives_of(matmul(x, root), x)
    return x


def norm_above(hermitian: Tensor) -> Tensor:
    """Return the largest row sum, which is at least the spectral norm."""
    return hermitian.abs().sum(-1, keepdim=True).amax(-2, keepdim=True)


def _bring_back(x: Tensor, errors: Tensor, metric: Metric, warn: bool) -> Tensor:
    # NaN must show, not be mended.
    is_finite = x.resolve_conj().isfinite().all((-2, -1), keepdim=True)
    if warn and largest(is_finite & ~(errors <= FAR)):
        warn_of_far_point()
    return keep_where(~is_finite, x, nearest(x.nan_to_num(0, 0, 0), metric))


def warn_of_far_point() -> None:
    warnings.warn(
        "a step strayed far from the manifold, and was moved to the nearest feasible point. Call "
        "gen_stiefel.project_ after loading, averaging or resetting weights.",
        RuntimeWarning,
        stacklevel=2,
    )


def q_factor(x: Tensor, metric: Metric) -> Tensor:
    """Return the Q of X = QT, with T upper triangular. A feasible point is left alone."""
    feasible = error(x.detach(), metric) <= tolerance(x)
    return keep_where(feasible, x, restore(_cholesky_qr(x, metric), metric, triangular=True))


def nearest(x: Tensor, metric: Metric) -> Tensor:
    """Return the feasible point nearest to `x` in the metric of S: X(XᴴSX)^(−1/2).

    A feasible point comes back bit for bit. Without full rank, one of the nearest points does.
    """
    feasible = error(x.detach(), metric) <= tolerance(x)
    if not largest(~feasible) and not needs_grad(x):
        return x.clone()
    if largest(~x.resolve_conj().isfinite()):
        raise ValueError("cannot project a tensor with non-finite entries")
    q = metric.whiten(x)
    # The answer does not depend on scale, and this keeps the Gram matrix in range.
    size = _largest_entry(q.detach())
    q = _polar_factor(q / size.masked_fill(size == 0, 1), metric.whitened)
    return keep_where(feasible, x, metric.unwhiten(_cholesky_qr(q, metric.whitened)))


def _polar_factor(x: Tensor, metric: Metric) -> Tensor:
    gram = widen(metric.gram(x))
    spectrum = torch.linalg.eigvalsh(gram.detach()).unsqueeze(-1)
    lowest, highest = spectrum[..., :1, :], spectrum[..., -1:, :]
    if not largest(lowest * _GRAM_CONDITION_LIMIT <= highest):
        return matmul(x, convert_like(inverse_root(gram), x))
    # The Gram matrix squares the condition number. Householder's QR does not, and it completes
    # the basis where rank is missing.
    basis = convert_like(torch.linalg.qr(widen(x)).Q, x)
    if metric is not EUCLIDEAN:
        basis = _cholesky_qr(_cholesky_qr(basis, metric), metric)
    return matmul(basis, convert_like(unitary_factor(widen(metric.cross(basis, x))), x))


def _cholesky_qr(x: Tensor, metric: Metric) -> Tensor:
    """Return XT⁻¹, where XᴴSX = TᴴT. A point with too little rank for that is left as it is."""
    upper, failure = torch.linalg.cholesky_ex(widen(metric.gram(x, precise=True)), upper=True)
    upper = torch.where(failure[..., None, None] == 0, upper, identity_like(upper))
    inverse = torch.linalg.solve_triangular(upper, identity_like(upper), upper=True)
    return add_product(x, x, convert_like(minus_identity(inverse), x))


def _largest_entry(matrices: Tensor) -> Tensor:
    return matrices.abs().amax((-2, -1), keepdim=True)
