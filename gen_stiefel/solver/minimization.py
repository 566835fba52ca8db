"""`minimize`: its arguments, and its loop."""

import warnings
from collections.abc import Callable, Iterable
from contextlib import ExitStack

import torch
from torch import Tensor

from gen_stiefel._geoopt import Manifold
from gen_stiefel.solver.descent import Descent
from gen_stiefel.solver.loss import Function, Loss
from gen_stiefel.solver.objective import Objective
from gen_stiefel.solver.points import moving_points
from gen_stiefel.solver.preconditioner import Preconditioner
from gen_stiefel.solver.progress import progress_bar
from gen_stiefel.solver.solution import Reason, Solution


@torch.no_grad()
def minimize(
    loss: Function,
    points: Tensor | Iterable[Tensor],
    *,
    manifold: Manifold | None = None,
    gradient: Function | bool | None = None,
    rtol: float | None = None,
    atol: float = 0.0,
    max_steps: int = 10_000,
    precondition: Function | None = None,
    memory: int = 10,
    callback: Callable[[Solution], bool | None] | None = None,
    progress: bool = False,
) -> Solution:
    """Move `points`, in place, to a local minimum of `loss(*points)` by Riemannian L-BFGS.

    Args:
        loss: a smooth, deterministic function, which returns one real number. It runs with
            autocast and TF32 suspended.
        points: a tensor or several. Each carries its manifold, as a `geoopt.ManifoldParameter` or a
            result of `manifold.random` does. Beside those, a model's plain parameters move freely
            and its frozen ones stay.
        manifold: that of the points which carry none. For free numbers it is `geoopt.Euclidean()`.
        gradient: takes the place of autograd. It is called like `loss`, and returns the Euclidean
            gradient of each moving point, as tensors or arrays. If it is True, `loss` returns
            (value, gradient).
        rtol: stop when the points have settled, and each mode's Riemannian gradient is below this
            share of its Lagrange multiplier. By default it is 1e-8 in double precision and 1e-6 in
            single.
        atol: also stop as soon as the Riemannian gradient's norm is below this.
        max_steps: give up after this many.
        precondition: takes one gradient for each moving point, and returns as many steps, as
            tensors or arrays. It is a fixed, positive definite linear map that is close to the
            inverse of the Hessian up to a factor, and it takes the place of S⁻¹.
        memory: how many past steps shape the next. Each takes two copies of the points.
        callback: is called with a `Solution` after each step. Returning True ends the run.
        progress: show a bar on the standard error.

    Returns:
        A `Solution`, which says why the run ended. A stall or `max_steps` also gives a
        `RuntimeWarning`.

    Example:
        >>> import gen_stiefel as gs
        >>> a = torch.arange(1.0, 6.0, dtype=torch.float64).diag()
        >>> x = gs.GeneralizedGrassmann().random(5, 2, dtype=torch.float64)
        >>> solution = gs.minimize(lambda x: (x * (a @ x)).sum(), x)
        >>> solution.converged, round(solution.value, 9)
        (True, 3.0)
    """
    for name, value, least in (
        ("rtol", rtol or 0, 0),
        ("atol", atol, 0),
        ("max_steps", max_steps, 0),
        ("memory", memory, 1),
    ):
        if not value >= least:
            raise ValueError(f"{name} must be at least {least}, not {value}")
    arguments = [points] if isinstance(points, Tensor) else list(points)
    # Whitening would blur the very small entries that a stiff problem's solution may have.
    moving = moving_points(arguments, manifold, whitens=not precondition)
    objective = Objective(Loss(loss, arguments, moving, gradient))

    with ExitStack() as stack:
        stack.enter_context(objective.loss.prepared())
        descent = Descent(objective, Preconditioner(objective, precondition), memory, rtol)
        stack.callback(lambda: objective.write(descent.here.positions))  # never end on a trial
        show = None
        if progress:
            show = stack.enter_context(progress_bar(descent.solution(), descent.rtol, atol))
        reason: Reason | None = None
        while not reason:
            if (atol and descent.gradient_norm() < atol) or descent.meets_tolerance():
                reason = "tolerance"
            else:
                reason = "max_steps" if descent.steps >= max_steps else descent.step()
            if callback and not reason and callback(descent.solution()):
                reason = "callback"
            if show:
                show(descent.solution(reason))
        objective.require_fixed_overlaps()
        solution = descent.solution(reason)
    if reason in ("stalled", "max_steps"):
        warnings.warn(f"minimize did not converge: {solution}", RuntimeWarning, stacklevel=3)
    return solution
