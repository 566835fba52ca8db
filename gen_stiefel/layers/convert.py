"""Putting a model's weights on a manifold, and taking them off again."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn

from gen_stiefel.backend.precision import is_half, working_dtype
from gen_stiefel.backend.sharding import is_sharded, write_
from gen_stiefel.layers.binding import (
    bind,
    is_constrained,
    manifold_parameters,
    unbind,
    values_of,
)
from gen_stiefel.layers.memory import require_room
from gen_stiefel.layers.pretrained import looks_trained
from gen_stiefel.layers.saved import Checkpoint, saved_overlaps
from gen_stiefel.layers.selection import (
    Choice,
    Selection,
    Views,
    Weight,
    select_layers,
    select_weights,
    weight_matrices,
)
from gen_stiefel.layers.summary import Report
from gen_stiefel.manifolds import GeneralizedStiefel, Grassmann, Sphere
from gen_stiefel.manifolds.layout import Layout
from gen_stiefel.overlaps import LEARNABLE, as_overlap
from gen_stiefel.overlaps.stored import Overlap, kind_in

ManifoldName = Literal["stiefel", "grassmann", "sphere"]
Init = Literal["keep", "project", "random", "identity"]


@torch.no_grad()
def constrain(
    model: nn.Module,
    manifold: ManifoldName = "stiefel",
    *,
    overlap: Any = "identity",
    init: Init | None = None,
    include: Choice = None,
    weights: Choice = None,
    exclude: Choice = None,
    view: Views = None,
    checkpoint: Checkpoint = None,
) -> Report:
    """Put the weights of a model, or of one layer, on a manifold, in place.

    Each weight becomes a `geoopt.ManifoldParameter` with the same shape, storage and state-dict
    key, and the forward pass is untouched. On any error, the model is left as it was. By default
    it takes the convolutions that the papers do.

    Args:
        manifold: "stiefel" keeps XᵀSX = I, so the short side of each weight is orthonormal.
            "grassmann" and "sphere" keep each filter at unit length.
        overlap: for "stiefel". "diagonal", "kronecker" and "dense" start at S = I and can be
            learned. Anything that `GeneralizedStiefel` takes is a fixed S.
        init: "keep" changes no weight: each keeps the Gram matrix that it has. "project" moves
            each to the nearest point, "random" to a uniform one, and "identity" to the first axes.
            The default projects fresh weights, and refuses trained ones.
        include: chooses convolutions and linear layers whose filters are few enough, by name
            patterns such as "layer3.*", or by a predicate of (name, layer).
        weights: chooses any weight matrices instead, by patterns or a predicate of (name,
            parameter). "*" is all of them.
        exclude: leaves parameters out, in the same way.
        view: with `weights`, a `View` for all of them, or a dict of views by name pattern.
        checkpoint: a state dict, a safetensors file or a folder of those, from which the overlaps
            are restored. By default it is the folder that `from_pretrained` loaded.

    Example:
        >>> print(constrain(nn.Sequential(nn.Conv2d(1, 16, 3), nn.Conv2d(16, 32, 3)), init="keep"))
        Constrained 1 of 2 weight matrices (97% of their entries) to GeneralizedStiefel(S=identity)
          1  n = 144, p = 32, Gram matrix kept
          0  skipped: needs n >= p, but has n = 9 inputs for p = 16 filters
    """
    _check_arguments(model, manifold, overlap, init)
    selection = _select(model, manifold, include, weights, exclude, view, init)
    learnable = overlap if isinstance(overlap, str) and overlap in LEARNABLE else None
    if learnable:
        require_room(learnable, [(w.param, layout) for w, layout in selection.taken.values()])
    fixed = as_overlap(None if isinstance(overlap, str) else overlap)
    copies = iter(fixed.copies(len(selection.taken)))
    plans = [
        _Plan(name, weight, _manifold(manifold, name, weight, layout, learnable or next(copies)))
        for name, (weight, layout) in selection.taken.items()
    ]
    if checkpoint is not None or init in (None, "keep"):
        _restore_overlaps(plans, checkpoint, model)
    if init is None:
        _refuse_trained(plans, model)
    for plan in plans:
        with _naming(plan):
            plan.start(init)

    total = sum(
        w.param.numel() for w in weight_matrices(model) if not nn.parameter.is_lazy(w.param)
    )
    for plan in plans:
        plan.carry_out()
    return Report(
        manifold=repr(plans[0].manifold).removesuffix(" manifold"),
        overlap=learnable or fixed.kind,
        layouts={plan.name: plan.manifold.layout for plan in plans},
        overlap_bytes={p.name: sum(t.nbytes for t in p.manifold.parameters()) for p in plans},
        moved={plan.name: plan.moved for plan in plans},
        keeps_gram=init == "keep",
        share=sum(plan.weight.param.numel() for plan in plans) / total,
        skipped=selection.skipped,
    )


@dataclass
class _Plan:
    """What will become of one weight. Nothing changes before `carry_out`."""

    name: str
    weight: Weight
    manifold: Any
    point: Tensor | None = None  # None leaves the weight as it is
    moved: float = 0.0

    @property
    def values(self) -> Tensor:
        return values_of(self.weight.param)

    def is_feasible(self) -> bool:
        """Whether the weight is on its manifold, but for rounding."""
        dtype = self.weight.param.dtype
        limit = 4 * torch.finfo(dtype).eps if is_half(dtype) else 1e-3
        return bool(self.manifold.weight_error(self.values) < limit)

    def start(self, init: Init | None) -> None:
        values, manifold = self.values, self.manifold
        like = {"dtype": values.dtype, "device": values.device}
        if init == "keep":
            if not values.isfinite().all():
                raise ValueError("it has non-finite entries")
            manifold.kept_gram = manifold.gram(values)
            return
        if init == "random":
            if is_sharded(self.weight.param):
                raise ValueError("each process would draw another point: constrain, then shard")
            point = manifold.random(*values.shape, **like)
        elif init == "identity":
            point = manifold.origin(*values.shape, **like)
        elif is_half(self.weight.param.dtype) and self.is_feasible():
            return  # as feasible as its precision allows
        else:
            point = manifold.projx(values)
        self.point = point.detach().to(self.weight.param.dtype)
        self.moved = float((self.point - values).norm() / values.norm())

    def carry_out(self) -> None:
        if self.point is not None:
            write_(self.weight.param, self.point)
        self.manifold.to(self.weight.param.device)
        for holder in self.weight.holders:
            bind(
                holder.layer, holder.name, self.manifold, is_owner=holder is self.weight.holders[0]
            )


def _check_arguments(model: nn.Module, manifold: str, overlap: Any, init: str | None) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"constrain takes an nn.Module, not {type(model).__name__}")
    choices = [("manifold", manifold, get_args(ManifoldName))]
    if init is not None:
        choices.append(("init", init, get_args(Init)))
    if isinstance(overlap, str):
        choices.append(("overlap", overlap, ("identity", *LEARNABLE)))
    for argument, value, allowed in choices:
        if value not in allowed:
            raise ValueError(f"{argument} must be one of {allowed}, not {value!r}")
    is_identity = overlap is None or (isinstance(overlap, str) and overlap == "identity")
    if manifold != "stiefel" and not is_identity:
        raise ValueError(f"an overlap needs manifold='stiefel', not {manifold!r}")


def _select(
    model: nn.Module,
    manifold: ManifoldName,
    include: Choice,
    weights: Choice,
    exclude: Choice,
    view: Views,
    init: Init | None,
) -> Selection:
    is_stiefel = manifold == "stiefel"
    if weights is None:
        if view is not None:
            raise ValueError("a view needs weights, to choose the parameters that it reads")
        selection = select_layers(model, include, exclude, is_stiefel=is_stiefel)
    elif include is None:
        selection = select_weights(model, weights, exclude, view, is_stiefel=is_stiefel)
    else:
        raise ValueError("give include, which chooses layers, or weights, and not both")
    for name, (weight, layout) in list(selection.taken.items()):
        if reason := _zeros_in_the_way(weight, layout, init):
            del selection.taken[name]
            selection.skipped[name] = reason
    if not selection.taken:
        # A large model has hundreds of weights, and a few reasons.
        examples = {why: name for name, why in reversed(selection.skipped.items())}
        reasons = "".join(f"\n  {name or '(model)'}: {why}" for why, name in examples.items())
        raise ValueError(f"nothing to constrain:{reasons or ' the model has no weight matrix'}")
    return selection


def _zeros_in_the_way(weight: Weight, layout: Layout, init: Init | None) -> str | None:
    if init == "keep":
        is_zero = not values_of(weight.param).any()
        return "all zeros, where keeping its Gram matrix would hold it" if is_zero else None
    if layout.transposed and init in (None, "project"):  # a row of zeros then stays one
        return None
    pads = (getattr(holder.layer, "padding_idx", None) for holder in weight.holders)
    if any(pad is not None and not values_of(weight.param)[pad].any() for pad in pads):
        return 'its padding row would not stay zero, as it does with init="keep"'
    return None


def _manifold(
    kind: ManifoldName, name: str, weight: Weight, layout: Layout, overlap: str | Overlap
) -> Any:
    manifold: Any
    if kind == "stiefel":
        if isinstance(overlap, str):
            dtype, device = working_dtype(weight.param.dtype), weight.param.device
            overlap = LEARNABLE[overlap](layout.n, layout.channels, dtype, device)
        manifold = GeneralizedStiefel(overlap, layout=layout)
    else:
        manifold = (Grassmann if kind == "grassmann" else Sphere)(layout=layout)
    manifold.layer_name = name or type(weight.holders[0].layer).__name__
    return manifold


@contextmanager
def _naming(plan: _Plan) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise type(error)(f"cannot constrain layer {plan.manifold.layer_name!r}: {error}") from None


def _restore_overlaps(plans: list[_Plan], checkpoint: Checkpoint, model: nn.Module) -> None:
    """`from_pretrained` loads the weights into a plain model, and drops the S that they are for."""
    found = saved_overlaps([plan.weight for plan in plans], checkpoint, model)
    if checkpoint is not None and not any(found):
        raise ValueError(
            f"the checkpoint has no overlap for these weights, such as {plans[0].name!r}"
        )
    for plan, state in zip(plans, found, strict=True):
        if (kind := kind_in(state, "")) == "identity":
            continue
        if getattr(plan.manifold, "overlap", as_overlap(None)).kind != kind:
            raise ValueError(
                f"{plan.name!r} was saved with a {kind.replace('_', ' ')} overlap: ask for the "
                'same one, or pass init="project" to drop it'
            )
        if kind in LEARNABLE:
            plan.manifold.overlap.load_state_dict(state)


def _refuse_trained(plans: list[_Plan], model: nn.Module) -> None:
    moving = []
    for plan in plans:
        with _naming(plan):
            if not plan.is_feasible():
                moving.append(plan)
    if looks_trained([(plan.weight, plan.manifold.layout) for plan in moving], model):
        raise ValueError(
            "these weights look trained, and moving them to the manifold would change what the "
            'model computes. Pass init="keep" to leave them as they are and keep their Gram '
            'matrices, or init="project" to move them all the same.'
        )


@torch.no_grad()
def project_[Model: nn.Module](model: Model) -> Model:
    """Move every constrained parameter to the nearest feasible point, say after averaging."""
    for _, param in manifold_parameters(model):
        write_(param, param.manifold.nearest_weight(values_of(param)).to(param.dtype))
    return model


def release[Model: nn.Module](model: Model) -> Model:
    """Undo `constrain`, in place: the weights stay, as plain parameters, and the overlaps go."""
    for layer in [module for module in model.modules() if is_constrained(module)]:
        unbind(layer)
    return model
