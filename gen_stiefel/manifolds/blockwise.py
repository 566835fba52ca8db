"""A weight of unequal blocks, as the product of their manifolds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from gen_stiefel.manifolds.layout import Layout
from gen_stiefel.manifolds.weights import Part, WeightManifold


@dataclass(frozen=True)
class Slice:
    """Views `size` entries from `start` along `dim`, or along each of its `interleaved` runs."""

    dim: int  # counted from the end, so that batches work too
    start: int
    size: int
    interleaved: int = 1

    def __call__(self, weight: Tensor) -> Tensor:
        if self.interleaved > 1:
            weight = torch.unflatten(weight, self.dim, (self.interleaved, -1))
        return weight.narrow(self.dim, self.start, self.size)


def _blockwise(method: str, results: int = 1) -> Callable[..., Any]:
    """Make the method that calls each block's, and lays the results out as the weight is."""

    def on_every_block(self: Blockwise, *tensors: Tensor, **options: Any) -> Any:
        tensors = tuple(self._checked(*(t for t in tensors if t is not None)))
        wholes = [tensors[0].new_empty(tensors[0].shape) for _ in range(results)]
        for view, block in self.parts:
            pieces = getattr(block, method)(*map(view, tensors), **options)
            for whole, piece in zip(wholes, pieces if results > 1 else [pieces], strict=True):
                view(whole).copy_(piece)
        return tuple(wholes) if results > 1 else wholes[0]

    return on_every_block


class Blockwise(WeightManifold):
    """Each of `blocks` holds one slice of a weight, with its own S and its own kept Gram matrix."""

    def __init__(self, shape: tuple[int, ...], parts: Sequence[Part]) -> None:
        super().__init__(Layout(shape))
        self.views = [view for view, _ in parts]
        self.blocks: Any = nn.ModuleList(block for _, block in parts)
        self.name, self.equation = parts[0][1].name, parts[0][1].equation

    @property
    def parts(self) -> Sequence[Part]:
        return list(zip(self.views, self.blocks, strict=True))

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "S":
            raise TypeError("each unequal block has its own S: assign to manifold.blocks[k].S")
        super().__setattr__(name, value)

    projx = _blockwise("projx")
    proju = _blockwise("proju")
    egrad2rgrad = _blockwise("egrad2rgrad")
    retr = _blockwise("retr")
    expmap = _blockwise("expmap")
    logmap = _blockwise("logmap")
    transp = _blockwise("transp")
    retr_transp = _blockwise("retr_transp", results=2)
    nearest_weight = _blockwise("nearest_weight")
    _sample = _blockwise("_sample")
    _first_axes = _blockwise("_first_axes")
    _inner_of_each = _blockwise("inner")

    def component_inner(self, x: Tensor, u: Tensor, v: Tensor | None = None) -> Tensor:
        """Give each entry its block's inner product, by which geoopt's Adam scales it."""
        products: Tensor = self._inner_of_each(x, u, v, keepdim=True)
        return products

    def inner(
        self, x: Tensor, u: Tensor, v: Tensor | None = None, *, keepdim: bool = False
    ) -> Tensor:
        products = self._values("inner", x, u, u if v is None else v).sum(-1)
        return products.reshape(products.shape + (1,) * self.ndim) if keepdim else products

    def constraint_error(self, x: Tensor) -> Tensor:
        return self._values("constraint_error", x).amax(-1)

    def weight_error(self, x: Tensor) -> Tensor:
        return torch.stack([block.weight_error(view(x)) for view, block in self.parts]).max()

    def extra_repr(self) -> str:
        description: str = self.blocks[0].extra_repr()
        return description

    def _normal_part(self, x: Tensor, u: Tensor) -> Tensor:
        return self._values("_normal_part", x, u).amax(-1)

    def _shape_fault(self, shape: Sequence[int]) -> str | None:
        faults = (block._shape_fault(block.layout.shape) for block in self.blocks)
        return next(filter(None, faults), None)

    def _values(self, method: str, *tensors: Tensor) -> Tensor:
        """Gather what a method gives for all the blocks' points, on a last axis."""
        tensors = tuple(self._checked(*tensors))
        batch = tensors[0].shape[: -self.ndim]
        values = (getattr(block, method)(*map(view, tensors)) for view, block in self.parts)
        return torch.cat([value.reshape(*batch, -1) for value in values], -1)

    def _only_by_parts(self, *arguments: Any, **options: Any) -> NoReturn:
        raise TypeError("unequal blocks are no batch of matrices: go through `manifold.parts`")

    to_points = from_points = gram = times = _root = _polar = _evaluate = _only_by_parts
