"""Choosing a step's precision and operations beforehand, so that it need not read a value."""

import math
from functools import lru_cache
from typing import NamedTuple

import torch

from gen_stiefel.geometry import cayley
from gen_stiefel.geometry.metric import EUCLIDEAN, Metric

SIGN_NORM = 1.3  # the largest singular value of `matrix_sign`: 1.21, and room for rounding
LEAST_PLANNED_LR = 0.1  # a shorter spectral step costs no less, so a warm-up changes no plan


class Plan(NamedTuple):
    dtype: torch.dtype  # of the rough products
    roundoff: float  # with which those take their factors
    max_lr: float = math.inf  # of a spectral step
    noise: float = 0.0  # the tangent part, as a share of its length, that rounding gives a normal
    q: float | None = None  # the cap on any other
    iterations: int | None = None
    subspace: bool = False
    euclidean_gradient: bool = False
    bound: float = math.inf  # on the Cayley curve's ‖N‖₂
    corrections: int | None = 0  # None is as many as it takes, which reads values
    metric: Metric = EUCLIDEAN  # S itself. The points' metric is its `whitened`.


@lru_cache
def with_curve(plan: Plan, exact: torch.dtype) -> Plan:
    """Add how long a series and how many corrections the longest possible Cayley step takes."""
    if plan.q is None:
        length = plan.max_lr * SIGN_NORM
        bound = length / 2 + length**2 / 4
    else:
        length, bound = 2 * plan.q, cayley.bound_under_cap(plan.q, exact.is_complex)
    if bound > cayley.SERIES_LIMIT or plan.iterations is not None:
        return plan._replace(dtype=exact, roundoff=torch.finfo(exact).eps / 2, corrections=None)
    # The increment errs by up to 2·roundoff·length, and a correction leaves 1.5·roundoff of that.
    left = 3 * plan.roundoff**2 * length
    return plan._replace(bound=bound, corrections=1 if left < 6e-6 else 2)
