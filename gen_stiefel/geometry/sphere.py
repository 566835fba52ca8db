"""The unit sphere, for points (..., n). G(1,n) shares its steps.

Equation numbers are those of Cho and Lee (2017), Riemannian approach to batch normalization.
"""

import torch
from torch import Tensor

from gen_stiefel.geometry.feasibility import tolerated, unless
from gen_stiefel.geometry.scalars import cos_sinc, safe_sqrt


def dot(u: Tensor, v: Tensor) -> Tensor:
    return (u * v).sum(-1, keepdim=True)


def squared_norm(u: Tensor) -> Tensor:
    return dot(u, u)  # torch's norm is quicker, but loses digits on a long row in float32


def error(x: Tensor) -> Tensor:
    return (dot(x, x) - 1).abs()


def nearest(x: Tensor) -> Tensor:
    """Return x/‖x‖. A unit vector comes back bit for bit, and zero as the first axis."""
    size = x.detach().abs().amax(-1, keepdim=True)
    first_axis = torch.eye(1, x.shape[-1], dtype=x.dtype, device=x.device)[0]
    unit = normalize(torch.where(size == 0, first_axis, x / size.masked_fill(size == 0, 1)))
    return unless(error(x) <= tolerated(x), x, unit)


def normalize(x: Tensor) -> Tensor:
    limits, length2 = torch.finfo(x.dtype), dot(x, x)
    scale = length2.clamp_min(limits.tiny).rsqrt()
    return x * unless((length2 - 1).abs() <= 4 * limits.eps, torch.ones_like(scale), scale)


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
    is_far = dot(x, y) < 0
    # Subtracting the nearer of ±x first keeps a short tangent accurate.
    u = project(x, torch.where(is_far, y + x, y - x))
    angle = distance(x, y)
    near = u / cos_sinc(angle.square().masked_fill(is_far, 0))[1]
    least_aligned = torch.zeros_like(x).scatter(-1, x.abs().argmin(-1, keepdim=True), 1)
    lost = squared_norm(u) < (8 * torch.finfo(x.dtype).eps) ** 2
    heading = normalize(project(x, torch.where(lost, least_aligned, u)))
    return torch.where(is_far, angle * heading, near)


def transport(x: Tensor, y: Tensor, v: Tensor) -> Tensor:
    """Carry the tangent part of `v` in parallel along the shortest geodesic from `x` to `y`."""
    return Rotation(x, logarithm(x, y)).transport(v)
