"""Geodesics of the generalized Stiefel and Grassmann manifolds, under the metric Re tr(UᴴSV).

The formulas are those of Edelman, Arias and Smith (1998), with S in every inner product.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from gen_stiefel.backend.device import largest
from gen_stiefel.backend.precision import convert_like, needs_grad, widen
from gen_stiefel.backend.products import identity_like, matmul, probes, solve
from gen_stiefel.geometry.cayley import Direction, project
from gen_stiefel.geometry.feasibility import nearest, restore
from gen_stiefel.geometry.metric import EUCLIDEAN, Metric
from gen_stiefel.geometry.spectral import hermitian_function
from gen_stiefel.geometry.trigonometry import angles_over_sines, cos_sinc, safe_sqrt

_SHOOTING_ITERATIONS = 500
_SHOOTING_STOPS = (1.0, 0.75, 0.5, 0.25)


def exponential(x: Tensor, u: Tensor, metric: Metric, *, subspace: bool = False) -> Tensor:
    """Follow the geodesic from `x` along the tangent part of `u`, for unit time."""
    return restore(_geodesic(Direction(x, u, metric, subspace), 1.0), metric)


def _geodesic(direction: Direction, time: float) -> Tensor:
    on_x, on_perp = _coefficients(direction, time)
    return matmul(direction.x, on_x) + matmul(direction.perp, on_perp)


def _coefficients(direction: Direction, time: float) -> Sequence[Tensor]:
    """Return the weights of X and of V⊥ in the geodesic's point Y."""
    # With V⊥ in place of V: Y = [X V⊥]·exp(t·[[2Ω, −K], [I, 0]])·[I; 0]·exp(−tΩ).
    skew, gram = widen(direction.skew), widen(direction.gram)
    eye = identity_like(skew).expand_as(skew)
    generator = torch.cat(
        [torch.cat([2 * skew, -gram], -1), torch.cat([eye, torch.zeros_like(eye)], -1)], -2
    )
    columns = _matrix_exp(time * generator)[..., : skew.shape[-1]]
    coefficients = columns @ _matrix_exp(-time * skew)
    return convert_like(coefficients, direction.x).chunk(2, -2)


def _matrix_exp(matrix: Tensor) -> Tensor:
    # For a small norm torch picks a series that is off by up to 1e-10. The shift avoids it.
    shifted: Tensor = torch.linalg.matrix_exp((matrix + 2 * identity_like(matrix)).contiguous())
    return shifted * math.exp(-2)


def stiefel_logarithm(x: Tensor, y: Tensor, metric: Metric) -> Tensor:
    """Find the tangent at `x` whose geodesic ends at `y`, by shooting. It has no closed form."""
    if not needs_grad(x, y):
        return _aim(x, y, project(x, y - x, metric), metric)[0]
    # The derivatives converge as the slowest error does. A nudged start has some of that error,
    # even for a symmetric pair, so it shows how many more shots they need.
    start, end = x.detach(), y.detach()
    u, shots = _aim(start, end, project(start, end - start + _nudge(start, metric), metric), metric)
    for _ in range(shots + 2):
        u, _, _ = _shoot(x, y, u, metric)
    return u


def _aim(x: Tensor, y: Tensor, u: Tensor, metric: Metric) -> tuple[Tensor, int]:
    """Correct `u` until its geodesic ends at `y`, and count the shots."""
    precision = 30 * torch.finfo(x.dtype).eps * x.shape[-1] ** 0.5
    previous = float("inf")
    for shots in range(1, _SHOOTING_ITERATIONS + 1):
        u, miss, size = _shoot(x, y, u, metric)
        # An ill-conditioned S puts the rounding floor above `precision`: stop there too.
        if miss < 1e-3 and (size < precision or previous <= size < precision**0.5 / 100):
            return u, shots
        if not miss < float("inf") or (size < precision and miss >= 1e-3):
            break
        previous = size
    raise RuntimeError(
        f"logmap did not converge: the geodesic still misses y by {miss:.1e}. The points are too "
        "far apart (it is reliable up to a distance of about 2), lie in different components of "
        "the manifold, or are not on it."
    )


def _shoot(x: Tensor, y: Tensor, u: Tensor, metric: Metric) -> tuple[Tensor, float, float]:
    """Return a better aim than `u`, by how far `u` misses `y`, and the size of the correction."""
    direction = Direction(x, u, metric, subspace=False)
    end, *on_the_way = (_geodesic(direction, time) for time in _SHOOTING_STOPS)
    # Carry the miss back to x in short hops, which keeps it pointing the right way.
    correction = miss = y - end
    for stop in (end, *on_the_way, x):
        correction = project(stop, correction, metric)
    aim = direction.tangent() + correction
    return aim, _largest_norm(miss, metric), _largest_norm(correction, metric)


def _nudge(x: Tensor, metric: Metric) -> Tensor:
    """Return a short vector in no special direction."""
    rows, columns = (probes(size, x.dtype, x.device) for size in x.shape[-2:])
    nudge = (rows @ columns.mT.flip(0) * (1 + 1j if x.is_complex() else 1)).expand_as(x)
    return nudge * (0.01 / metric.inner(nudge, nudge).sqrt())


def _largest_norm(u: Tensor, metric: Metric) -> float:
    u = u.detach()
    return largest(safe_sqrt(metric.inner(u, u)))


def _align(x: Tensor, y: Tensor, metric: Metric) -> tuple[Tensor, Tensor, Tensor]:
    """Return the basis YO of span(y) nearest to `x`, with O and the Hermitian cosines XᴴSYO."""
    products = metric.cross(x, y)
    rotation = nearest(products.mH, EUCLIDEAN)
    return matmul(y, rotation), rotation, products @ rotation


def subspace_logarithm(x: Tensor, y: Tensor, metric: Metric) -> Tensor:
    """Return the shortest tangent at `x` whose geodesic ends at span(y)."""
    aligned, _, cosines = _align(x, y, metric)
    return matmul(aligned - matmul(x, cosines), angles_over_sines(cosines))


def subspace_transport(x: Tensor, y: Tensor, v: Tensor, metric: Metric) -> Tensor:
    """Carry a tangent `v` in parallel along the shortest geodesic, into the basis `y`."""
    aligned, rotation, cosines = _align(x, y, metric)
    weights = solve(identity_like(cosines) + cosines, metric.cross(aligned, v))
    return matmul(v - matmul(x + aligned, weights), rotation.mH)


def subspace_transport_along(x: Tensor, u: Tensor, v: Tensor, metric: Metric) -> Tensor:
    """Carry a tangent `v` in parallel along the geodesic of `u`, however long."""
    direction = Direction(x, u, metric, subspace=True)
    # With Θ² = K, these are cos(Θ/2) and sin(Θ/2)/(Θ/2).
    if needs_grad(direction.gram):
        cosine, sine = _coefficients(direction, 0.5)
        sinc = 2 * sine
    else:
        cosine, sinc = hermitian_function(direction.gram, lambda k: torch.stack(cos_sinc(k / 4)))
    weights = sinc @ metric.cross(direction.perp, v)
    return v - matmul(x, cosine @ weights) - matmul(direction.perp, sinc @ weights / 2)
