"""`minimize`: Riemannian L-BFGS, for problems with no network."""

from gen_stiefel.solver.minimization import minimize
from gen_stiefel.solver.solution import Solution

__all__ = ["Solution", "minimize"]
