"""Sorting an optimizer's parameters into buckets, and giving them their state.

It is done at the first step, and again only when something changes that it depends on.
"""

import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from itertools import batched
from typing import Any

import torch
from torch import Tensor

from gen_stiefel._geoopt import Euclidean
from gen_stiefel.backend import fusion
from gen_stiefel.backend.batching import stack_size
from gen_stiefel.backend.precision import working_dtype
from gen_stiefel.manifolds.scales import inputs_dim
from gen_stiefel.manifolds.weights import WeightManifold
from gen_stiefel.optim import checkpoints, search
from gen_stiefel.optim.bucket import GAIN_KEYS, Bucket, Rule
from gen_stiefel.optim.distributed import Owners, group_of
from gen_stiefel.optim.options import Group
from gen_stiefel.optim.plain import PlainBucket
from gen_stiefel.optim.weight_map import Part, Weight
from gen_stiefel.overlaps.stored import is_part_of_overlap


class Assembly:
    """The buckets of the parameters that have gradients, and the processes that share them."""

    def __init__(
        self, optimizer: Any, have_gradients: Sequence[bool], for_graph: bool, last: Assembly | None
    ) -> None:
        groups, capturable = optimizer.param_groups, optimizer.capturable
        searched = search.searched_kernels(groups)
        if last is None:
            _warn_of_idle_parts(optimizer, searched)
        flags, weights = iter(have_gradients), []
        self.plain: list[PlainBucket] = []
        for group in groups:
            plain: dict[Hashable, list[Tensor]] = {}
            for param in group["params"]:
                if not next(flags) or not param.numel() or is_part_of_overlap(param):
                    continue
                checkpoints.drop_state_of_another_kind(optimizer.state[param], is_point(param))
                if is_point(param):
                    weights.append(_weight(optimizer, param, group, searched.get(id(param))))
                else:
                    kind = param.dtype, param.device, getattr(param, "device_mesh", None)
                    plain.setdefault(kind, []).append(param)
            self.plain += [
                PlainBucket(params, optimizer.state, group, capturable, for_graph)
                for params in plain.values()
            ]
        self._is_searching = any(weight.search for weight in weights)

        shared: dict[Any, list[Weight]] = {}
        for weight in weights:
            shared.setdefault(group_of(weight.param, optimizer.process_group), []).append(weight)
        alone = shared.pop(None, [])
        self.owners = [Owners(members, ranks) for ranks, members in shared.items()]
        owned = alone + [weight for owners in self.owners for weight in owners.owned]
        parts = [part for weight in owned for part in weight.parts()]
        if last:
            last._pass_on_stamps(parts)
        self.buckets = list(_buckets(parts, optimizer.rule, capturable))
        self.signature = signature(optimizer, have_gradients, for_graph)

    def anywhere(self, is_true: bool) -> bool:
        """Whether something that a search has found is true in any process."""
        verdicts = [owners.anywhere(is_true) for owners in self.owners if self._is_searching]
        return is_true or any(verdicts)

    def _pass_on_stamps(self, parts: list[Part]) -> None:
        for bucket in self.buckets:
            bucket.read_errors()
        known = {part.identity(): part for bucket in self.buckets for part in bucket.parts}
        for part in parts:
            if last := known.get(part.identity()):
                part.stamp, part.checksum = last.stamp, last.checksum


def signature(optimizer: Any, have_gradients: Sequence[bool], for_graph: bool) -> list[Any]:
    """Return all that an assembly depends on."""
    facts: list[Any] = [*have_gradients, for_graph]
    for group in optimizer.param_groups:
        is_searching = search.is_overlap_group(group) and bool(group["lr"] != 0)
        facts += id(group), is_searching, not group.get("momentum")
        for param in group["params"]:
            own = optimizer.state.get(param, ())
            facts += id(param), param.shape, param.dtype, param.device, id(own), len(own)
            for _, manifold in getattr(param.__dict__.get("manifold"), "parts", ()):
                facts += manifold, getattr(manifold, "overlap", None), id(manifold.kept_gram)
    return facts


def is_point(param: Any) -> bool:
    """Tell a point from a plain parameter, and refuse what is neither."""
    manifold = getattr(param, "manifold", None)
    if manifold is None or isinstance(manifold, Euclidean | WeightManifold):
        return isinstance(manifold, WeightManifold)
    raise TypeError(
        f"gen_stiefel's optimizers cannot move a parameter on the {manifold}. They take the "
        "manifolds of gen_stiefel: use geoopt's optimizers for any other."
    )


def _weight(optimizer: Any, param: Any, group: Group, overlap_group: Group | None) -> Weight:
    searching = overlap_group if overlap_group and overlap_group["lr"] != 0 else None
    if searching and optimizer.capturable:
        raise ValueError("a capturable step cannot learn an overlap: leave out overlap_lr")
    state = optimizer.state[param]
    weight = Weight(param, param.manifold, state, group, searching)
    for part in weight.parts():
        _allocate(part, optimizer.rule)
        if overlap_group:  # an idle search's moments are freed
            key, factors = "search" + part.suffix, part.manifold.overlap.tensors
            state[key] = search.complete_state(state.get(key, {}), factors) if searching else {}
    return weight


def _allocate(part: Part, rule: Rule) -> None:
    """Give a part any state that it lacks, and bring what it has to the parameter's precision."""
    param, manifold, dtype = part.param, part.manifold, working_dtype(part.param.dtype)

    def have(key: str, dtype: torch.dtype, make: Callable[[], Tensor]) -> None:
        value = torch.as_tensor(part.state[key]) if key in part.state else make()
        part.state[key] = value.to(param.device, dtype)

    # A whitened momentum has an order of its own, so channels_last would only cost copies.
    order = torch.contiguous_format if part.has_overlap else torch.preserve_format
    have("step" + part.suffix, torch.int64, lambda: torch.zeros(()))
    chosen = part.group.get("momentum_dtype", rule.momentum_dtype)
    stored = dtype if dtype.is_complex else chosen or dtype
    have(rule.momentum_key, stored, lambda: torch.zeros_like(param, memory_format=order))
    if key := rule.second_moment_key:
        zeros = torch.zeros(_one_for_each_point(part))
        have(key + part.suffix, dtype.to_real(), zeros.clone)
        if part[key].numel() != zeros.numel():
            raise ValueError(
                f"the optimizer's state for {manifold.layer_name!r} was saved with another view: "
                "constrain with the view that the run which saved it had"
            )
    if part.has_copy:
        have("point", dtype, lambda: torch.zeros_like(param))
    else:
        part.state.pop("point", None)
    if part.is_kept:
        have("factor" + part.suffix, dtype, lambda: torch.zeros_like(manifold.kept_gram))
    else:
        part.state.pop("factor" + part.suffix, None)
    for key in GAIN_KEYS if part.has_gains else ():
        shape = list(part.points_shape())
        shape[inputs_dim(manifold)] = 1
        have(key + part.suffix, dtype.to_real(), partial(torch.zeros, shape))


def _one_for_each_point(part: Part) -> tuple[int, ...]:
    if part.manifold.is_frame:
        return (*part.points_shape()[:-2], 1, 1)
    shape, points = part.shape(), part.points_shape()[:-1]
    return (points.numel(), *[1] * (len(shape) - 1)) if part.manifold.layout else (*points, 1)


def _buckets(parts: Sequence[Part], rule: Rule, capturable: bool) -> Iterator[Bucket]:
    alike: dict[Hashable, list[Part]] = {}
    for part in parts:
        weight, manifold = part.weight, part.manifold
        key = id(part.group), weight.shape, weight.dtype, weight.device, manifold.layout
        is_frame = manifold.is_frame
        frame = is_frame and (manifold.subspace, manifold.overlap.stacking_key, id(part.search))
        alike.setdefault((key, part.is_kept, manifold.scale, frame), []).append(part)
    is_large = sum(part.weight.numel() for part in parts) >= fusion.FUSE_FROM_ENTRIES
    for members in alike.values():
        for batch in batched(members, stack_size(members[0].weight), strict=False):
            yield Bucket(batch, rule, capturable, may_fuse=is_large)


def _warn_of_idle_parts(optimizer: Any, searched: dict[int, Group]) -> None:
    name = type(optimizer).__name__
    params = [param for group in optimizer.param_groups for param in group["params"]]
    if not any(map(is_point, params)) and not optimizer.plain_rates.is_shard:
        message = f"{name} holds no constrained parameter: call gen_stiefel.constrain first."
        warnings.warn(message, stacklevel=2)
    for param in params:
        overlaps = search.learned_overlaps(param) if id(param) not in searched else []
        if overlaps and param.requires_grad and overlaps[0].is_identity():
            warnings.warn(
                f"the overlap of {param.manifold.layer_name!r} can be learned, but {name} has no "
                "group for it, so it stays at I: use gen_stiefel.param_groups(model, lr, "
                "overlap_lr=...).",
                stacklevel=2,
            )
            return
