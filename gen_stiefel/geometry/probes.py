"""Cheap estimates from a few fixed directions."""

from functools import lru_cache

import torch
from torch import Tensor

from gen_stiefel.geometry.factors import Dense, Diagonal, KroneckerProduct, Learnable
from gen_stiefel.geometry.overlap import IDENTITY, LinearMap, Overlap
from gen_stiefel.geometry.precision import widen

_PROBES = 8
_KRYLOV_BLOCKS = 16
_EXACT_CONDITION_UP_TO = 1024


@lru_cache(maxsize=256)
def probes(n: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return the same (n, 8) matrix every time, uniform in [−1, 1], sparing torch's generator."""
    with torch.inference_mode(False):
        generator = torch.Generator().manual_seed(0)
        uniform = torch.rand(_PROBES, n, generator=generator, dtype=torch.float32, device="cpu")
        return (2 * uniform - 1).to(device, dtype).mT


def is_invertible(form: Learnable, n: int) -> Tensor:
    """Whether a factor that began as the identity is still finite, and far from singular."""
    dtype = form.factors[0].dtype
    z = probes(n, dtype, form.factors[0].device)
    stretch = (form.whiten(z).norm() / z.norm()).clamp_min(1)
    shrink = form.unwhiten(z).norm() / z.norm()
    # A probe sees 1/√n of the worst direction.
    verdict: Tensor = stretch * shrink * n**0.5 < 0.1 / torch.finfo(dtype).eps
    return verdict


def condition_number(overlap: Overlap, n: int, like: Tensor) -> float:
    """Return cond(S). Beyond n = 1024, an unstructured S gets a close estimate from below."""
    if overlap is IDENTITY:
        return 1.0
    if isinstance(overlap, Diagonal):
        scales = overlap.factors[0].abs()
        return float(scales.max() / scales.min()) ** 2
    if isinstance(overlap, KroneckerProduct):
        channels, space = (
            condition_number(part, len(part.factors[0]), like)
            for part in (overlap.channels, overlap.space)
        )
        return channels * space
    if isinstance(overlap, Dense) and n <= _EXACT_CONDITION_UP_TO:
        return float(torch.linalg.cond(widen(overlap.factors[0]))) ** 2
    return _largest_eigenvalue(overlap.apply, n, like) * _largest_eigenvalue(overlap.solve, n, like)


def _largest_eigenvalue(hermitian_map: LinearMap, n: int, like: Tensor) -> float:
    if n <= _EXACT_CONDITION_UP_TO:
        basis = torch.eye(n, dtype=like.dtype, device=like.device)
    else:
        basis = block = torch.linalg.qr(probes(n, like.dtype, like.device)).Q
        for _ in range(_KRYLOV_BLOCKS - 1):
            basis = torch.linalg.qr(torch.cat([basis, hermitian_map(block)], -1)).Q
            block = basis[:, -_PROBES:]
    return float(torch.linalg.eigvalsh(basis.mH @ hermitian_map(basis))[-1])
