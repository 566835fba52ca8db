"""Seeded points, tangents and overlaps. They leave torch's global generator as it was."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from gen_stiefel._geoopt import Manifold


def noise(shape: Sequence[int], dtype: torch.dtype, seed: int) -> Tensor:
    return torch.randn(*shape, dtype=dtype, generator=torch.Generator().manual_seed(seed))


def point(manifold: Manifold, shape: Sequence[int], dtype: torch.dtype, seed: int) -> Tensor:
    """Draw from the manifold's own `random` or, if it has none, project noise."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        try:
            x: Tensor = manifold.random(*shape, dtype=dtype)
        except NotImplementedError:
            x = manifold.projx(torch.randn(*shape, dtype=dtype))
    return x.detach()


def unit_tangent(manifold: Manifold, x: Tensor, seed: int) -> Tensor:
    """Return a tangent of length 1 at each point, or zero where there is no other."""
    ambient = noise(x.shape, x.dtype, seed).to(x.device)
    u = manifold.proju(x, manifold.proju(x, ambient))
    length, scale = (manifold.inner(x, v, keepdim=True).abs().sqrt() for v in (u, ambient))
    is_rounding = length <= 100 * torch.finfo(x.dtype).eps * scale
    return torch.where(is_rounding, 0, u / length)


def positive_definite(n: int, condition: float, dtype: torch.dtype, seed: int) -> Tensor:
    """Return a matrix with random eigenvectors, and eigenvalues spread evenly in logarithm."""
    basis = torch.linalg.qr(noise((n, n), torch.promote_types(dtype, torch.float64), seed)).Q
    matrix: Tensor = (basis * spectrum(n, condition)) @ basis.mH
    return ((matrix + matrix.mH) / 2).to(dtype)


def spectrum(n: int, condition: float) -> Tensor:
    """Return n numbers around 1, whose extremes have the ratio `condition`."""
    half = math.log10(condition) / 2
    return torch.logspace(-half, half, n, dtype=torch.float64)
