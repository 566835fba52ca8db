"""A model's weight matrices: who holds each, how it is read, and what rules it out."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn

from gen_stiefel.backend.sharding import is_sharded, whole
from gen_stiefel.layers.binding import attribute_for, values_of
from gen_stiefel.layers.fused import fused_views
from gen_stiefel.layers.views import CONVOLUTIONS, NORMALISATIONS, View, layouts_of, usual_view
from gen_stiefel.overlaps.stored import Overlap


class Holder(NamedTuple):
    """A layer that holds a weight, and the name under which it does."""

    path: str
    layer: nn.Module
    name: str


@dataclass(eq=False)
class Weight:
    """A parameter, with all the layers that hold it. The first is its owner."""

    param: Any
    view: View | None = None  # None unless it is known to be a linear map
    holders: list[Holder] = field(default_factory=list)

    @property
    def names(self) -> list[str]:
        return [f"{path}.{name}".removeprefix(".") for path, _, name in self.holders]

    @property
    def has_values(self) -> bool:
        return not (nn.parameter.is_lazy(self.param) or self.param.is_meta)

    @property
    def is_zero(self) -> bool:
        return self.has_values and not whole(self.param).any()

    @property
    def values(self) -> Tensor:
        return values_of(self.param)

    def read_as(self, view: View) -> View:
        """Complete `view`. By default, filters are counted by the first dimension that can."""
        usual = self.view or View()
        table = [dim for dim, size in enumerate(self.param.shape) if size > 1 and not self.view]
        first = 1 if usual.stacked or view.stacked else min(table, default=0)
        view = view.over(usual)
        return view if view.filter_dim is not None else View(filter_dim=first).over(view)

    def obstacle(self) -> str | None:
        """Say why no constraint can be kept on this weight."""
        param, (_, layer, name) = self.param, self.holders[0]
        if hasattr(param, "manifold") or hasattr(layer, attribute_for(name)):
            return "already constrained"
        if nn.parameter.is_lazy(param):
            return "lazy layer (run one forward pass first)"
        if not (param.is_floating_point() or param.is_complex()) or param.element_size() < 2:
            return f"its weight is quantized, to {param.dtype}"
        if type(param) is not nn.Parameter and not is_sharded(param):
            return f"its weight is a {type(param).__name__}, and not an ordinary parameter"
        if not param.requires_grad:
            return "frozen"
        if not param.numel():
            return "its weight is empty (if DeepSpeed has partitioned it, use FSDP2 instead)"
        if any(getattr(holder.layer, "max_norm", None) is not None for holder in self.holders):
            return "its layer has a max_norm, and so rescales it in the forward pass"
        is_source = name.endswith(("_orig", "_v")) and hasattr(layer, name.rpartition("_")[0])
        if is_source or isinstance(layer, nn.utils.parametrize.ParametrizationList):
            return "parametrized: the layer does not use this tensor as it is"
        if isinstance(layer, nn.Sequential | nn.ModuleList | nn.ModuleDict):
            return "it is held by a container of layers, which has no place for its manifold"
        return None


def weight_matrices(model: nn.Module) -> list[Weight]:
    found: dict[Tensor, Weight] = {}
    for path, layer in model.named_modules(remove_duplicate=False):
        for name, param in layer.named_parameters(recurse=False, remove_duplicate=False):
            if _is_matrix(layer, name, param):
                if param not in found:
                    shape = () if nn.parameter.is_lazy(param) else tuple(param.shape)
                    found[param] = Weight(param, usual_view(layer, name, shape))
                found[param].holders.append(Holder(path, layer, name))
    for _, param, view in fused_views(model):
        if weight := found.get(param):
            with suppress(ValueError):  # as after pruning heads: the layout is then unknown
                layouts_of(tuple(param.shape), weight.read_as(view), is_stiefel=False)
                weight.view = view.over(weight.view or View())
    return list(found.values())


def _is_matrix(layer: nn.Module, name: str, weight: Tensor) -> bool:
    """Biases, scales, class tokens and overlaps are not."""
    if isinstance(layer, (Overlap, *NORMALISATIONS)):
        return False
    if nn.parameter.is_lazy(weight):
        return name == "weight"
    is_known = name == "weight" and isinstance(layer, (nn.Linear, *CONVOLUTIONS))
    return is_known or sum(size > 1 for size in weight.shape) > 1
