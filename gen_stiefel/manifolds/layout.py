"""How a layer's weight is read as points. Nothing else computes n or p."""

import math
from dataclasses import dataclass

from torch import Tensor

_BLOCK, _FILTER, _INPUT = range(3)


@dataclass(frozen=True)
class Layout:
    """A weight as `blocks` equal matrices of filters × inputs, each of which is one n×p point.

    By default the filters are the columns of the point, so a kernel (c_out, c_in, h, w) is
    weight.reshape(p, n).T. If `transposed`, they are its rows.
    """

    shape: tuple[int, ...]
    blocks: int = 1
    block_dim: int = 0  # the dimension that is cut into blocks
    filter_dim: int = 0  # the dimension that counts filters; all others are inputs
    transposed: bool = False
    interleaved: int = 1  # `block_dim` has this many runs, with a piece of every block in each
    stacked: bool = False  # dimension 0 counts experts, among which the blocks are shared out
    filter_rank: int = 1  # how many dimensions, from `filter_dim` on, count filters

    @property
    def block_shape(self) -> tuple[int, ...]:
        """The shape of one block, with its filters first."""
        sizes = [1, *self.shape[1:]] if self.stacked else list(self.shape)
        sizes[self.block_dim] //= self._cuts
        start, end = self.filter_dim, self.filter_dim + self.filter_rank
        return (math.prod(sizes[start:end]), *sizes[:start], *sizes[end:])

    @property
    def n(self) -> int:
        return self.block_shape[0] if self.transposed else math.prod(self.block_shape[1:])

    @property
    def p(self) -> int:
        return math.prod(self.block_shape) // self.n

    @property
    def channels(self) -> int:
        """A column of n entries is an image with this many channels."""
        return self.block_shape[0 if self.transposed else 1]

    @property
    def has_filters_as_rows(self) -> bool:
        """Whether the columns of the points are weight[0], weight[1] and so on."""
        return self._is_in_order and not self.transposed

    def to_matrix(self, weight: Tensor) -> Tensor:
        """Return (..., n, p), or (..., blocks, n, p): a view, if the strides allow it."""
        batch = weight.shape[: -len(self.shape)]
        if not self._is_in_order:
            sizes, order = self._axes()
            weight = weight.reshape(*batch, *sizes).permute(*range(len(batch)), *order)
        blocks, (filters, *inputs) = [self.blocks] * (self.blocks > 1), self.block_shape
        rows = weight.reshape(*batch, *blocks, filters, math.prod(inputs))
        return rows if self.transposed else rows.mT

    def from_matrix(self, matrix: Tensor) -> Tensor:
        batch = matrix.shape[: -3 if self.blocks > 1 else -2]
        weight = matrix if self.transposed else matrix.mT
        if not self._is_in_order:
            sizes, order = self._axes()
            weight = weight.reshape(*batch, *[sizes[axis] for axis in order])
            weight = weight.movedim(tuple(range(-len(order), 0)), order)
        return weight.reshape(*batch, *self.shape)

    @property
    def _cuts(self) -> int:
        return self.blocks // self.shape[0] if self.stacked else self.blocks

    @property
    def _is_in_order(self) -> bool:
        return not (self.block_dim or self.filter_dim) and self.interleaved == self.filter_rank == 1

    def _axes(self) -> tuple[list[int], tuple[int, ...]]:
        """Split the shape into axes that each count blocks, filters or inputs, and sort them so."""
        sizes, roles = [], []
        for dim, size in enumerate(self.shape):
            role = _FILTER if 0 <= dim - self.filter_dim < self.filter_rank else _INPUT
            if dim == self.block_dim and self._cuts > 1:
                sizes += [self.interleaved, self._cuts, size // (self.interleaved * self._cuts)]
                roles += [role, _BLOCK, role]
            else:
                sizes += [size]
                roles += [_BLOCK if self.stacked and dim == 0 else role]
        axes = range(-len(sizes), 0)
        return sizes, tuple(a for role in range(3) for a in axes if roles[a] == role)
