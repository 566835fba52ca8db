"""What the solver reports."""

from dataclasses import dataclass
from typing import Literal

Reason = Literal["tolerance", "rounding", "stalled", "max_steps", "callback"]


@dataclass(frozen=True)
class Solution:
    """Where `minimize` stands. The points themselves are moved in place.

    Attributes:
        value: the loss.
        gradient_norm: the norm of the Riemannian gradient, in the metric of S.
        relative_gradient_norm: that, over the norm of the gradient before its projection.
        steps: the steps taken.
        evaluations: the calls of the loss, each with its gradient.
        reason: why it stopped, or None while it is running.

            - "tolerance": `rtol` or `atol` is met.
            - "rounding": the points have settled, and the gradient is no more than a change in
              their last digits would cause.
            - "stalled": neither holds, and yet no step makes progress. The loss is not smooth, or
              rounding hides its minimum.
            - "max_steps" or "callback": it was told to.
    """

    value: float
    gradient_norm: float
    relative_gradient_norm: float
    steps: int
    evaluations: int
    reason: Reason | None = None

    @property
    def converged(self) -> bool:
        return self.reason in ("tolerance", "rounding")
