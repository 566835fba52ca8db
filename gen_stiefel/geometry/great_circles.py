"""The unit sphere, for points (..., n). G(1,n) shares its steps.

Equation numbers are those of Cho and Lee (2017), Riemannian approach to batch normalization.
"""

import torch
from torch import Tensor

from gen_stiefel.backend.device import largest
from gen_stiefel.backend.products import dot, squared_norm
from gen_stiefel.geometry.feasibility import keep_where, tolerance
from gen_stiefel.geometry.trigonometry import cos_sinc, safe_sqrt, squared_arc

_NEARLY_OPPOSITE = 2.5  # radians; beyond this, dividing by the sine would lose digits


def error(x: Tensor) -> Tensor:
    return (dot(x, x) - 1).abs()


def nearest(x: Tensor) -> Tensor:
    """Return x/‖x‖. A unit vector comes back bit for bit, and zero as the first axis."""
    in_range = squared_norm(x.detach()).log2().abs() < 60  # no square overflowed or vanished
    if largest(~in_range):
        if largest(~x.isfinite()):
            raise ValueError("cannot project a tensor with non-finite entries")
        size = x.detach().abs().amax(-1, keepdim=True).masked_fill(in_range, 1)
        first_axis = torch.eye(1, x.shape[-1], dtype=x.dtype, device=x.device)[0]
        x = torch.where(size == 0, first_axis, x / size.masked_fill(size == 0, 1))
    return normalize(x, tolerance(x))


def unit_scale(x: Tensor) -> Tensor:
    """Return 1/‖x‖. Every step ends with it, so that no error gathers."""
    return (dot(x, x) + torch.finfo(x.dtype).tiny).rsqrt()


def normalize(x: Tensor, slack: float) -> Tensor:
    """Return x/‖x‖, or the very bits of `x` where ‖x‖² is within `slack` of 1."""
    scale = unit_scale(x)
    return x * keep_where((scale - 1).abs() <= slack / 2, torch.ones_like(scale), scale)


def project(x: Tensor, u: Tensor) -> Tensor:
    """Return the part of `u` that is tangent at `x` (equation 6)."""
    return torch.addcmul(u, x, dot(x, u), value=-1)


class Rotation:
    """The turn of `x` towards a tangent `u`, in the plane of the two.

    The geodesic turns by θ = time·‖u‖, and the Cayley retraction by θ = 2·atan(‖u‖/2).
    `cosine` is cos θ and `sine` is (sin θ)/‖u‖, which is finite at u = 0.
    """

    def __init__(
        self, x: Tensor, u: Tensor, time: Tensor | float = 1.0, *, cayley: bool = False
    ) -> None:
        self.x, self.u, self.cayley = x, u, cayley
        self.speed2 = squared_norm(u)
        if cayley:
            self.sine = (self.speed2 / 4 + 1).reciprocal()
            self.cosine = 2 * self.sine - 1
        else:
            self.cosine, sinc = cos_sinc(self.speed2 * time * time)
            self.sine = sinc * time

    def point(self) -> Tensor:
        """Return where `x` ends (equation 7)."""
        return torch.addcmul(self.x * self.cosine, self.u, self.sine)

    def velocity(self) -> Tensor:
        """Return where `u` itself ends (equation 9)."""
        return torch.addcmul(self.u * self.cosine, self.x, self.sine * self.speed2, value=-1)

    def transport(self, v: Tensor) -> Tensor:
        """Return where the tangent part of `v` ends (equation 8), at time 1."""
        # Twice (1 − cos θ)/‖u‖², without its cancellation.
        versine = self.sine if self.cayley else cos_sinc(self.speed2 / 4)[1].square()
        share = dot(self.u, v)
        turned = torch.addcmul(v, self.u, versine * share, value=-0.5)
        return torch.addcmul(turned, self.x, dot(self.x, v).addcmul(self.sine, share), value=-1)


def distance(x: Tensor, y: Tensor) -> Tensor:
    """Return the angle, from the chords: acos loses half the digits of a small one."""
    return 2 * torch.atan2(safe_sqrt(squared_norm(x - y)), safe_sqrt(squared_norm(x + y)))


def logarithm(x: Tensor, y: Tensor) -> Tensor:
    """Return the shortest tangent at `x` that leads to `y`; at the antipode, one of them."""
    cosine = dot(x, y)
    # Subtracting the nearer of ±x first keeps a short tangent accurate.
    u = project(x, torch.addcmul(y, x, cosine.detach().sign(), value=-1))
    sine2 = squared_norm(u)
    angle2 = squared_arc(sine2, cosine)
    is_opposite = angle2 > _NEARLY_OPPOSITE**2
    usual = u / cos_sinc(angle2.masked_fill(is_opposite, 0))[1]
    if not largest(is_opposite):
        return usual
    least_aligned = torch.zeros_like(x).scatter(-1, x.abs().argmin(-1, keepdim=True), 1)
    lost = sine2 < (8 * torch.finfo(x.dtype).eps) ** 2
    heading = project(x, torch.where(lost, least_aligned, u))
    return torch.where(is_opposite, safe_sqrt(angle2) * unit_scale(heading) * heading, usual)


def transport(x: Tensor, y: Tensor, v: Tensor) -> Tensor:
    """Carry the tangent part of `v` in parallel along the shortest geodesic from `x` to `y`."""
    return Rotation(x, logarithm(x, y)).transport(v)
