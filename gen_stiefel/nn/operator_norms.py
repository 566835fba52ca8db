"""Upper bounds on the 2-norms of matrices and convolutions, in double precision."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from gen_stiefel.backend.precision import widen

_ROUNDING = 1 + 1e-10  # covers that of the decompositions
_SAMPLES_PER_DEGREE = 16  # costs an image at most 1% of its norm
_ENTRIES_AT_ONCE = 2**22


def matrix_norm(matrices: Tensor) -> float:
    """Return the largest singular value in a batch."""
    return float(torch.linalg.svdvals(widen(matrices)).max()) * _ROUNDING


def convolution_norm(
    kernel: Tensor,
    stride: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    periods: Sequence[int],
) -> float:
    """Bound the norm of a circular convolution whose output has the sides `periods`.

    That is the largest singular value of the kernel's response K(ω), over the image's frequencies
    (Sedghi, Gupta and Long, 2019), and a small image gets just that. A large one gets a grid of N
    frequencies an axis. The entries of KKᴴ are trigonometric polynomials of some degree n, which
    between the grid's points exceed their range on it by a factor of 1/cos(πn/N) at most (Ehlich
    and Zeller, 1964). For an orthogonal kernel that range is nil, so nothing is lost.
    """
    axes = [_Axis(*axis) for axis in zip(kernel.shape[2:], stride, dilation, periods, strict=True)]
    taps = torch.unflatten(widen(kernel), 0, (groups, -1)).flatten(3).to(torch.complex128)
    # A real kernel responds to −ω as it does to ω.
    counts = [*(len(axis.waves) for axis in axes[:-1]), len(axes[-1].waves) // 2 + 1]
    grid = torch.ones(counts, device="cpu").nonzero()
    lowest, highest = math.inf, 0.0
    for frequencies in grid.split(max(1, _ENTRIES_AT_ONCE // taps.numel())):
        waves = torch.ones(len(frequencies), 1, 1, dtype=taps.dtype, device="cpu")
        for axis, index in zip(axes, frequencies.T, strict=True):
            waves = (
                torch.einsum("fpt,fqu->fpqtu", waves, axis.waves[index]).flatten(3).flatten(1, 2)
            )
        response = torch.einsum("goit,fpt->fgoip", taps, waves.to(taps.device)).flatten(3)
        wide = response if response.shape[-2] <= response.shape[-1] else response.mH
        squares = torch.linalg.eigvalsh(wide @ wide.mH)
        lowest, highest = min(lowest, float(squares.min())), max(highest, float(squares.max()))
    overshoot = math.prod(axis.overshoot for axis in axes)
    return math.sqrt(highest + (overshoot - 1) * (highest - lowest) / 2) * _ROUNDING


class _Axis:
    """The frequencies of one axis. A stride s makes s channels of one, by each pixel's phase."""

    def __init__(self, taps: int, stride: int, dilation: int, period: int) -> None:
        offsets = dilation * torch.arange(taps, device="cpu")
        phases, delays = offsets % stride, offsets // stride
        unit = math.gcd(*delays.tolist()) or 1
        degree = int(delays[-1]) // unit
        count, self.overshoot = period, 1.0
        if _SAMPLES_PER_DEGREE * degree < period:
            count, delays = max(1, _SAMPLES_PER_DEGREE * degree), delays // unit
            self.overshoot = 1 / math.cos(math.pi * degree / count)
        turns = torch.arange(count, dtype=torch.float64, device="cpu")[:, None, None] / count
        # Shaped (frequencies, phases, taps).
        self.waves = torch.exp(2j * math.pi * turns * delays) * (phases.unique()[:, None] == phases)
