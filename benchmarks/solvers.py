"""Time `minimize` beside pymanopt, and the eigenproblem recipe beside SciPy's eigsh.

python -m benchmarks.solvers
"""

import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import autograd.numpy as anp
import numpy as np
import pymanopt
import scipy.sparse.linalg
import torch
import tyro

import gen_stiefel as gs
from benchmarks import report, solver_problems
from benchmarks.timing import Case, describe_machine
from gen_stiefel.overlaps.sparse import definite_factors

sys.path.insert(0, str(Path(__file__).parents[1] / "recipes"))  # scripts, which import one another
from eigenproblem import ACCURACY, lowest_eigenpairs
from matrix_market import read_hermitian

GRADIENT_NORM = 1e-8
MOST_TURNS, BUDGET = 9, 3.0  # a contender sits out once it has had this many seconds
PEERS = {
    "conjugate gradient": pymanopt.optimizers.ConjugateGradient,
    "trust regions": pymanopt.optimizers.TrustRegions,
}
BACKENDS = {"autograd": anp.array, "pytorch": torch.tensor, "numpy": np.array}
BY_HAND = "numpy"  # pymanopt's back end with the gradient and the Hessian written out

Run = Callable[[], tuple[Any, Any]]


class Result(NamedTuple):
    name: str
    seconds: float
    note: str
    converged: bool = True


def _timed(runs: dict[str, Run]) -> dict[str, tuple[float, Any]]:
    """Let the runs take turns, and return each one's median seconds and last result."""
    samples: dict[str, list[float]] = {name: [] for name in runs}
    results = {}
    for _ in range(MOST_TURNS):
        for name, run in runs.items():
            if sum(samples[name]) < BUDGET:
                start = time.perf_counter()
                results[name] = run()
                samples[name].append(time.perf_counter() - start)
    return {name: (statistics.median(samples[name]), results[name]) for name in runs}


def _ours(problem: solver_problems.Smooth, backend: str, by_hand: bool) -> Run:
    manifold = gs.GeneralizedGrassmann() if problem.subspace else gs.GeneralizedStiefel()
    data = map(BACKENDS[backend], problem.data)
    function = partial(problem.both if by_hand else problem.cost, *data)
    loss = (lambda x: function(x.numpy())) if backend == "numpy" else function

    def run() -> tuple[Any, int]:
        x = torch.tensor(problem.start)
        solution = gs.minimize(
            loss, x, manifold=manifold, gradient=by_hand, rtol=0, atol=GRADIENT_NORM
        )
        return x.numpy(), solution.steps

    return run


def _peer(
    problem: solver_problems.Smooth, manifold: Any, solver: Any, backend: str, limit: float
) -> Run:
    data = list(map(BACKENDS[backend], problem.data))
    decorate = getattr(pymanopt.function, backend)(manifold)
    derivatives = {}
    if backend == BY_HAND:
        derivatives = {
            "euclidean_gradient": decorate(lambda x: problem.gradient(*data, x)),
            "euclidean_hessian": decorate(lambda x, u: problem.hessian(*data, x, u)),
        }
    task = pymanopt.Problem(manifold, decorate(lambda x: problem.cost(*data, x)), **derivatives)

    def run() -> tuple[Any, int]:
        result = solver(
            max_time=limit,
            max_iterations=10**6,
            max_cost_evaluations=10**7,
            min_gradient_norm=GRADIENT_NORM,
            min_step_size=1e-16,
            verbosity=0,
        ).run(task, initial_point=problem.start.copy())
        return result.point, result.iterations

    return run


def _race(problem: solver_problems.Smooth, limit: float) -> Iterator[Result]:
    """Run all from one start, and measure every end point by the same formulas."""
    kind = pymanopt.manifolds.Grassmann if problem.subspace else pymanopt.manifolds.Stiefel
    manifold = kind(*problem.start.shape)
    runs = {
        "minimize": _ours(problem, "pytorch", by_hand=False),
        "minimize, by hand in torch": _ours(problem, "pytorch", by_hand=True),
        "minimize, by hand in NumPy": _ours(problem, "numpy", by_hand=True),
    }
    for name, solver in PEERS.items():
        for backend in BACKENDS:
            runs[f"{name}, {backend}"] = _peer(problem, manifold, solver, backend, limit)
    for name, (seconds, (x, steps)) in _timed(runs).items():
        norm = np.linalg.norm(manifold.projection(x, problem.gradient(*problem.data, x)))
        note = f"gradient norm {norm:.1e} after {steps} steps"
        yield Result(name, seconds, note, converged=norm <= 1.01 * GRADIENT_NORM)


def _beside_eigsh(pair: solver_problems.Pair) -> Iterator[Result]:
    a, s, count, shift = pair
    mass = scipy.sparse.eye_array(a.shape[0]) if s is None else s
    eigsh = partial(scipy.sparse.linalg.eigsh, a.astype(mass.dtype), count, s, sigma=shift)

    def tuned() -> tuple[Any, Any]:
        """With the recipe's own factorisation, and no more than its accuracy."""
        solve = definite_factors(a - shift * mass).solve
        inverse = scipy.sparse.linalg.LinearOperator(a.shape, solve, dtype=mass.dtype)
        return eigsh(OPinv=inverse, tol=ACCURACY)

    recipe = partial(lowest_eigenpairs, a, s, count)
    timed = _timed({"recipe": recipe, "eigsh, shift-invert": eigsh, "eigsh, tuned": tuned})
    values = {name: np.sort(np.asarray(found).real) for name, (_, (found, _)) in timed.items()}
    for name, (seconds, _) in timed.items():
        difference = solver_problems.relative_difference(
            values[name], values["eigsh, shift-invert"]
        )
        note = f"differs from eigsh by {difference:.0e}" if difference else ""
        yield Result(name, seconds, note, converged=difference <= ACCURACY)


def _case(name: str, results: list[Result]) -> tuple[Case, dict[str, Any]]:
    """The rivals of each of ours are the peers that got there."""
    ours = [r.name for r in results if r.name.startswith(("minimize", "recipe"))]
    arrived = [r.name for r in results if r.converged]
    rivals = {name: [n for n in arrived if n not in ours] for name in ours if name in arrived}
    notes = {r.name: r.note + ("" if r.converged else ": not converged") for r in results}
    measured = {r.name: {"seconds": r.seconds, "note": notes[r.name]} for r in results}
    return Case(name, {}, rivals), measured


def main(
    inputs: str = "",
    limit: float = 8.0,
    lund: Path | None = None,
    out: Path = Path("runs/benchmarks"),
) -> None:
    """Add the suites `minimize` and `eigenproblem` to results.csv in `out`.

    Args:
        inputs: run only the problems whose name, after the suite's, contains this.
        limit: the seconds after which a peer is stopped.
        lund: a folder with the Harwell-Boeing lund_a.mtx and lund_b.mtx, to time as well.
    """
    warnings.filterwarnings("ignore", module="pymanopt")
    machine = describe_machine(torch.device("cpu"), ("pymanopt", "scipy"))
    pairs = solver_problems.hard_pairs() | solver_problems.large_pairs()
    if lund:
        a, s = (read_hermitian(lund / f"lund_{name}.mtx").tocsc() for name in "ab")
        pairs["LUND"] = solver_problems.Pair(a, s, 5)
    suites = {
        "minimize": {p.name: _race(p, limit) for p in solver_problems.smooth_problems()},
        "eigenproblem": {name: _beside_eigsh(pair) for name, pair in pairs.items()},
    }
    for suite, races in suites.items():
        for name, race in races.items():
            if inputs in f"{suite}: {name}":
                report.record(out, suite, *_case(name, list(race)), machine)


if __name__ == "__main__":
    tyro.cli(main)
