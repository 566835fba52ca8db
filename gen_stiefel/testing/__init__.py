"""Property checks and Hypothesis strategies, for your own manifolds and models as for ours.

Needs the `testing` extra, which installs Hypothesis.
"""

from gen_stiefel.testing.axioms import assert_feasible, check_manifold
from gen_stiefel.testing.strategies import overlaps, points, shapes, tangents

__all__ = ["assert_feasible", "check_manifold", "overlaps", "points", "shapes", "tangents"]
