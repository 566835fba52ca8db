"""Watching a constrained model."""

import torch
from torch import Tensor, nn

from gen_stiefel.backend.precision import full_precision, working_dtype
from gen_stiefel.layers.binding import (
    constrained_weights,
    manifold_parameters,
    manifolds_of,
    require_values,
)
from gen_stiefel.manifolds.stiefel import FrameManifold


@torch.no_grad()
def constraint_errors(model: nn.Module) -> dict[str, float]:
    """Return the largest entry of |XᵀSX − I|, or of |yᵀy − 1|, by parameter name."""
    errors = {
        name: float(param.manifold.weight_error(require_values(name, param)))
        for name, param in manifold_parameters(model)
    }
    if not errors:  # an error of 0 would pass every check
        raise ValueError("the model has no constrained parameter: call gen_stiefel.constrain")
    return errors


def constraint_error(model: nn.Module) -> float:
    """Return the largest entry of `|XᵀSX − I|`, or of `|yᵀy − 1|`, in the model.

    It is measured in double precision, and is NaN if a weight is. For a kept Gram matrix it is the
    largest change of an entry, over the largest entry.
    """
    errors = list(constraint_errors(model).values())
    return float(torch.tensor(errors, dtype=torch.float64, device="cpu").max())


@torch.no_grad()
def overlap_matrix(layer: nn.Module, name: str = "weight", block: int | None = None) -> Tensor:
    """Return the S of a layer's constrained parameter as a dense n×n matrix.

    Unequal blocks have one each, and `block` says which.
    """
    if name not in manifolds_of(layer):
        raise ValueError(f"this {type(layer).__name__} has no constrained parameter {name!r}")
    parts = manifolds_of(layer)[name].parts
    if block not in range(len(parts)) and (block is not None or len(parts) > 1):
        raise ValueError(f"block must be from 0 to {len(parts) - 1} for {name!r}, not {block}")
    weight, (_, manifold) = layer.get_parameter(name), parts[block or 0]
    assert manifold.layout
    eye = torch.eye(manifold.layout.n, dtype=working_dtype(weight.dtype), device=weight.device)
    if not isinstance(manifold, FrameManifold):
        return eye
    with full_precision(weight.device):
        s = manifold.overlap.metric(eye).apply(eye)
    return (s + s.mH) / 2


@torch.no_grad()
def overlap_condition(model: nn.Module) -> dict[str, float]:
    """Return cond(S) for each Stiefel layer, by name, without forming a large S.

    A dense overlap or factor larger than 1024×1024 gets a close estimate from below. Of unequal
    blocks, the worst counts.
    """
    conditions = {}
    for name, weight, manifold in constrained_weights(model):
        if frames := [part for _, part in manifold.parts if isinstance(part, FrameManifold)]:
            values = require_values(name, weight)
            with full_precision(weight.device):
                conditions[name] = max(frame.overlap.condition(values) for frame in frames)
    return conditions
