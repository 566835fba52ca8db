"""Orthogonal kernels as products of short ones (Li et al., 2019).

For a projector P, the two taps [I − P, P] shift P's subspace by a pixel and leave the rest where it
is. That is orthogonal, and so is any composition of such convolutions.

Kernels here are shaped (groups, outputs, height, width, inputs).
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from gen_stiefel.backend.products import identity_like, matmul

_HEIGHT, _WIDTH = -3, -2


def grow(kernel: Tensor, bases: Tensor, rows: int) -> Tensor:
    """Give a kernel a row of taps for each of the first `rows` bases, and a column for the others.

    `bases` is (count, groups, inputs, rank), with orthonormal columns.
    """
    projectors = _product(bases, bases.mT).unbind()
    for projector in projectors[:rows]:
        kernel = _add_tap(kernel, projector, _HEIGHT)
    if rows == len(projectors):
        return kernel
    # Composing the columns among themselves first leaves one product, and one pass, at full size.
    first, *others = projectors[rows:]
    line = torch.stack([identity_like(first) - first, first], _WIDTH).unsqueeze(_HEIGHT)
    for projector in others:
        line = _add_tap(line, projector, _WIDTH)
    pairs = torch.unflatten(times(kernel, line.flatten(2)), -1, line.shape[-2:])
    last = kernel.shape[_WIDTH] - 1
    if not last:
        return pairs.squeeze(-3)
    shifted = [F.pad(taps, (0, 0, i, last - i)) for i, taps in enumerate(pairs.unbind(-3))]
    return torch.stack(shifted).sum(0)


def times(kernel: Tensor, matrices: Tensor) -> Tensor:
    """Multiply each tap on the right by its group's matrix."""
    return torch.unflatten(_product(kernel.flatten(1, -2), matrices), 1, kernel.shape[1:-1])


def _add_tap(kernel: Tensor, projector: Tensor, axis: int) -> Tensor:
    moved = times(kernel, projector)
    kept, arriving = (kernel - moved).unbind(axis), moved.unbind(axis)
    inner = map(torch.add, kept[1:], arriving[:-1], strict=True)
    return torch.stack([kept[0], *inner, arriving[-1]], axis)


def _product(a: Tensor, b: Tensor) -> Tensor:
    product: Tensor = a @ b if torch.compiler.is_compiling() else _Product.apply(a, b)
    return product


class _Product(torch.autograd.Function):
    """a @ b by the backend's fastest route, which it takes only where autograd is not looking."""

    generate_vmap_rule = True

    @staticmethod
    def forward(a: Tensor, b: Tensor) -> Tensor:
        return matmul(a, b).detach()  # it may be a view, which forward mode would trip over

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        a, b = ctx.saved_tensors
        return matmul(grad, b.mT), matmul(a.mT, grad)

    @staticmethod
    def jvp(ctx: Any, a_tangent: Tensor, b_tangent: Tensor) -> Tensor:
        a, b = ctx.saved_tensors
        return matmul(a_tangent, b) + matmul(a, b_tangent)
