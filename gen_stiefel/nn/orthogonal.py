"""Linear layers and convolutions whose singular values, as operators, are all 1."""

import math
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.common_types import _size_2_t

from gen_stiefel.backend.precision import full_precision, working_dtype
from gen_stiefel.manifolds import GeneralizedGrassmann, GeneralizedStiefel
from gen_stiefel.manifolds.layout import Layout
from gen_stiefel.nn import paraunitary
from gen_stiefel.nn.isometries import pair, require_tiling
from gen_stiefel.nn.parameters import random_like, register_point


class OrthogonalLinear(nn.Linear):
    """An `nn.Linear` whose weight has orthonormal rows, or columns if those are fewer."""

    manifold: GeneralizedStiefel

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        register_point(self, "weight", self.weight.detach(), _orthonormal(self.weight.shape))

    @torch.no_grad()
    def reset_parameters(self) -> None:
        self.weight.copy_(random_like(self.weight, _orthonormal(self.weight.shape)))
        if self.bias is not None:
            self.bias.zero_()


class OrthogonalConv2d(nn.Module):
    """A convolution that is orthogonal as an operator on images, with `nn.Conv2d`'s arguments.

    With circular padding, the default, every singular value is 1. With zero padding the largest
    is at most 1. Arguments for which that is impossible are refused.

    The kernel is a product of convolutions that are each orthogonal, as in BCOP (Li et al., 2019)
    and AOC (Boissin et al., 2025). The factors are points of manifolds, so they need an optimizer
    from `gen_stiefel.optim` or `geoopt.optim`, and the forward pass only multiplies them:

    - `embedding`, a 1×1 isometry into more channels, where the layer has more outputs than inputs.
    - `subspaces`, each of which is shifted by one pixel, and so adds a row or a column of taps.
    - `mixing`, an orthonormal matrix that maps each stride's block of pixels to the outputs.

    Args:
        padding: by default "same", which with a stride divides the image's sides by it.
        padding_mode: "circular" or "zeros".

    Example:
        >>> layer, x = OrthogonalConv2d(4, 16, 3, stride=2), torch.randn(1, 4, 8, 8)
        >>> torch.allclose(layer(x).norm(), x.norm())
        True
        >>> layer.to_conv2d()
        Conv2d(4, 16, kernel_size=(3, 3), stride=(2, 2), padding=(1, 1), padding_mode=circular)
    """

    embedding: Tensor | None
    subspaces: Tensor | None
    mixing: Tensor | None

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: _size_2_t,
        stride: _size_2_t = 1,
        padding: Literal["same", "valid"] | _size_2_t = "same",
        dilation: _size_2_t = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: Literal["circular", "zeros"] = "circular",
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if (
            min(in_channels, out_channels, groups) < 1
            or in_channels % groups
            or out_channels % groups
        ):
            raise ValueError(
                f"in_channels={in_channels} and out_channels={out_channels} must be positive "
                f"multiples of groups={groups}"
            )
        if padding_mode not in ("circular", "zeros"):
            raise ValueError(
                f'padding_mode must be "circular" or "zeros", not {padding_mode!r}: any other '
                "counts the border twice, which lifts the norm above 1"
            )
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size = pair(kernel_size, "kernel_size")
        self.stride, self.dilation = pair(stride, "stride"), pair(dilation, "dilation")
        self.padding_mode = padding_mode
        self.padding = self._checked_padding(padding)

        # The taps of `mixing`. No pixel may be read by two of them, even for different outputs.
        self._block = tuple(
            min(size, step // math.gcd(step, spacing))
            for size, step, spacing in zip(
                self.kernel_size, self.stride, self.dilation, strict=True
            )
        )
        self._register_factors({"device": device, "dtype": dtype})
        self.bias = (
            nn.Parameter(torch.empty(out_channels, device=device, dtype=dtype)) if bias else None
        )
        self.reset_parameters()

    def _register_factors(self, like: dict[str, Any]) -> None:
        inputs, outputs = self.in_channels // self.groups, self.out_channels // self.groups
        pixels = math.prod(self._block)
        if self._block != self.stride and outputs > inputs * pixels:
            raise ValueError(
                f"with stride={self.stride}, kernel_size={self.kernel_size} and "
                f"dilation={self.dilation} some pixels are never read, so at most "
                f"{self.in_channels * pixels} output channels can be orthogonal, not "
                f"{self.out_channels}"
            )
        shifts = sum(self.kernel_size) - sum(self._block)
        channels = max(inputs, outputs // pixels) if shifts else inputs
        if shifts and channels < 2:
            raise ValueError(
                f"with one channel in each group, an orthogonal {self.kernel_size} kernel can only "
                "shift the image: use fewer groups, or a kernel_size equal to the stride"
            )

        def add(name: str, is_needed: bool, *shape: int) -> None:
            if not is_needed:
                self.register_parameter(name, None)
                return
            empty = torch.empty(shape, **like)
            if name == "subspaces":
                register_point(self, name, empty, GeneralizedGrassmann())
            else:
                register_point(self, name, empty, _orthonormal(shape, self.groups))

        add("embedding", channels > inputs, self.groups * channels, inputs)
        add("subspaces", shifts > 0, shifts, self.groups, channels, channels // 2)
        # After an embedding, a square 1×1 matrix would add nothing.
        add("mixing", channels == inputs or pixels > 1, self.out_channels, pixels * channels)

    def _checked_padding(self, padding: str | _size_2_t) -> tuple[int, int] | str:
        reach = [d * (k - 1) for d, k in zip(self.dilation, self.kernel_size, strict=True)]
        if padding == "same":
            if self.stride == (1, 1) and any(extent % 2 for extent in reach):
                return "same"  # one side gets more, which `nn.Conv2d` can say in no other way
            padding = reach[0] // 2, reach[1] // 2
        sides = pair(0 if padding == "valid" else padding, "padding", least=0)
        if self.padding_mode == "zeros":
            return sides
        # Orthonormal rows survive the loss of some outputs. Orthonormal columns do not.
        needs_every_output = self.out_channels > self.in_channels * math.prod(self.stride)
        for side, extent, step in zip(sides, reach, self.stride, strict=True):
            if 2 * side > extent or (needs_every_output and 2 * side <= extent - step):
                raise ValueError(
                    f"with padding={sides}, a circular convolution "
                    f"{'repeats' if 2 * side > extent else 'drops'} outputs and is not orthogonal. "
                    'Use padding="same", or padding_mode="zeros" for a norm of at most 1.'
                )
        return sides

    @torch.no_grad()
    def reset_parameters(self) -> None:
        for factor in (self.embedding, self.mixing):
            if factor is not None:
                factor.copy_(random_like(factor, _orthonormal(factor.shape, self.groups)))
        if self.subspaces is not None:
            self.subspaces.copy_(random_like(self.subspaces, GeneralizedGrassmann()))
        if self.bias is not None:
            self.bias.zero_()

    @property
    def weight(self) -> Tensor:
        """The kernel, as `nn.Conv2d` holds it. It is composed anew each time, so is read-only."""
        return self._kernel().contiguous()

    def _kernel(self) -> Tensor:
        """Return the kernel in channels-last memory."""
        first = self.embedding if self.mixing is None else self.mixing
        assert first is not None
        dtype = working_dtype(first.dtype)
        with full_precision(first.device):
            matrices = torch.unflatten(first.to(dtype), 0, (self.groups, -1))
            if self.mixing is None:  # then grow the transpose, which is as orthogonal
                matrices = matrices.mT
            kernel = torch.unflatten(matrices, -1, (*self._block, -1))
            if self.subspaces is not None:
                rows = self.kernel_size[0] - self._block[0]
                kernel = paraunitary.grow(kernel, self.subspaces.to(dtype), rows)
            if self.mixing is None:
                kernel = kernel.transpose(1, -1)
            elif self.embedding is not None:
                embedding = torch.unflatten(self.embedding.to(dtype), 0, (self.groups, -1))
                kernel = paraunitary.times(kernel, embedding)
        return kernel.flatten(0, 1).permute(0, 3, 1, 2).to(first.dtype)

    def forward(self, x: Tensor) -> Tensor:
        # A channels-last kernel would make the output so, whatever the input is.
        kernel = self.weight if x.is_contiguous() else self._kernel()
        padding = self.padding
        if self.padding_mode == "circular":
            require_tiling(x, self.stride, "with circular padding, the stride")
            x, padding = F.pad(x, self._margins(), "circular"), (0, 0)
        return F.conv2d(x, kernel, self.bias, self.stride, padding, self.dilation, self.groups)

    def _margins(self) -> list[int]:
        if isinstance(self.padding, str):
            totals = [d * (k - 1) for d, k in zip(self.dilation, self.kernel_size, strict=True)]
        else:
            totals = [2 * side for side in self.padding]
        return [side for total in totals[::-1] for side in (total // 2, total - total // 2)]

    @torch.no_grad()
    def to_conv2d(self) -> nn.Conv2d:
        """Return a plain convolution that computes the same, from a copy of the kernel."""
        plain = nn.Conv2d(
            self.in_channels,
            self.out_channels,
            self.kernel_size,
            self.stride,
            self.padding,
            self.dilation,
            self.groups,
            self.bias is not None,
            self.padding_mode,
            device="meta",
        )
        plain.weight = nn.Parameter(self.weight.clone())
        if self.bias is not None:
            plain.bias = nn.Parameter(self.bias.clone())
        return plain.train(self.training)

    def extra_repr(self) -> str:
        names = "kernel_size", "stride", "padding", "dilation", "groups", "padding_mode"
        options = ", ".join(f"{name}={getattr(self, name)}" for name in names)
        return f"{self.in_channels}, {self.out_channels}, {options}"


def _orthonormal(shape: tuple[int, ...], blocks: int = 1) -> GeneralizedStiefel:
    """The stacks of `blocks` matrices whose short sides are orthonormal."""
    rows, columns = shape
    layout = Layout((rows, columns), blocks, transposed=rows // blocks > columns)
    return GeneralizedStiefel(layout=layout)
