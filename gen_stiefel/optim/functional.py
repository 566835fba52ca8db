"""The steps, as pure functions: points, gradients, state and rates in, new ones out.

They know no parameter and write to no argument. Stiefel points are (..., n, p) and whitened, and
points of the sphere are (..., n). Momenta point uphill, as in torch.optim.

Only the point must be exact. So a Stiefel step finds its increment in rough products, adds that
to the point, and corrects the sum by one exact Gram matrix. Nothing then needs a value to be read.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from gen_stiefel.backend.device import largest, reads_freely
from gen_stiefel.backend.precision import full_precision, within_range
from gen_stiefel.backend.products import (
    add_product,
    adjoint_product,
    exact_product,
    identity_like,
    matmul,
    minus_identity,
    squared_norm,
)
from gen_stiefel.geometry import cayley, great_circles
from gen_stiefel.geometry.feasibility import drift, norm_above, restore, tolerance
from gen_stiefel.geometry.metric import EUCLIDEAN, Metric
from gen_stiefel.optim.plan import SIGN_NORM, Plan

_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)  # Jordan et al., 2024


class State(NamedTuple):
    momentum: Tensor
    second_moment: Tensor | None = None  # Adam's, one for each point


class Rates(NamedTuple):
    """What a scheduler may change. Adam's β₁ is the momentum, and its step counts from 1."""

    lr: Tensor
    momentum: Tensor
    beta2: Tensor
    eps: Tensor
    clip: Tensor
    gain_lr: Tensor
    step: Tensor


class Update(NamedTuple):
    point: Tensor
    state: State
    error: Tensor | None = None  # what the correction may have left, for each point


type Step = Callable[[Tensor, Tensor, State, Rates, Plan], Update]


def cayley_sgd(x: Tensor, g: Tensor, state: State, rates: Rates, plan: Plan) -> Update:
    m = torch.addcmul(g, state.momentum, rates.momentum)
    return _follow_momentum(x, State(m), -rates.lr, plan)


def cayley_adam(x: Tensor, g: Tensor, state: State, rates: Rates, plan: Plan) -> Update:
    assert state.second_moment is not None
    metric = EUCLIDEAN if plan.euclidean_gradient else plan.metric.whitened
    measured = plan.metric.unwhiten(g) if plan.euclidean_gradient else g
    m = state.momentum.lerp(g, (1 - rates.momentum).to(g.dtype))
    v = state.second_moment.lerp(metric.inner(measured, measured), 1 - rates.beta2)
    # Li et al. add eps after correcting the second moment's bias, and Cho and Lee before.
    eps = rates.eps * (1 - rates.beta2**rates.step)
    return _follow_momentum(x, State(m, v), -_adam_rate(v, eps, rates), plan)


def cayley_muon(x: Tensor, g: Tensor, state: State, rates: Rates, plan: Plan) -> Update:
    """The curve takes only the tangent part of its direction."""
    metric, rough = plan.metric.whitened, x.to(plan.dtype)
    m = torch.addcmul(g, state.momentum, rates.momentum)
    v = torch.addcmul(g, m, rates.momentum).to(plan.dtype)
    t = cayley.project(rough, v, metric, subspace=plan.subspace)
    u = _with_share_of_normal(t, v, metric.inner(t, t) / metric.inner(v, v), plan.noise)
    d = matrix_sign(u, metric, plan.roundoff)
    direction = cayley.Direction(rough, d, metric, plan.subspace)
    # Only a point far from the manifold can reach this cap.
    q = plan.max_lr * SIGN_NORM * math.sqrt(x.shape[-1] / 2)
    alpha = direction.capped(-rates.lr.clamp(-plan.max_lr, plan.max_lr), q, 0)
    y, error = correct(x + direction.increment(alpha, plan.bound, plan.roundoff), plan)
    return Update(y, State(m), error)


def sphere_sgd(y: Tensor, g: Tensor, state: State, rates: Rates, plan: Plan) -> Update:
    """The state sums the steps, each at the rate of its day, and so points downhill."""
    h, _ = _clipped_tangent(y, g, rates.clip)
    momentum = rates.momentum * (rates.lr != 0)  # a rate of 0 moves nothing
    d = torch.addcmul(state.momentum * momentum, h, rates.lr, value=-1)
    rotation = great_circles.Rotation(y, d)
    return Update(_unit(rotation.point()), State(rotation.velocity()))


def sphere_adam(y: Tensor, g: Tensor, state: State, rates: Rates, plan: Plan) -> Update:
    assert state.second_moment is not None
    h, length2 = _clipped_tangent(y, g, rates.clip)
    m = state.momentum.lerp(h, 1 - rates.momentum)
    v = state.second_moment.lerp(length2, 1 - rates.beta2)
    rotation = great_circles.Rotation(y, m, -_adam_rate(v, rates.eps, rates))
    return Update(_unit(rotation.point()), State(rotation.velocity(), v))


def sphere_muon(y: Tensor, g: Tensor, state: State, rates: Rates, plan: Plan) -> Update:
    """The points are the rows of matrices (..., filters, n)."""
    g = within_range(g, (-2, -1))
    m = torch.addcmul(g, state.momentum, rates.momentum)
    v = torch.addcmul(g, m, rates.momentum)
    t = great_circles.project(y, v)
    u = _with_share_of_normal(t, v, squared_norm(t) / squared_norm(v), plan.noise)
    d = matrix_sign(u.to(plan.dtype), EUCLIDEAN, plan.roundoff)
    # With more filters than inputs, the sign's rows are shorter than 1.
    angle = rates.lr * math.sqrt(max(1, y.shape[-2] / y.shape[-1]))
    rotation = great_circles.Rotation(y, great_circles.project(y, d.to(y.dtype)), -angle)
    return Update(_unit(rotation.point()), State(m))


def adam(
    x: Tensor, g: Tensor, m: Tensor, v: Tensor, step: Tensor, lr: Tensor | float
) -> tuple[Tensor, Tensor, Tensor]:
    """Return x, m and v after a step of `torch.optim.Adam`, with its default settings."""
    if x.is_complex():
        real = [torch.view_as_real(tensor.resolve_conj()) for tensor in (x, g, m, v)]
        x, m, v = map(torch.view_as_complex, adam(*real, step[..., None], lr))  # type: ignore[call-arg]
        return x, m, v
    m, v = m.lerp(g, 0.1), torch.addcmul(0.999 * v, g, g, value=0.001)
    scale = (v / (1 - 0.999**step)).sqrt() + 1e-8
    return torch.addcmul(x, m / scale, lr / (1 - 0.9**step), value=-1), m, v


def matrix_sign(v: Tensor, metric: Metric, roundoff: float) -> Tensor:
    """Scale `v` to unit norm, and then repeat V ← V(aI + bG + cG²) five times, with G = VᴴSV."""
    if v.shape[-2] < v.shape[-1]:
        return matrix_sign(v.mH, metric, roundoff).mH
    # Below this length the squares in its Gram matrix would lose their digits.
    v = v * metric.inner(v, v).clamp_min(torch.finfo(v.dtype).tiny * 1e14).rsqrt()
    eye = identity_like(v)
    # The factors are polynomials in the first G, so a tall V need not meet each of them. But each
    # multiplies the rounding in G by 12, so rough products must soon take G afresh.
    is_tall = 2 * v.shape[-2] > 3 * v.shape[-1]
    if is_tall and roundoff < 1e-6:
        gram = metric.gram(v, precise=True)
        gram.add_(eye, alpha=64 * roundoff)  # a negative eigenvalue would run away
        return matmul(v, _sign_factor(gram, eye, 5))
    for steps in (2, 2, 1) if is_tall else (1,) * 5:
        v = matmul(v, _sign_factor(metric.gram(v), eye, steps))
    return v


def correct(y: Tensor, plan: Plan) -> tuple[Tensor, Tensor | None]:
    """Return Y(I + E)^(−1/2) with E = YᴴSY − I, and the error that may be left in it.

    E must be exact, but it is small, so Y(−E/2 + 3E²/8) may be rough.
    """
    metric, error = plan.metric.whitened, None
    if plan.corrections is None:
        return restore(y, metric), None
    for _ in range(plan.corrections):
        if reads_freely(y):
            with full_precision(y.device):
                if largest(drift(y, metric)) <= tolerance(y):
                    return y, None
        gram = exact_product(y) if metric is EUCLIDEAN else metric.gram(y, precise=True)
        excess = minus_identity(gram)
        size = norm_above(excess)
        error = excess.abs().amax((-2, -1), keepdim=True) * (plan.roundoff + size * size)
        e = (excess / size.clamp_min(1)).to(plan.dtype)  # so a far point only comes nearer
        y = y + matmul(y.to(plan.dtype), add_product(e * -0.5, e, e, 0.375))
    return y, error


def _follow_momentum(x: Tensor, state: State, alpha: Tensor, plan: Plan) -> Update:
    """Go to Y(α) under the cap, and keep the part of the momentum that was tangent."""
    metric = plan.metric.whitened
    # The paper's iterate is returned as it is, so its start is corrected instead.
    if plan.iterations is not None:
        x = restore(x, metric, triangular=True)
    direction = cayley.Direction(x, state.momentum, metric, plan.subspace)
    if plan.q is not None:
        alpha = direction.capped(alpha, plan.q, max(tolerance(x) ** 0.5, 100 * plan.roundoff))
    state = State(direction.tangent(), state.second_moment)
    if plan.iterations is not None:
        return Update(direction.fixed_point(alpha, plan.iterations), state)
    y, error = correct(direction.increment(alpha, plan.bound, plan.roundoff).add_(x), plan)
    return Update(y, state, error)


def _with_share_of_normal(t: Tensor, v: Tensor, share: Tensor, noise: float) -> Tensor:
    """Return T + share·(V − T), where T is V's tangent part and the share is ‖T‖²/‖V‖².

    Projecting adds a term of full rank to a gradient of low rank, and the sign would amplify it. So
    V stays nearly whole while it is nearly tangent. Towards a minimum the share falls to 0, which
    leaves no false fixed point. A T that is only the rounding of V gives no direction at all.
    """
    is_signal = share > noise * noise
    share = torch.where(is_signal, share, 0)
    return torch.addcmul(t * (is_signal * (1 - share)), v, share)


def _adam_rate(v: Tensor, eps: Tensor, rates: Rates) -> Tensor:
    bias1, bias2 = 1 - rates.momentum**rates.step, 1 - rates.beta2**rates.step
    return rates.lr / bias1 * (bias2 / (v + eps).clamp_min(torch.finfo(v.dtype).tiny)).sqrt()


def _clipped_tangent(y: Tensor, g: Tensor, clip: Tensor) -> tuple[Tensor, Tensor]:
    """Return the tangent part of `g`, no longer than `clip`, and its squared length."""
    h = great_circles.project(y, within_range(g, (-1,)))
    length2 = squared_norm(h)
    return h * (clip * length2.rsqrt()).clamp_max(1), length2.minimum(clip * clip)


def _unit(y: Tensor) -> Tensor:
    return y * great_circles.unit_scale(y)


def _sign_factor(gram: Tensor, eye: Tensor, steps: int) -> Tensor:
    def times(a: Tensor, b: Tensor) -> Tensor:  # Hermitian matrices that commute
        return adjoint_product(a, b, hermitian=True)

    a, b, c = _NEWTON_SCHULZ
    factor = times(gram, gram).mul_(c).add_(gram, alpha=b).add_(eye, alpha=a)
    if steps == 1:
        return factor
    return times(factor, _sign_factor(times(factor, times(gram, factor)), eye, steps - 1))
