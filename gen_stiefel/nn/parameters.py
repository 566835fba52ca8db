"""How a layer of ours comes by its constrained parameters."""

import torch
from torch import Tensor, nn

from gen_stiefel.backend.precision import working_dtype
from gen_stiefel.layers.binding import bind
from gen_stiefel.manifolds.stiefel import FrameManifold


def register_point(layer: nn.Module, name: str, empty: Tensor, manifold: FrameManifold) -> None:
    """Add a parameter that keeps its manifold through copies, casts, loads and sharding."""
    layer.register_parameter(name, nn.Parameter(empty))
    manifold.layer_name = type(layer).__name__
    bind(layer, name, manifold, is_owner=True)


def random_like(weight: Tensor, manifold: FrameManifold) -> Tensor:
    """Draw a uniform point, in the precision in which `weight` is stepped."""
    dtype = working_dtype(weight.dtype)
    return manifold.random(*weight.shape, dtype=dtype, device=weight.device).as_subclass(
        torch.Tensor
    )
