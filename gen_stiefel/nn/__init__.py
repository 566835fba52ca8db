"""Layers for the jobs that need a constraint: decorrelated features and certified networks."""

from gen_stiefel.nn.isometries import MaxMin, NormPool2d
from gen_stiefel.nn.lipschitz import certified_radius
from gen_stiefel.nn.orthogonal import OrthogonalConv2d, OrthogonalLinear
from gen_stiefel.nn.whitening import WhiteningLinear

__all__ = [
    "MaxMin",
    "NormPool2d",
    "OrthogonalConv2d",
    "OrthogonalLinear",
    "WhiteningLinear",
    "certified_radius",
]
