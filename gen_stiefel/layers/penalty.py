"""The regulariser of Cho and Lee (2017), which takes the place of weight decay on G(1,n)."""

from typing import Any

import torch
from torch import Tensor, nn

from gen_stiefel.geometry.overlap import IDENTITY
from gen_stiefel.geometry.precision import full_precision
from gen_stiefel.geometry.products import matmul, minus_identity
from gen_stiefel.layers.binding import constrained_layers
from gen_stiefel.layers.selection import layout_of
from gen_stiefel.manifolds import Sphere
from gen_stiefel.optim.options import check_option


def orthogonality_penalty(model: nn.Module, strength: float = 0.1) -> Tensor:
    """Return Σ (strength/2)·‖YᵀY − I‖²_F over the Grassmann and sphere layers, for the loss.

    It pushes the filters of each layer apart. With no such layer it is zero.
    """
    check_option("penalty", strength, called="strength")
    terms = [
        _SquaredGramError.apply(layout_of(layer).to_matrix(layer.weight))
        for _, layer in constrained_layers(model)
        if isinstance(layer.manifold, Sphere)
    ]
    return strength / 2 * sum(terms, torch.zeros(()))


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
        return minus_identity(IDENTITY.gram(y))
