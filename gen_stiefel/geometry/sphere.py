"""The unit sphere, for points (..., n). G(1,n) shares its steps.

Equation numbers are those of Cho and Lee (2017), Riemannian approach to batch normalization.
"""

import torch
from torch import Tensor

from gen_stiefel.geometry.feasibility import tolerated, unless
from gen_stiefel.geometry.scalars import cos_sinc, safe_sqrt

_NEARLY_OPPOSITE = 2.5  # radians; beyond this, dividing by the sine would lose digits


def dot(u: Tensor, v: Tensor) -> Tensor:
    return (u * v).sum(-1, keepdim=True)


def squared_norm(u: Tensor) -> Tensor:
    return dot(u, u)  # torch's norm is quicker, but loses digits on a long row in float32


def error(x: Tensor) -> Tensor:
    return (dot(x, x) - 1).abs()


def nearest(x: Tensor) -> Tensor:
    """Return x/‖x‖. A unit vector comes back bit for bit, and zero as the first axis."""
    length2 = squared_norm(x)
    in_range = length2.log2().abs() < 60  # so that no square overflowed or vanished
    if _may_hold(~in_range):
        if x.is_cpu and not x.isfinite().all():
            raise ValueError("cannot project a tensor with non-finite entries")
        size = x.detach().abs().amax(-1, keepdim=True).masked_fill(in_range, 1)
        first_axis = torch.eye(1, x.shape[-1], dtype=x.dtype, device=x.device)[0]
        x = torch.where(size == 0, first_axis, x / size.masked_fill(size == 0, 1))
        length2 = squared_norm(x)
    return _rescale(x, length2, tolerated(x))


def normalize(x: Tensor) -> Tensor:
    return _rescale(x, squared_norm(x), 4 * torch.finfo(x.dtype).eps)


def _rescale(x: Tensor, length2: Tensor, tolerance: float) -> Tensor:
    scale = length2.clamp_min(torch.finfo(x.dtype).tiny).rsqrt()
    return x * unless((length2 - 1).abs() <= tolerance, torch.ones_like(scale), scale)


def _may_hold(rare: Tensor) -> bool:
    """Whether to handle a rare case. The CPU looks; asking would stall a GPU."""
    return not rare.is_cpu or bool(rare.any())


def project(x: Tensor, u: Tensor) -> Tensor:
    """Return the part of `u` that is tangent at `x` (equation 6)."""
    return torch.addcmul(u, x, -dot(x, u))


def turn(speed2: Tensor, *, cayley: bool = False) -> tuple[Tensor, Tensor, Tensor]:
    """Return cos t, (sin t)/‖u‖ and (1 − cos t)/‖u‖² from ‖u‖²; all are finite at u = 0.

    The geodesic turns by t = ‖u‖, and the Cayley retraction by t = 2·atan(‖u‖/2).
    """
    if cayley:
        sine = 1 / (1 + speed2 / 4)
        versine = sine / 2
    else:
        half_cos, half_sinc = cos_sinc(speed2 / 4)
        sine, versine = half_cos * half_sinc, half_sinc.square() / 2
    return 1 - versine * speed2, sine, versine


class Rotation:
    """The turn of `x` towards a tangent `u`, in the plane of the two."""

    def __init__(self, x: Tensor, u: Tensor, *, cayley: bool = False) -> None:
        self.x, self.u = x, u
        self.cosine, self.sine, self.versine = turn(squared_norm(u), cayley=cayley)

    def point(self) -> Tensor:
        """Return where `x` ends (equation 7), renormalised so that no error gathers."""
        return normalize((self.x * self.cosine).addcmul_(self.u, self.sine))

    def transport(self, v: Tensor) -> Tensor:
        """Return where the tangent part of `v` ends (equation 8)."""
        share = -dot(self.u, v)
        carried = v.addcmul(self.u, self.versine * share)
        return carried.addcmul_(self.x, self.sine * share - dot(self.x, v))


def distance(x: Tensor, y: Tensor) -> Tensor:
    """Return the angle, from the chords: acos loses half the digits of a small one."""
    return 2 * torch.atan2(safe_sqrt(squared_norm(x - y)), safe_sqrt(squared_norm(x + y)))


def logarithm(x: Tensor, y: Tensor) -> Tensor:
    """Return the shortest tangent at `x` that leads to `y`; at the antipode, one of them."""
    cosine = dot(x, y)
    # Subtracting the nearer of ±x first keeps a short tangent accurate.
    u = project(x, torch.addcmul(y, x, cosine.detach().sign(), value=-1))
    sine2 = squared_norm(u)
    angle = torch.atan2(safe_sqrt(sine2), cosine)
    is_opposite = angle > _NEARLY_OPPOSITE
    usual = u / cos_sinc(angle.square().masked_fill(is_opposite, 0))[1]
    if not _may_hold(is_opposite):
        return usual
    least_aligned = torch.zeros_like(x).scatter(-1, x.abs().argmin(-1, keepdim=True), 1)
    lost = sine2 < (8 * torch.finfo(x.dtype).eps) ** 2
    heading = normalize(project(x, torch.where(lost, least_aligned, u)))
    return torch.where(is_opposite, angle * heading, usual)


def transport(x: Tensor, y: Tensor, v: Tensor) -> Tensor:
    """Carry the tangent part of `v` in parallel along the shortest geodesic from `x` to `y`."""
    return Rotation(x, logarithm(x, y)).transport(v)
