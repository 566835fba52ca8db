"""The unit sphere, for points (..., n). G(1,n) shares its steps.

Equation numbers are those of Cho and Lee (2017), Riemannian approach to batch normalization.
"""

import torch
from torch import Tensor

from gen_stiefel.geometry.feasibility import tolerance
from gen_stiefel.geometry.precision import needs_grad
from gen_stiefel.geometry.scalars import cos_sinc, safe_sqrt


def dot(u: Tensor, v: Tensor) -> Tensor:
    return (u * v).sum(-1, keepdim=True)


def squared_norm(u: Tensor) -> Tensor:
    if needs_grad(u):
        return dot(u, u)
    norm: Tensor = torch.linalg.vector_norm(u, dim=-1, keepdim=True)  # one pass, no temporary
    return norm.square()


def error(x: Tensor) -> Tensor:
    return (dot(x, x) - 1).abs()


def nearest(x: Tensor) -> Tensor:
    """Return x/‖x‖. A unit vector comes back bit for bit, and zero as the first axis."""
    size = x.detach().abs().amax(-1, keepdim=True)
    first_axis = torch.eye(1, x.shape[-1], dtype=x.dtype, device=x.device)[0]
    unit = normalize(torch.where(size == 0, first_axis, x / size.masked_fill(size == 0, 1)))
    return unit if needs_grad(x) else torch.where(error(x) <= tolerance(x.dtype), x, unit)


def normalize(x: Tensor) -> Tensor:
    return x * dot(x, x).clamp_min(torch.finfo(x.dtype).tiny).rsqrt()


def project(x: Tensor, u: Tensor) -> Tensor:
    """Return the part of `u` that is tangent at `x` (equation 6)."""
    return torch.addcmul(u, x, -dot(x, u))


class Rotation:
    """The turn of `x` towards a tangent `u` by some angle t, in the plane of the two.

    It is held as cos t, (sin t)/‖u‖ and (1 − cos t)/‖u‖², which are finite at u = 0.
    """

    def __init__(self, x: Tensor, u: Tensor, *, cayley: bool = False) -> None:
        self.x, self.u = x, u
        self.speed2 = squared_norm(u)
        if cayley:  # t = 2·atan(‖u‖/2)
            self.sine = 1 / (1 + self.speed2 / 4)
            self.versine = self.sine / 2
        else:  # t = ‖u‖, from the half angle
            half_cos, half_sinc = cos_sinc(self.speed2 / 4)
            self.sine = half_cos * half_sinc
            self.versine = half_sinc.square() / 2
        self.cosine = 1 - self.versine * self.speed2

    def point(self) -> Tensor:
        """Return where `x` ends (equation 7), renormalised so that no error gathers."""
        return normalize(torch.addcmul(self.x * self.cosine, self.u, self.sine))

    def velocity(self, scale: Tensor | float = 1.0) -> Tensor:
        """Return `scale` times where `u` ends (equation 9)."""
        return torch.addcmul(
            self.u * (scale * self.cosine), self.x, -scale * self.sine * self.speed2
        )

    def transport(self, v: Tensor) -> Tensor:
        """Return where a tangent `v` ends (equation 8)."""
        share = -dot(self.u, v)
        return v.addcmul(self.u, self.versine * share).addcmul(self.x, self.sine * share)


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
    """Carry a tangent `v` in parallel along the shortest geodesic from `x` to `y`."""
    return Rotation(x, logarithm(x, y)).transport(v)


def sgd_step(
    y: Tensor, g: Tensor, tau: Tensor, lr: Tensor, momentum: Tensor, clip: Tensor
) -> tuple[Tensor, Tensor]:
    """Algorithm 2 (SGD-G): return the new point and momentum."""
    h = project(y, g)
    d = torch.addcmul(momentum * tau, h, -lr * _clip_factor(squared_norm(h), clip))
    rotation = Rotation(y, d)
    return rotation.point(), rotation.velocity()


def adam_step(
    y: Tensor,
    g: Tensor,
    tau: Tensor,
    v: Tensor,
    lr: Tensor,
    beta1: Tensor,
    beta2: Tensor,
    eps: Tensor,
    clip: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """Algorithm 3 (Adam-G), given the bias-corrected `lr`: return the new point and moments."""
    h = project(y, g)
    norm2 = squared_norm(h)
    shrink = _clip_factor(norm2, clip)
    v = beta2 * v + (1 - beta2) * shrink.square() * norm2
    rate = -lr * (v + eps).clamp_min(torch.finfo(v.dtype).tiny).rsqrt()
    # d = rate·m, so m is carried along as the velocity is.
    d = torch.addcmul(rate * beta1 * tau, h, rate * (1 - beta1) * shrink)
    rotation = Rotation(y, d)
    return rotation.point(), rotation.velocity(1 / rate), v


def _clip_factor(norm2: Tensor, clip: Tensor) -> Tensor:
    return (clip * norm2.rsqrt()).clamp_max(1)
