"""Layers with no parameters, which keep the norm of their input and of its gradient."""

import torch
from torch import Tensor, nn
from torch.nn.common_types import _size_2_t
from torch.overrides import handle_torch_function, has_torch_function_unary


def max_min(x: Tensor, dim: int) -> Tensor:
    """Sort each pair that the two halves of `dim` form."""
    if has_torch_function_unary(x):  # `lipschitz_bound` must see one operation, and not its parts
        whole: Tensor = handle_torch_function(max_min, (x,), x, dim)
        return whole
    if x.shape[dim] % 2:
        raise ValueError(f"MaxMin pairs channels, so it needs an even number, not {x.shape[dim]}")
    first, second = x.chunk(2, dim)
    # Faster than `maximum` and `minimum`, and at a tie its Jacobian is still a permutation.
    excess = (second - first).relu()
    return torch.cat([first + excess, second - excess], dim)


class MaxMin(nn.Module):
    """The activation (a, b) ↦ (max(a, b), min(a, b)) of Anil, Lucas and Grosse (2019).

    `a` and `b` are the two halves of the dimension `dim`, by default the channels. It only permutes
    its inputs, so unlike ReLU it loses nothing of a gradient.
    """

    def __init__(self, dim: int = 1) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, x: Tensor) -> Tensor:
        return max_min(x, self.dim)

    def extra_repr(self) -> str:
        return f"dim={self.dim}"


class NormPool2d(nn.Module):
    """Replace each window of an image by its 2-norm. The windows tile the image."""

    def __init__(self, kernel_size: _size_2_t) -> None:
        super().__init__()
        self.kernel_size = pair(kernel_size, "kernel_size")

    def forward(self, x: Tensor) -> Tensor:
        require_tiling(x, self.kernel_size, "NormPool2d's kernel_size")
        height, width = self.kernel_size
        windows = torch.unflatten(torch.unflatten(x, -1, (-1, width)), -3, (-1, height))
        norms: Tensor = torch.linalg.vector_norm(windows, dim=(-3, -1))
        return norms

    def extra_repr(self) -> str:
        return f"kernel_size={self.kernel_size}"


def pair(size: object, name: str, least: int = 1) -> tuple[int, int]:
    """Read an argument that is given once, or for the height and then the width."""
    match (size, size) if isinstance(size, int) else size:
        case [int(height), int(width)] if min(height, width) >= least:
            return height, width
    raise ValueError(f"{name} must be one or two integers of at least {least}, not {size!r}")


def require_tiling(images: Tensor, tile: tuple[int, int], name: str) -> None:
    height, width = images.shape[-2:]
    if height % tile[0] or width % tile[1]:
        raise ValueError(f"{name} {tile} must divide the image's sides, {height}×{width}")
