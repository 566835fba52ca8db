"""Stepping many small parameters as one batch, which spreads the cost of each torch call."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from gen_stiefel.geometry.factors import Learnable
from gen_stiefel.geometry.kernel import memory_order
from gen_stiefel.geometry.overlap import IDENTITY, Overlap
from gen_stiefel.manifolds.stiefel import FrameManifold
from gen_stiefel.optim.base import manifold_of

# Entries in one stack. On the CPU it should stay in cache; on a GPU this only bounds memory.
_CPU_ENTRIES = 2**19
_GPU_ENTRIES = 2**25
_CPU_ALONE_FROM = 40_000  # entries at which copying into a stack costs more than it saves


def stacks(points: Iterable[Tensor], key: Callable[[Tensor], Hashable]) -> Iterator[list[Tensor]]:
    """Gather the points of one shape that share a key into stacks of bounded size."""
    alike: dict[Hashable, list[Tensor]] = {}
    for point in points:
        alike.setdefault((key(point), point.shape, point.dtype, point.device), []).append(point)
    for members in alike.values():
        entries = max(1, members[0].numel())
        if members[0].is_cpu:
            size = _CPU_ENTRIES // entries if entries < _CPU_ALONE_FROM else 1
        else:
            size = max(1, _GPU_ENTRIES // entries)
        for start in range(0, len(members), size):
            yield members[start : start + size]


def stacked(tensors: Sequence[Tensor]) -> Tensor:
    """Stack on a new first dimension. A single tensor is returned as it is, with no copy."""
    return tensors[0] if len(tensors) == 1 else torch.stack(list(tensors))


def unstack_into(targets: Sequence[Tensor], values: Tensor) -> None:
    """Undo `stacked`. Values that were updated in place, through a view, are there already."""
    if values.data_ptr() == targets[0].data_ptr():
        return
    if len(targets) == 1:
        targets[0].copy_(values.reshape(targets[0].shape))
    else:
        shape = (len(targets), *targets[0].shape)
        torch._foreach_copy_(list(targets), values.reshape(shape).unbind())


class FrameStack:
    """Parameters with XᴴSX = I during a step, seen as one batch of whitened matrices Q = RX."""

    def __init__(self, params: list[Tensor]) -> None:
        self.params = params
        self.manifold: FrameManifold = manifold_of(params[0])
        self._is_plain = self.manifold.overlap.kind == "identity"
        self._overlaps = [] if self._is_plain else [manifold_of(p).overlap.form(p) for p in params]
        self.overlap = IDENTITY if self._is_plain else self._overlaps[0].whitened
        # At S = I the order of a kernel's inputs is free, so channels_last needs no copy.
        is_free = self._is_plain and self.manifold.kernel and len(params) == 1
        self._order = memory_order(params[0]) if is_free else None
        # A whitened momentum has an order of its own, so channels_last would only cost copies.
        self.layout = torch.preserve_format if self._is_plain else torch.contiguous_format

    @staticmethod
    def key(param: Tensor) -> Hashable:
        """What parameters of one shape must share to be stacked."""
        manifold = manifold_of(param)
        stored = manifold.overlap
        is_implicit = stored.kind in ("operator", "fixed_sparse")
        return manifold.kernel, manifold.subspace, stored if is_implicit else stored.kind

    def gather(self, tensors: Sequence[Tensor]) -> Tensor:
        """Return parameter-shaped tensors as matrices: a view where possible, or else a copy."""
        return self.manifold.to_matrix(stacked(self._reordered(tensors)))

    def scatter(self, targets: Sequence[Tensor], matrices: Tensor) -> None:
        unstack_into(self._reordered(targets), matrices.mT if self.manifold.kernel else matrices)

    def whiten(self, tensors: Sequence[Tensor], *, as_gradients: bool = False) -> Tensor:
        """Return RX for each tensor X, or R(S⁻¹G) for each gradient G."""
        if self._is_plain:
            return self.gather(tensors)
        maps = (o.whiten_gradient if as_gradients else o.whiten for o in self._overlaps)
        pairs = zip(maps, map(self.manifold.to_matrix, tensors), strict=True)
        return stacked([whiten(matrix).mT for whiten, matrix in pairs]).mT

    def store(self, q: Tensor, proposals: dict[Tensor, Learnable]) -> None:
        """Write X = R⁻¹Q to the parameters, first moving R where a search proposes it."""
        if self._is_plain:
            self.scatter(self.params, q)
            return
        points = [q] if len(self.params) == 1 else q.unbind()
        for param, point, overlap in zip(self.params, points, self._overlaps, strict=True):
            proposal = proposals.pop(param, None)
            latest: Overlap = proposal or overlap
            self.scatter([param], latest.unwhiten(point))
            if proposal:
                manifold_of(param).overlap.adopt(proposal)

    def _reordered(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        return [t.permute(self._order) for t in tensors] if self._order else tensors
