"""Generalized Stiefel, sphere and Grassmann manifolds for geoopt, with fast Cayley optimizers."""

from gen_stiefel import nn, optim
from gen_stiefel.layers import guard
from gen_stiefel.layers.convert import constrain, project_, release
from gen_stiefel.layers.measures import constraint_error, overlap_condition, overlap_matrix
from gen_stiefel.layers.param_groups import param_groups
from gen_stiefel.layers.penalty import orthogonality_penalty
from gen_stiefel.layers.summary import Report
from gen_stiefel.layers.views import View
from gen_stiefel.manifolds import (
    GeneralizedGrassmann,
    GeneralizedStiefel,
    Grassmann,
    Sphere,
)
from gen_stiefel.nn.lipschitz import lipschitz_bound
from gen_stiefel.overlaps.kronecker import Kronecker
from gen_stiefel.overlaps.operator import Operator
from gen_stiefel.solver import Solution, minimize

__version__ = "0.3.0"
__all__ = [
    "GeneralizedGrassmann",
    "GeneralizedStiefel",
    "Grassmann",
    "Kronecker",
    "Operator",
    "Report",
    "Solution",
    "Sphere",
    "View",
    "constrain",
    "constraint_error",
    "lipschitz_bound",
    "minimize",
    "nn",
    "optim",
    "orthogonality_penalty",
    "overlap_condition",
    "overlap_matrix",
    "param_groups",
    "project_",
    "release",
]

guard.install()
