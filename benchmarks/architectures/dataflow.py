"""What a forward pass does with each parameter, found by watching it. Nothing here knows of views.

Every entry of a parameter gets a number, which follows it through reshaping. A matrix product or a
convolution shows which entries make one filter of which matrix. Its outputs then carry their
filters' numbers, until something first takes them apart.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

aten = torch.ops.aten
_PRODUCTS = {aten.mm: 0, aten.bmm: 0, aten.addmm: 1, aten.baddbmm: 1}  # where the factors begin
_COPIES = {aten._unsafe_view, aten.unsafe_split, aten.unsafe_split_with_sizes}
_OPAQUE = {aten.as_strided, aten.view_as_complex}
_KEEP_PLACES = {aten._to_copy, aten.clone, aten.native_batch_norm, aten._native_batch_norm_legit}


class Use(NamedTuple):
    """For each entry of a parameter, or -1 where the pass did not multiply by it."""

    filter: Tensor
    matrix: Tensor
    projection: Tensor  # the part of its matrix's outputs that is used together


class _Numbers(NamedTuple):
    values: Tensor
    are_outputs: bool


class _Watcher(TorchDispatchMode):
    def __init__(self, params: list[Tensor]) -> None:
        super().__init__()
        self.numbers, size = WeakIdKeyDictionary(), 0
        for param in params:
            entries = torch.arange(size, size := size + param.numel()).view(param.shape)
            self.numbers[param] = _Numbers(entries, False)
        self.filter, self.matrix = torch.full((2, size), -1)
        self.pieces: set[tuple[int, ...]] = set()
        self.last = -1  # an entry of the weight that was applied last

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, kind = func(*args, **(kwargs or {})), func.overloadpacket
        known = [self.numbers.get(arg) if isinstance(arg, Tensor) else None for arg in args]
        if not any(known):
            return result
        if kind in _PRODUCTS:
            left, right = known[_PRODUCTS[kind] :][:2]
            if right and not right.are_outputs:
                self._apply(right.values.mT, result, lambda filters: filters.unsqueeze(-2))
            elif left and not left.are_outputs:
                self._apply(left.values, result, lambda filters: filters.unsqueeze(-1))
        elif kind is aten.convolution and known[1] and not known[1].are_outputs:
            groups = known[1].values.unflatten(0, (args[8], -1))
            rows = (groups.transpose(1, 2) if args[6] else groups).flatten(2)
            self._apply(rows, result, lambda filters: filters.view(-1, *[1] * (result.dim() - 2)))
        elif (func.is_view or kind in _COPIES) and known[0] and kind not in _OPAQUE:
            self._reshape(known[0], func(known[0].values.contiguous(), *args[1:], **kwargs), result)
        elif kind in _KEEP_PLACES or torch.Tag.pointwise in func.tags:
            first = result[0] if isinstance(result, tuple) else result
            whole = [one for one in known if one and one.values.shape == first.shape]
            # A sum with a table is no longer that table, but a rescaled weight is still a weight.
            if len(whole) == 1 and (whole[0].are_outputs or kind is not aten.add):
                self.numbers[first] = whole[0]
        return result

    def _apply(self, rows: Tensor, outputs: Tensor, arrange: Callable[[Tensor], Tensor]) -> None:
        """Note (..., filters, inputs) matrices. The lowest number in each thing names it."""
        if rows.numel():
            self.filter[rows] = rows.amin(-1, keepdim=True)
            self.matrix[rows] = rows.amin((-2, -1), keepdim=True)
            self.numbers[outputs] = _Numbers(arrange(rows.amin(-1)).expand(outputs.shape), True)
            self.last = int(rows.min())

    def _reshape(self, source: _Numbers, moved: Any, result: Any) -> None:
        pairs = [(moved, result)] if isinstance(result, Tensor) else zip(moved, result, strict=True)
        for values, tensor in pairs:
            is_smaller = source.are_outputs and values.numel() < source.values.numel()
            if is_smaller and len(piece := values.unique()) < len(source.values.unique()):
                self.pieces.add(tuple(piece.tolist()))
            else:
                self.numbers[tensor] = _Numbers(values, source.are_outputs)


def watch(model: nn.Module, run: Callable[[], Any]) -> tuple[dict[str, Use], str]:
    """Return the parameters that `run` applies as linear maps, and the name of the last."""
    named = {name: param for name, param in model.named_parameters() if param.dim() > 1}
    with _Watcher(list(named.values())) as watcher:
        run()
    piece_of = torch.zeros_like(watcher.filter)
    for index, piece in enumerate(sorted(watcher.pieces), 1):
        piece_of[list(piece)] = index
    projection = watcher.matrix * (len(watcher.pieces) + 1) + piece_of[watcher.filter]
    uses, last, start = {}, "", 0
    for name, param in named.items():
        span = slice(start, start := start + param.numel())
        if (watcher.filter[span] >= 0).any():
            maps = watcher.filter, watcher.matrix, projection
            uses[name] = Use(*(numbers[span] for numbers in maps))
            last = name if span.start <= watcher.last < span.stop else last
    return uses, last
