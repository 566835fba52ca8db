"""A search for a step that meets the Wolfe conditions.

Close to a minimum, the loss changes by less than its rounding, while its slope is still accurate.
There the slopes alone decide, as in Hager and Zhang's approximate conditions.
"""

import math
from typing import NamedTuple

from gen_stiefel.solver.objective import Direction, Iterate, Objective

_DECREASE = 1e-4  # the share of the promised fall that a step must deliver
_FLATTENING = 0.9  # the share of the slope that may remain
_LONGEST_REACH = 2.0  # a retraction turns little further for any longer step
_MOST_TRIALS = 60


class Trial(NamedTuple):
    length: float
    slope: float
    iterate: Iterate


def search_line(
    objective: Objective, origin: Iterate, direction: Direction, length: float
) -> Trial | None:
    """Return a good step along `direction`, trying `length` first, or None if there is none."""
    tangents, flat, reach = direction
    start = short = Trial(0.0, origin.gradient.dot(flat).item(), origin)
    if not start.slope < 0:
        return None
    long: Trial | None = None
    longest, has_fallen = _LONGEST_REACH / reach, False
    length = min(length, longest)
    for _ in range(_MOST_TRIALS):
        iterate = objective.move(origin, tangents, length)
        trial = Trial(length, iterate.gradient.dot(flat).item(), iterate)
        rise = iterate.value - origin.value
        falls = rise < _DECREASE * length * start.slope * objective.unit
        is_blurred = abs(rise) <= objective.eps**0.5 * abs(
            origin.value
        ) or length * reach <= objective.eps ** (1 / 3)
        is_lower = falls or (is_blurred and trial.slope <= -_FLATTENING * start.slope)
        if not (is_lower and _is_finite(trial)):
            long = trial
        elif trial.slope >= _FLATTENING * start.slope or length == longest:
            return trial
        else:
            short, has_fallen = trial, falls
        if long is None:
            length = min(4 * length, longest)
        elif (long.length - short.length) * reach <= objective.eps**2 or (
            short.length > 0.9 * long.length
        ):
            break
        else:
            length = _between(short, long, objective.unit)
    if has_fallen:
        objective.write(short.iterate.positions)
        return short
    if long and not _is_finite(long):
        raise ValueError(
            "the loss or its gradient is not finite however short the next step is. The points are "
            f"left where the loss was {origin.value:g}."
        )
    return None


def _is_finite(trial: Trial) -> bool:
    return math.isfinite(trial.iterate.value) and math.isfinite(trial.slope)


def _between(short: Trial, long: Trial, unit: float) -> float:
    """Return the minimum of a parabola through the two, kept away from either end."""
    width, share = long.length - short.length, 0.25
    if _is_finite(long) and long.slope > 0:
        share = short.slope / (short.slope - long.slope)
    elif _is_finite(long):
        excess = (long.iterate.value - short.iterate.value) / unit - short.slope * width
        share = -short.slope * width / (2 * excess) if excess > 0 else share
    return short.length + width * min(max(share, 0.1 if short.length else 0.01), 0.7)
