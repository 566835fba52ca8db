"""The regulariser of Cho and Lee (2017), which takes the place of weight decay on G(1,n)."""

from typing import Any

import torch
from torch import Tensor, nn

from gen_stiefel.backend.precision import full_precision
from gen_stiefel.backend.products import matmul, minus_identity
from gen_stiefel.geometry.metric import EUCLIDEAN
from gen_stiefel.layers.binding import manifolds_of, values_of
from gen_stiefel.manifolds import Sphere
from gen_stiefel.optim.options import check_option


def orthogonality_penalty(model: nn.Module, strength: float = 0.1) -> Tensor:
    """Return Σ (strength/2)·‖YᵀY − I‖²_F over the Grassmann and sphere layers, for the loss.

    It pushes the filters of each layer apart. With no such layer it is zero. Filters whose
    lengths are kept count by their directions.
    """
    check_option("penalty", strength, called="strength")
    spheres: dict[Sphere, Any] = {
        part: (view, layer._parameters[name])
        for layer in model.modules()
        for name, manifold in manifolds_of(layer).items()
        for view, part in manifold.parts
        if isinstance(part, Sphere)
    }
    # A compiler cannot trace the shortcuts, nor can torch.func transform them.
    is_traced = torch.compiler.is_compiling() or any(
        torch.func.debug_unwrap(weight) is not weight for _, weight in spheres.values()
    )
    term = _traceable if is_traced else _SquaredGramError.apply
    total = torch.zeros(())
    for manifold, (view, weight) in spheres.items():
        rows = manifold.to_points(view(values_of(weight)))
        has_lengths = manifold.keeps_gram or manifold.scale
        y = (nn.functional.normalize(rows, dim=-1) if has_lengths else rows).mT
        n, p = y.shape[-2:]
        # With p > n the other Gram matrix is smaller, and its term differs by a constant.
        total = total + (term(y) if p <= n else term(y.mT) + (p - n) * y.shape[:-2].numel())
    return strength / 2 * total


def _traceable(y: Tensor) -> Tensor:
    with torch.autocast(y.device.type, enabled=False):
        return minus_identity(y.mT @ y).square().sum()


class _SquaredGramError(torch.autograd.Function):
    """‖YᵀY − I‖²_F. Its symmetry halves the work that autograd would do."""

    @staticmethod
    def forward(ctx: Any, y: Tensor) -> Tensor:
        excess = _gram_error(y)
        ctx.save_for_backward(y, excess)
        return excess.square().sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        y, excess = ctx.saved_tensors
        if torch.is_grad_enabled():  # a second derivative must see through it
            excess = _gram_error(y)
        with full_precision(y.device):
            return matmul(y, 4 * grad * excess)


def _gram_error(y: Tensor) -> Tensor:
    with full_precision(y.device):
        return minus_identity(EUCLIDEAN.gram(y))
