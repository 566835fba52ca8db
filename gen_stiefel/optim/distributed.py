"""Sharing a step among processes: each weight has one owner, which steps it and sends it back.

Weights and their state stay sharded or replicated as they were, so checkpoints see nothing of
this. The owner of a sharded weight keeps a whole copy, which the rest of the optimizer takes for
the parameter. All of a step's transfers travel in two collectives, so no owner waits for another.
"""

import copy
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from gen_stiefel.backend.sharding import is_sharded
from gen_stiefel.optim.weight_map import Weight

type Region = tuple[slice, ...]


class _Shared(NamedTuple):
    """A tensor of which every rank holds a region, and its owner the whole."""

    tensor: Any
    owner: int
    whole: Tensor | None  # None on the other ranks


class Owners:
    """Deals weights out to the ranks of a process group. Building it is a collective call."""

    def __init__(self, weights: Sequence[Weight], group: dist.ProcessGroup) -> None:
        self.group, self.rank, self.size = group, group.rank(), group.size()
        self.owned: list[Weight] = []
        self._weights: list[_Shared] = []
        self._overlaps: list[_Shared] = []
        self._changed: list[_Shared] = []
        self._wholes: dict[int, Any] = {}
        self._device = torch.device(_device_type(weights[0].param))
        state: list[_Shared] = []
        for weight, owner in zip(weights, _deal(weights, self.size), strict=True):
            own = [self._shared(tensor, owner) for tensor in _leaves(weight.state)]
            overlap = [self._shared(tensor, owner) for tensor in weight.manifold.parameters()]
            self._weights.append(self._shared(weight.param, owner))
            self._overlaps += overlap
            self._changed += [self._weights[-1], *own, *(overlap if weight.search else [])]
            state += own
            if owner == self.rank:
                self.owned.append(self._whole_weight(weight))
        self._regions = self._gather_regions([*self._changed, *self._overlaps])
        self._exchange(state, to_owners=True)

    def pull(self) -> None:
        """Bring each weight, its gradient and its overlap to the owner."""
        gradients = []
        for tensor, owner, whole in self._weights:
            if is_sharded(tensor):
                grad = tensor.grad.redistribute(placements=tensor.placements)
                if whole is not None:
                    whole.grad = torch.empty_like(whole)
                gradients.append(_Shared(grad, owner, None if whole is None else whole.grad))
        self._exchange([*self._weights, *gradients, *self._overlaps], to_owners=True)

    def push(self) -> None:
        """Send each weight and its state back."""
        self._exchange(self._changed, to_owners=False)
        for tensor, _, whole in self._weights:
            if whole is not None and whole is not tensor:
                whole.grad = None

    def anywhere(self, is_true: bool) -> bool:
        flag = torch.tensor(int(is_true), device=self._device)
        dist.all_reduce(flag, group=self.group)
        return bool(flag)

    def _shared(self, tensor: Tensor, owner: int) -> _Shared:
        if owner != self.rank or not is_sharded(tensor):
            return _Shared(tensor, owner, tensor if owner == self.rank else None)
        if id(tensor) not in self._wholes:
            whole = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
            self._wholes[id(tensor)] = torch.nn.Parameter(whole, requires_grad=False)
        return _Shared(tensor, owner, self._wholes[id(tensor)])

    def _whole_weight(self, weight: Weight) -> Weight:
        def whole(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: whole(inner) for key, inner in value.items()}
            return self._wholes.get(id(value), value)

        manifold = weight.manifold
        if any(map(is_sharded, manifold.parameters())):
            manifold = copy.deepcopy(manifold, self._wholes)
        return Weight(
            whole(weight.param), manifold, whole(weight.state), weight.group, weight.search
        )

    def _gather_regions(self, shared: list[_Shared]) -> dict[Any, list[Region]]:
        """Map each way in which a tensor is sharded to the region that each rank holds."""
        chunks = {
            _layout(tensor): tensor.__create_chunk_list__()[0]
            for tensor, _, _ in shared
            if is_sharded(tensor)
        }
        own = [
            tuple(slice(at, at + size) for at, size in zip(c.offsets, c.sizes, strict=True))
            for c in chunks.values()
        ]
        everyones: list[Any] = [own] * self.size
        if chunks:
            dist.all_gather_object(everyones, own, group=self.group)
        return {key: [regions[i] for regions in everyones] for i, key in enumerate(chunks)}

    def _exchange(self, shared: list[_Shared], *, to_owners: bool) -> None:
        """Move values between this rank's own regions and the owners' whole tensors."""
        local: list[list[Tensor]] = [[] for _ in range(self.size)]
        wholes: list[list[Tensor]] = [[] for _ in range(self.size)]
        is_needed = False
        for tensor, owner, whole in shared:
            if is_sharded(tensor):
                regions = self._regions[_layout(tensor)]
                # Of the ranks that hold one region, only the first need send it.
                ranks = [
                    r for r in range(self.size) if not to_owners or regions.index(regions[r]) == r
                ]
            else:
                regions = [()] * self.size
                ranks = [r for r in range(self.size) if r != owner and not to_owners]
            is_needed |= bool(ranks)
            if self.rank in ranks:
                local[owner].append((tensor.to_local() if is_sharded(tensor) else tensor).data)
            for rank in ranks if whole is not None else ():
                wholes[rank].append(whole.data[regions[rank]])  # type: ignore[union-attr]
        if is_needed:
            self._all_to_all(*((local, wholes) if to_owners else (wholes, local)))

    def _all_to_all(self, sources: list[list[Tensor]], targets: list[list[Tensor]]) -> None:
        """Copy the tensors that are listed for each rank into those that it lists for this one."""
        sent, due = ([sum(t.nbytes for t in own) for own in side] for side in (sources, targets))
        received = torch.empty(sum(due), dtype=torch.uint8, device=self._device)
        flat = [t.flatten().contiguous() for own in sources for t in own if t.numel()]
        outgoing = torch.cat([received[:0], *(t.view(torch.uint8).to(self._device) for t in flat)])
        dist.all_to_all_single(received, outgoing, due, sent, group=self.group)
        filled = [target for own in targets for target in own if target.numel()]
        pieces = received.split([target.nbytes for target in filled]) if filled else []
        for target, piece in zip(filled, pieces, strict=True):
            target.copy_(piece.clone().view(target.dtype).view(target.shape))  # cloned to align it


def group_of(param: Any, replicas: dist.ProcessGroup | None) -> dist.ProcessGroup | None:
    """Return the ranks that share the step of a parameter."""
    return _group_of_mesh(param.device_mesh) if is_sharded(param) else replicas


@cache
def _group_of_mesh(mesh: Any) -> Any:
    if mesh.ndim == 1:
        return mesh.get_group()
    return dist.new_group(mesh.mesh.flatten().tolist(), use_local_synchronization=True)


def _deal(weights: Sequence[Weight], ranks: int) -> list[int]:
    """Give each weight, the costliest first, to the rank that has the least work so far."""
    costs = [weight.cost() for weight in weights]
    owners, loads = [0] * len(weights), [0] * ranks
    for index in sorted(range(len(weights)), key=costs.__getitem__, reverse=True):
        owners[index] = loads.index(min(loads))
        loads[owners[index]] += costs[index]
    return owners


def _leaves(state: dict[str, Any]) -> list[Tensor]:
    """In the order of their keys, which a load may have left different on each rank."""
    values = [state[key] for key in sorted(state)]
    return [t for value in values for t in (_leaves(value) if isinstance(value, dict) else [value])]


def _layout(tensor: Any) -> Any:
    return tensor.shape, tensor.device_mesh, tensor.placements


def _device_type(param: Any) -> Any:
    return param.device_mesh.device_type if is_sharded(param) else param.device
