"""The steps of SGD-G and Adam-G (Cho and Lee, 2017), in place on rows of n entries.

Each is a few dot products and then one combination of three vectors a row. In this form
torch.compile fuses a step into two passes over memory. The rules return their per-row
coefficients because the compiler would otherwise recompute them for every entry.

Tensors are (rows, n), or (rows, parts, n/parts) with each row cut into parts.
"""

import torch
from torch import Tensor

from gen_stiefel.geometry.sphere import dot, turn

Coefficients = tuple[Tensor, ...]


def sgd_step_(y: Tensor, g: Tensor, tau: Tensor, options: Tensor) -> Coefficients:
    """Algorithm 2: d = γτ − ηĥ."""
    lr, momentum, clip = options.unbind()
    gradient = _Gradient(y, g, clip)
    return _advance_(y, tau, gradient, momentum, -lr * gradient.shrink)


def adam_step_(y: Tensor, g: Tensor, tau: Tensor, v: Tensor, options: Tensor) -> Coefficients:
    """Algorithm 3, given its bias-corrected rate: m = β₁τ + (1 − β₁)ĥ and d = −ηm/√(v + ε)."""
    lr, beta1, beta2, eps, clip = options.unbind()
    gradient = _Gradient(y, g, clip)
    v.lerp_(gradient.shrink.square() * gradient.norm2, 1 - beta2)
    rate = -lr * (v + eps).clamp_min(torch.finfo(v.dtype).tiny).rsqrt()
    return _advance_(y, tau, gradient, beta1, (1 - beta1) * gradient.shrink, rate)


def _dot(u: Tensor, v: Tensor) -> Tensor:
    return dot(u, v) if u.dim() == 2 else dot(u, v).sum(1, keepdim=True)


class _Gradient:
    """The tangent gradient h, and the factor `shrink` that clips it."""

    def __init__(self, y: Tensor, g: Tensor, clip: Tensor) -> None:
        self.normal = _dot(y, g)
        self.h = torch.addcmul(g, y, self.normal, value=-1)
        self.norm2 = _dot(self.h, self.h)
        self.shrink = (clip * self.norm2.rsqrt()).clamp_max(1)


def _advance_(
    y: Tensor, tau: Tensor, gradient: _Gradient, keep: Tensor, push: Tensor, rate: Tensor | int = 1
) -> Coefficients:
    """With m = keep·τ + push·h, move y along d = rate·m (equation 7) and carry m to τ (9)."""
    h = gradient.h
    m_m = keep * (keep * _dot(tau, tau) + 2 * push * _dot(h, tau)) + push**2 * gradient.norm2
    y_m = keep * _dot(y, tau) + push * _dot(y, h)
    cos, sine, _ = turn(m_m.clamp_min(0) * rate**2)
    sine = sine * rate
    # Renormalise by the new length as it will be, with the rounding that y and m hold.
    length2 = cos * (cos * _dot(y, y) + 2 * sine * y_m) + sine**2 * m_m
    scale = length2.clamp_min(torch.finfo(y.dtype).tiny).rsqrt()
    y_from_y, y_from_m, tau_from_y = cos * scale, sine * scale, -sine * m_m

    m = h.mul_(push).addcmul_(tau, keep)
    torch.mul(m, cos, out=tau).addcmul_(y, tau_from_y)
    y.mul_(y_from_y).addcmul_(m, y_from_m)
    return gradient.normal, push, cos, y_from_y, y_from_m, tau_from_y
