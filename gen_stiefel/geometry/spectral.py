"""Functions of p×p matrices, differentiable at repeated singular values.

The derivatives of `eigh` and `svd` divide by gaps in the spectrum, and at a feasible point all of
those are zero. So a decomposition gives the value, and Newton's iteration, which is smooth, gives
the derivatives. Each pass beyond convergence doubles the order to which they are right.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from gen_stiefel.backend.device import largest
from gen_stiefel.backend.precision import convert_like, needs_grad, widen
from gen_stiefel.backend.products import identity_like, minus_identity

_PASSES_FOR_DERIVATIVES = 5  # right up to order 31
_LEAST_SINGULAR_VALUE = 1e-12  # over the largest; below this, rank is missing


def with_derivatives_of(smooth: Tensor, value: Tensor) -> Tensor:
    """Return the very bits of `value`, to be differentiated as `smooth` is."""
    return value.detach() + (smooth - smooth.detach())


def hermitian_function(matrix: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply `function` to the eigenvalues, in double precision. This is not for derivatives."""
    wide = widen(matrix)
    values, vectors = torch.linalg.eigh((wide + wide.mH) / 2)
    return convert_like((vectors * function(values).unsqueeze(-2)) @ vectors.mH, matrix)


def unitary_factor(square: Tensor) -> Tensor:
    """Return the U of square = UH, with H positive semidefinite, in double precision."""
    left, values, right = torch.linalg.svd(square.detach())
    unitary: Tensor = left @ right
    if not needs_grad(square):
        return unitary
    highest = values[..., :1].masked_fill(values[..., :1] == 0, 1)
    values = values / highest
    lift = (_LEAST_SINGULAR_VALUE - values).clamp_min(0)  # makes it invertible, and leaves U alone
    u = square / highest.unsqueeze(-1) + (left * lift.unsqueeze(-2)) @ right
    # The singular values lie in [1/condition, 1]. Centring them on 1 takes its root.
    condition = largest(1 / (values + lift))
    while condition > 1.001:
        centre = condition**0.5
        condition = (centre + 1 / centre) / 2
        u = _mean_with_inverse(u * centre) / condition
    for _ in range(3 + _PASSES_FOR_DERIVATIVES):
        u = _mean_with_inverse(u)
    return with_derivatives_of(u, unitary)


def inverse_root(gram: Tensor) -> Tensor:
    """Return G^(−1/2) for a well-conditioned positive definite G, in double precision."""
    if not needs_grad(gram):
        return hermitian_function(gram, torch.rsqrt)
    upper = torch.linalg.cholesky_ex((gram + gram.mH) / 2, upper=True).L
    root: Tensor = torch.linalg.solve_triangular(upper, unitary_factor(upper), upper=True)
    return root


def inverse_root_near_identity(gram: Tensor) -> Tensor:
    """Return G^(−1/2) in products alone, for a G within rounding of I."""
    root = identity_like(gram)
    for _ in range(_PASSES_FOR_DERIVATIVES):
        root = root - root @ minus_identity(root.mH @ gram @ root) / 2
    return root


def _mean_with_inverse(u: Tensor) -> Tensor:
    inverse: Tensor = torch.linalg.inv_ex(u).inverse
    return (u + inverse.mH) / 2
