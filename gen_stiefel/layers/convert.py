"""Putting a model's weights on a manifold, and taking them off again."""

import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn

from gen_stiefel.backend.precision import is_half, working_dtype
from gen_stiefel.backend.sharding import is_sharded, write_
from gen_stiefel.layers.binding import (
    bind,
    manifold_parameters,
    manifolds_of,
    require_values,
    rounding_limit,
    unbind,
)
from gen_stiefel.layers.matrices import Weight
from gen_stiefel.layers.memory import require_room
from gen_stiefel.layers.pretrained import looks_trained
from gen_stiefel.layers.saved import Checkpoint, restore_overlaps
from gen_stiefel.layers.selection import Choice, Chooser, PapersChooser, Views
from gen_stiefel.layers.summary import Report
from gen_stiefel.layers.views import Layouts
from gen_stiefel.manifolds import GeneralizedStiefel, Grassmann, Sphere
from gen_stiefel.manifolds.blockwise import Blockwise
from gen_stiefel.manifolds.layout import Layout
from gen_stiefel.manifolds.scales import Gains, Radius, Scale
from gen_stiefel.overlaps import LEARNABLE, as_overlap
from gen_stiefel.overlaps.stored import Overlap

ManifoldName = Literal["stiefel", "grassmann", "sphere"]
Init = Literal["keep", "project", "random", "identity"]

_LARGE = 10**8  # entries, from which progress is shown


@torch.no_grad()
def constrain(
    model: nn.Module,
    manifold: ManifoldName = "stiefel",
    *,
    overlap: Any = "identity",
    init: Init | None = None,
    radius: float | None = None,
    gains: bool = False,
    include: Choice = None,
    weights: Choice = None,
    exclude: Choice = None,
    view: Views = None,
    checkpoint: Checkpoint = None,
) -> Report:
    """Put the weights of a model, or of one layer, on a manifold, in place.

    Each weight becomes a `geoopt.ManifoldParameter` with the same shape, storage and state-dict
    key, and the forward pass is untouched. A refusal leaves the model as it was. By default it
    takes the convolutions that the papers do. The model may be on the meta device.

    Args:
        manifold: "stiefel" keeps XᵀSX = I, so the short side of each weight is orthonormal.
            "grassmann" and "sphere" keep each filter at unit length.
        overlap: for "stiefel". "diagonal", "kronecker" and "dense" start at S = I and can be
            learned. Anything that `GeneralizedStiefel` takes is a fixed S.
        init: "keep" changes no weight: each keeps the Gram matrix that it has. "project" moves
            each to the nearest point, "random" to a uniform one, and "identity" to the first axes.
            The default projects fresh weights, and refuses trained ones.
        radius: a fixed scale: XᵀSX = radius²·I, or filters of that length. With `gains` it is
            where they start, and may be 0.
        gains: learn a scale for each output. The weight itself holds them, so scaling a filter
            scales its gain. They start at the scale that the weight has.
        include: chooses convolutions and linear layers whose filters are few enough, by name
            patterns such as "layer3.*", or by a predicate of (name, layer).
        weights: chooses any weight matrices instead, by patterns or a predicate of (name,
            parameter). "*" is the hidden linear maps. An embedding, a head or a table needs a
            pattern that matches no such map.
        exclude: leaves parameters out, in the same way.
        view: with `weights`, a `View` for all of them, or a dict of views by name pattern.
        checkpoint: a state dict, a file of weights or their folder, from which the overlaps are
            restored. By default it is what `from_pretrained` loaded, and {} restores nothing.

    Example:
        >>> print(constrain(nn.Sequential(nn.Conv2d(1, 16, 3), nn.Conv2d(16, 32, 3)), init="keep"))
        Constrained 1 of 2 weight matrices (97% of their entries) to GeneralizedStiefel(S=identity)
          1  n = 144, p = 32, one matrix, Gram matrix kept
          0  skipped: needs n >= p, but has n = 9 inputs for p = 16 filters
    """
    _check_arguments(model, manifold, overlap, init, radius, gains)
    if weights is None and view is not None:
        raise ValueError("a view needs weights, to choose the parameters that it reads")
    if weights is not None and include is not None:
        raise ValueError("give include, which chooses layers, or weights, and not both")
    preset = PapersChooser if weights is None else Chooser
    takes_zeros = gains and init in (None, "keep")
    chooser = preset(model, "project" if takes_zeros else init, is_stiefel=manifold == "stiefel")
    selection = chooser.select(include if weights is None else weights, exclude, view)

    form = overlap
    if not (isinstance(overlap, str) and overlap in LEARNABLE):
        with torch.device("cpu"):  # a given S has values, even where the model has none
            form = as_overlap(None if isinstance(overlap, str) else overlap)
    parts = [(w.param, layout) for w, layouts in selection.taken.values() for _, layout in layouts]
    require_room(form, parts)
    overlaps = _overlaps(form, parts)
    scale = Gains() if gains else None if radius in (None, 1) else Radius(radius)
    plans = [
        _Plan(name, w, layouts, _manifold(manifold, name, w, layouts, overlaps), scale, radius)
        for name, (w, layouts) in selection.taken.items()
    ]
    if checkpoint is not None or init not in ("random", "identity"):
        manifolds = {plan.weight: plan.manifold for plan in plans}
        restore_overlaps(manifolds, checkpoint, model, keeps_gram=init == "keep")

    # All that can be refused comes first. Then the weights move one by one, to spare memory.
    for plan in _with_progress(plans, "Checking weights"):
        try:
            plan.check(init)
        except (TypeError, ValueError) as error:
            name = plan.manifold.layer_name
            raise type(error)(f"cannot constrain layer {name!r}: {error}") from None
    moving = {plan.weight: plan.layouts for plan in plans if plan.must_move}
    if init is None and looks_trained(moving, model):
        raise ValueError(
            "these weights look trained, and moving them to the manifold would change what the "
            'model computes. Pass init="keep" to leave them as they are and keep their Gram '
            'matrices, or init="project" to move them all the same.'
        )
    for plan in _with_progress(plans, "Constraining weights"):
        plan.carry_out(init)

    sized = (w.param for w in chooser.matrices if not nn.parameter.is_lazy(w.param))
    return Report(
        manifold=repr(plans[0].manifold).removesuffix(" manifold")
        + (f", with {scale}" if scale else ""),
        overlap=form if isinstance(form, str) else form.kind,
        layouts={
            p.name: tuple(layout for _, layout in p.layouts) if p.layouts[1:] else p.manifold.layout
            for p in plans
        },
        overlap_bytes={p.name: sum(t.nbytes for t in p.manifold.parameters()) for p in plans},
        moved={plan.name: plan.moved for plan in plans if plan.weight.has_values},
        keeps_gram=init == "keep" and not gains,
        share=sum(plan.weight.param.numel() for plan in plans) / sum(p.numel() for p in sized),
        skipped=selection.skipped,
    )


@dataclass
class _Plan:
    """What will become of one weight. Nothing changes before `carry_out`."""

    name: str
    weight: Weight
    layouts: Layouts
    manifold: Any
    scale: Scale | None
    radius: float | None
    must_move: bool = False  # whether it is off its manifold by more than rounding
    moved: float = 0.0

    def check(self, init: Init | None) -> None:
        param, manifold = self.weight.param, self.manifold
        if fault := manifold.check_point(param, explain=True)[1]:
            raise ValueError(fault)
        if init in ("random", "identity") and param.is_meta:
            raise ValueError(
                f"init={init!r} has nothing to write to on the meta device: leave it out, fill the "
                "weights, and call gen_stiefel.project_"
            )
        if isinstance(self.scale, Gains) and self.radius is not None and param.is_meta:
            raise ValueError("on the meta device gains start as the weight is filled: drop radius")
        if init == "random" and is_sharded(param):
            raise ValueError("each process would draw another point: constrain, then shard")
        if param.is_meta:
            return
        values = self.weight.values
        if init not in ("random", "identity") and not values.isfinite().all():
            raise ValueError("it has non-finite entries")
        self.must_move = not self._is_feasible(values, init)
        if isinstance(self.scale, Gains):
            if init == "keep" and self.must_move:
                raise ValueError(
                    'gains would change the Gram matrix that init="keep" holds. On the sphere they '
                    'change no weight, and init="project" moves it.'
                )
            self.must_move |= self.radius is not None

    def _is_feasible(self, values: Tensor, init: Init | None) -> bool:
        limit = rounding_limit(self.weight.param.dtype)
        if self.scale:
            parts = self.manifold.parts
            return all(self.scale.error(part, view(values)) < limit for view, part in parts)
        # This tries S on the weight, and spares most weights their Gram matrices.
        is_near = abs(self._size(values) ** 2 - 1) < limit and init != "keep"
        return is_near and bool(self.manifold.weight_error(values) < limit)

    def _size(self, values: Tensor) -> float:
        """Return the root mean square of the lengths that the constraint would make 1."""
        vectors = sum(layout.blocks * layout.p for _, layout in self.layouts)
        return math.sqrt(self.manifold.inner(values, values).sum() / vectors)

    def carry_out(self, init: Init | None) -> None:
        param, manifold, has_gains = self.weight.param, self.manifold, isinstance(self.scale, Gains)
        # Projecting would even out gains, and a half-precision weight cannot be made more feasible.
        may_stay = (has_gains or is_half(param.dtype)) and init in (None, "project")
        if init != "keep" and not param.is_meta and (self.must_move or not may_stay):
            values = self.weight.values
            if init in ("random", "identity"):
                draw = manifold.random if init == "random" else manifold.origin
                point = draw(*values.shape, dtype=values.dtype, device=values.device)
            else:
                point = manifold.projx(values)
            if self.scale:
                point = point * (self._size(values) if self.radius is None else self.radius)
            point = point.detach().to(param.dtype)
            if distance := (point - values).norm():
                self.moved = float(distance / values.norm())
            write_(param, point)
        for _, part in manifold.parts:
            part.scale = self.scale
        manifold.to(param.device)
        for index, (_, layer, name) in enumerate(self.weight.holders):
            bind(layer, name, manifold, is_owner=index == 0, keep=init == "keep" and not has_gains)


def _with_progress(plans: Sequence[_Plan], description: str) -> Iterable[_Plan]:
    if sum(plan.weight.param.numel() for plan in plans if plan.weight.has_values) < _LARGE:
        return plans
    from rich.console import Console  # slow to import
    from rich.progress import track

    return track(plans, description, console=Console(stderr=True))


def _check_arguments(
    model: nn.Module, manifold: str, overlap: Any, init: Any, radius: float | None, gains: bool
) -> None:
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
    if radius is not None and not (0 < radius < math.inf or (gains and radius == 0)):
        raise ValueError(f"radius must be positive and finite, or 0 with gains, not {radius!r}")
    if radius is not None and init == "keep":
        raise ValueError('init="keep" leaves each weight its own scale, so it takes no radius')


def _overlaps(form: str | Overlap, parts: Sequence[tuple[Any, Layout]]) -> Iterator[Overlap]:
    """Yield an S of its own for each part."""
    if not isinstance(form, str):
        return iter(form.copies(len(parts)))
    return (
        LEARNABLE[form](layout.n, layout.channels, working_dtype(param.dtype), param.device)
        for param, layout in parts
    )


def _manifold(
    kind: ManifoldName, name: str, weight: Weight, layouts: Layouts, overlaps: Iterator[Overlap]
) -> Any:
    sphere = Grassmann if kind == "grassmann" else Sphere
    parts = [
        (view, GeneralizedStiefel(next(overlaps), layout=layout))
        if kind == "stiefel"
        else (view, sphere(layout=layout))
        for view, layout in layouts
    ]
    manifold = Blockwise(tuple(weight.param.shape), parts) if parts[1:] else parts[0][1]
    for one in (manifold, *(part for _, part in parts)):
        one.layer_name = name or type(weight.holders[0].layer).__name__
    return manifold


@torch.no_grad()
def project_[Model: nn.Module](model: Model) -> Model:
    """Move every constrained parameter to the nearest feasible point, say after averaging."""
    for name, param in manifold_parameters(model):
        manifold, values = param.manifold, require_values(name, param)
        if manifold.__dict__.pop("load_changed_gram", False) and manifold.parts[0][1].awaits_gram:
            warnings.warn(
                "a load has changed the Gram matrices that are kept, so project_ has nothing to "
                "do. To keep the former ones, call project_ on the average before loading it.",
                stacklevel=3,
            )
        if not values.any():
            warnings.warn(f"{name!r} is all zeros, so any point is the nearest", stacklevel=3)
        nearest = manifold.nearest_weight(values).to(param.dtype)
        if not nearest.to(values).equal(values):  # any write would break a pending backward pass
            write_(param, nearest)
    return model


def release[Model: nn.Module](model: Model) -> Model:
    """Undo `constrain`, in place: the weights stay, gains included, and the overlaps go."""
    for layer in [module for module in model.modules() if manifolds_of(module)]:
        unbind(layer)
    return model
