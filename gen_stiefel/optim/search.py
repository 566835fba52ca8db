"""Giving each bucket its overlap S = RᴴR, and learning that.

Q = RX stays fixed while R moves, so X = R⁻¹Q and ∂L/∂R = −R⁻ᴴGXᴴ, which needs only the kernel's
own gradient G. The forward pass, autocast and DDP therefore never see the search.

Adam's state for R is kept with the kernel's, under "search", because torch.distributed.checkpoint
drops the state of frozen parameters.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from gen_stiefel.backend.batching import stacked, unstack_into
from gen_stiefel.backend.device import Flag, all_hold
from gen_stiefel.backend.precision import full_precision
from gen_stiefel.optim.bucket import Bucket
from gen_stiefel.optim.functional import adam
from gen_stiefel.optim.options import Group
from gen_stiefel.overlaps.learned import Learnable, LearnedOverlap


class Proposal:
    """The next R of a bucket's layers. Nothing is changed until it is accepted."""

    def __init__(self, bucket: Bucket, group: Group) -> None:
        self.bucket, self.lr, self.overlap = bucket, group["lr"], bucket.map.manifold.overlap
        self.states: list[Any] = [part["search"] for part in bucket.parts]
        # The layers' first factors, then their second ones.
        self.factors = list(zip(*(p.manifold.overlap.tensors for p in bucket.parts), strict=True))
        self.gradients = _gradients(bucket, group)
        self.values = [value for value, _, _ in self._adam_steps()]
        self.metric = self.overlap.build(self.values, bucket.like, is_learning=True)
        self.is_sound: Tensor = self.metric.is_invertible(self.overlap.n, bucket.like).flatten()

    def accept(self) -> None:
        # Taking Adam's step again costs less memory than keeping every layer's trial moments.
        for index, (_, *moments) in enumerate(self._adam_steps()):
            unstack_into(self.factors[index], self.values[index])
            for key, moment in zip(moment_keys(index), moments, strict=True):
                unstack_into([state[key] for state in self.states], moment)
        torch.foreach.add_([state["step"] for state in self.states], 1)
        self.overlap.forget()
        self.overlap.remember(self.metric, self.values, self.bucket.like, True)
        self.bucket.next_metric = self.metric

    def unsound_layers(self) -> list[str]:
        verdicts = zip(self.bucket.parts, self.is_sound.tolist(), strict=True)
        return [part.manifold.layer_name for part, is_sound in verdicts if not is_sound]

    def _adam_steps(self) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        steps = stacked([state["step"] for state in self.states]) + 1
        for index, (factors, gradient) in enumerate(zip(self.factors, self.gradients, strict=True)):
            r = stacked(factors)
            m, v = (stacked([state[key] for state in self.states]) for key in moment_keys(index))
            step = steps.to(r.dtype.to_real()).reshape(-1, *[1] * (r.dim() - 1))
            yield adam(r, gradient.to(r.dtype), m, v, step, self.lr)


def move_overlaps(buckets: Sequence[Bucket], anywhere: Callable[[bool], bool]) -> None:
    """Give each bucket its S, and move that where it is learned. This reads one value.

    `anywhere` says whether something is true in any of the processes that share the step.
    """
    proposals, layers = _proposals(buckets) if buckets else ([], [])
    if anywhere(bool(layers)):
        raise FloatingPointError(
            f"the overlap of {f'layer {layers[0]!r}' if layers else 'another rank'} turned "
            "singular or non-finite. Nothing was changed. Check the gradients, lower overlap_lr or "
            "set overlap_penalty."
        )
    while proposals:
        proposals.pop().accept()


def _proposals(buckets: Sequence[Bucket]) -> tuple[list[Proposal], list[str]]:
    """Return the proposals, and the layers for which they are unsound."""
    with full_precision(buckets[0].like.device):
        are_current = [flag for bucket in buckets for flag in _recall_metric(bucket)]
        proposals = [Proposal(b, group) for b in buckets if (group := b.parts[0].search)]
    if buckets[0].capturable or all_hold([*are_current, *(p.is_sound for p in proposals)]):
        return proposals, []
    if all_hold(are_current):
        return proposals, [name for proposal in proposals for name in proposal.unsound_layers()]
    del proposals
    for bucket in buckets:
        bucket.map.manifold.overlap.forget()
    return _proposals(buckets)


def _recall_metric(bucket: Bucket) -> list[Flag]:
    """Take the last factorisation of S, and return whether it is current, without waiting."""
    overlap, *others = (part.manifold.overlap for part in bucket.parts)
    others = [other for other in others if other is not overlap]
    metric, is_current = overlap.recall(bucket.like, others, bool(bucket.parts[0].search))
    bucket.use_metric(metric)
    return list(is_current)


def moment_keys(index: int) -> tuple[str, str]:
    return f"exp_avg_{index}", f"exp_avg_sq_{index}"


def complete_state(state: dict[str, Any], factors: Sequence[Tensor]) -> dict[str, Tensor]:
    """Return an overlap's Adam state, which starts at zero, in its factors' precision."""
    step = torch.as_tensor(state.get("step", 0)).to(factors[0].device, torch.int64)
    return {"step": step} | {
        key: state[key].to(factor.device, factor.dtype) if state else torch.zeros_like(factor)
        for index, factor in enumerate(factors)
        for key in moment_keys(index)
    }


def is_overlap_group(group: Group) -> bool:
    return group.get("name") == "overlap"


def learned_overlaps(param: Tensor) -> list[Any]:
    parts = getattr(getattr(param, "manifold", None), "parts", [])
    overlaps = [getattr(manifold, "overlap", None) for _, manifold in parts]
    return [overlap for overlap in overlaps if isinstance(overlap, LearnedOverlap)]


def learned_factors(param: Tensor) -> list[Tensor]:
    return [factor for overlap in learned_overlaps(param) for factor in overlap.tensors]


def searched_kernels(groups: list[Group]) -> dict[int, Group]:
    """Map the id of each kernel whose overlap has a group to that group."""
    owners = {id(f): group for group in groups if is_overlap_group(group) for f in group["params"]}
    searched = {}
    for param in (param for group in groups for param in group["params"]) if owners else ():
        factors = learned_factors(param)
        if factors and all(id(factor) in owners for factor in factors):
            searched[id(param)], *_ = [owners.pop(id(factor)) for factor in factors]
    if owners:
        raise ValueError(
            'an "overlap" group must hold whole overlaps, whose kernels are in the same '
            "optimizer and have not been released: build the groups with gen_stiefel.param_groups"
        )
    return searched


def _gradients(bucket: Bucket, group: Group) -> list[Tensor]:
    """Differentiate the loss plus penalty·‖S − I‖_F^power, by each factor."""
    metric = bucket.map.metric
    assert isinstance(metric, Learnable)
    x, g = bucket.map.unwhitened_points(), bucket.map.unwhitened_gradients()
    gradients = metric.factor_gradients(x, g)
    if strength := group.get("penalty"):
        power = group.get("penalty_power", 2.0)
        squared, slopes = metric.distance_from_identity()
        if power != 2:
            scale = squared.clamp_min(torch.finfo(squared.dtype).tiny) ** (power / 2 - 1)
            slopes = [slope * scale for slope in slopes]
        torch.foreach.add_(gradients, slopes, alpha=2 * power * strength)
    return [gradient.contiguous() for gradient in gradients]
