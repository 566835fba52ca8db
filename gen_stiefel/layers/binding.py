"""Keeping a layer's weights on their manifolds, whatever is done to the parameters.

The layer records the manifold of each name. A weight's ManifoldParameter type is only a tag, which
the layer's `_parameters` puts on whichever parameter takes the name.
"""

import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gen_stiefel._geoopt import Euclidean, ManifoldParameter
from gen_stiefel.backend.precision import is_half, working_dtype
from gen_stiefel.backend.sharding import is_sharded, whole
from gen_stiefel.backend.tagging import TaggedParameters
from gen_stiefel.manifolds.weights import WeightManifold

_RECORD = "_constraints"
_LOST_HOOK = -1  # an id that torch never gives out


class _Bindings(TaggedParameters):
    def __init__(self, parameters: Any, manifolds: Any, forward_hooks: dict[Any, Any]) -> None:
        super().__init__(parameters)
        self.manifolds: dict[str, WeightManifold] = manifolds  # the layer's record
        self._forward_hooks = forward_hooks  # the layer's too
        self._guests: dict[int, Any] = {}  # parameters that came later, by id, and their own tags

    def tag(self, name: str, param: nn.Parameter) -> None:
        if name in self.manifolds:
            _tag(param, self.manifolds[name])

    def __setitem__(self, name: str, value: Any) -> None:
        # `functional_call` lends a layer other parameters, which must leave as they came.
        leaving, own = self.get(name), getattr(value, "manifold", None)
        if id(leaving) in self._guests and leaving is not value:
            _tag(leaving, self._guests.pop(id(leaving)))
        is_new = name in self.manifolds and own is not self.manifolds[name]
        if is_new and type(value) in (nn.Parameter, ManifoldParameter):
            self._guests[id(value)] = own
        super().__setitem__(name, value)
        # accelerate loads a weight by calling its type, which puts it on Euclidean space.
        if is_new and value is not None and (isinstance(own, Euclidean) or value.is_meta):
            self.keep_next_gram(name)
        if self.manifolds.keys() <= self.keys():
            self._forward_hooks.pop(_LOST_HOOK, None)

    def __delitem__(self, name: str) -> None:
        # Unless it comes back, the layer will train some other tensor in its place.
        super().__delitem__(name)
        if name in self.manifolds:
            self._forward_hooks[_LOST_HOOK] = _refuse_to_train

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebound, (dict(self), self.manifolds, self._forward_hooks)

    def keep_next_gram(self, name: str, *, begin: bool = False) -> None:
        """Keep whichever Gram matrix the weight has when it is first trained or measured."""
        weight, manifold = self[name], self.manifolds[name]
        if not (begin or manifold.parts[0][1].keeps_gram):
            return
        for view, part in manifold.parts:
            part.keep_gram_of(partial(_filled_weight, weakref.ref(self), name, view))
        if weight.is_leaf and weight.requires_grad and not (weight.is_meta or is_sharded(weight)):

            def before_any_update(weight: Any) -> None:
                hook.remove()
                if getattr(weight, "manifold", None) is manifold:
                    take_grams(manifold)

            hook = weight.register_post_accumulate_grad_hook(before_any_update)


def _rebound(*arguments: Any) -> _Bindings:
    bindings = _Bindings(*arguments)
    for name, manifold in bindings.manifolds.items():
        bindings.retag(name)
        if manifold.parts[0][1].awaits_gram:
            bindings.keep_next_gram(name)
    return bindings


def _filled_weight(
    source: weakref.ref[_Bindings], name: str, view: Callable[[Tensor], Tensor]
) -> Tensor | None:
    if (bindings := source()) is None or bindings[name].is_meta:
        return None
    require_fit(bindings[name], manifold := bindings.manifolds[name])
    if not (values := values_of(bindings[name].detach())).isfinite().all():
        raise ValueError(f"{manifold.layer_name!r} has non-finite entries: has it been filled?")
    if not values.any():
        raise ValueError(
            f"{manifold.layer_name!r} is all zeros, where keeping its Gram matrix would hold it: "
            "exclude it from constrain"
        )
    return view(values)


def take_grams(manifold: WeightManifold) -> None:
    """Settle what is kept, if that is still open."""
    for _, part in manifold.parts:
        _ = part.kept_gram


def bind(
    layer: nn.Module, name: str, manifold: WeightManifold, *, is_owner: bool, keep: bool = False
) -> None:
    """Of the layers that share a tied weight, only its owner holds the manifold as a submodule."""
    if not manifolds_of(layer):
        record = layer.__dict__[_RECORD] = {}
        layer._parameters = _Bindings(layer._parameters, record, layer._forward_pre_hooks)
        layer.register_load_state_dict_post_hook(_after_load)
    bindings: Any = layer._parameters
    bindings.manifolds[name] = manifold
    bindings.retag(name)
    if is_owner:
        layer.add_module(attribute_for(name), manifold)
        if keep:
            bindings.keep_next_gram(name, begin=True)


def unbind(layer: nn.Module) -> None:
    layer._parameters = dict(layer._parameters)
    layer._forward_pre_hooks.pop(_LOST_HOOK, None)
    hooks = layer._load_state_dict_post_hooks
    for key in [key for key, hook in hooks.items() if hook is _after_load]:
        del hooks[key]
    for name, manifold in layer.__dict__.pop(_RECORD).items():
        layer._modules.pop(attribute_for(name), None)
        for param in layer.parameters():  # a parametrization may have renamed the weight
            if getattr(param, "manifold", None) is manifold:
                _tag(param, None)


def attribute_for(name: str) -> str:
    """The name under which a layer holds the manifold of this parameter."""
    return "manifold" if name == "weight" else f"{name}_manifold"


def manifolds_of(layer: nn.Module) -> dict[str, WeightManifold]:
    record: dict[str, WeightManifold] = layer.__dict__.get(_RECORD, {})
    return record


def constrained_weights(model: nn.Module) -> Iterator[tuple[str, Any, WeightManifold]]:
    """Yield each recorded weight once, under its layer's name if its own is "weight"."""
    seen: dict[Any, WeightManifold] = {}
    for path, layer in model.named_modules():
        for name, manifold in manifolds_of(layer).items():
            require_fit(weight := layer._parameters.get(name), manifold)
            if weight not in seen:
                seen[weight] = manifold
                if isinstance(weight, nn.Parameter):
                    _tag(weight, manifold)
                label = path if name == "weight" else f"{path}.{name}".removeprefix(".")
                yield label, weight, manifold
            elif seen[weight] is not manifold:
                raise RuntimeError(
                    f"{seen[weight].layer_name!r} and {manifold.layer_name!r} were tied after each "
                    "got a constraint of its own. Tie them first, and then call constrain."
                )


def manifold_parameters(model: nn.Module) -> list[tuple[str, Any]]:
    """Return every parameter on one of our manifolds, whether `constrain` or the user made it."""
    list(constrained_weights(model))  # restores their tags, or says what was lost
    return [(name, param) for name, param in model.named_parameters() if is_constrained(param)]


def is_constrained(param: Tensor) -> bool:
    return isinstance(getattr(param, "manifold", None), WeightManifold)


def values_of(weight: Tensor) -> Tensor:
    """Return a weight whole, in the precision in which it is stepped."""
    return whole(weight).to(working_dtype(weight.dtype))


def rounding_limit(dtype: torch.dtype) -> float:
    """Return the largest constraint error that the storage of a weight explains."""
    return 4 * torch.finfo(dtype).eps if is_half(dtype) else 1e-3


def require_values(name: str, weight: Tensor) -> Tensor:
    if weight.is_meta:
        raise RuntimeError(
            f"{name!r} is on the meta device, and has no values: it is not filled yet, or offloaded"
        )
    return values_of(weight)


def require_fit(weight: Tensor | None, manifold: WeightManifold) -> None:
    layout = manifold.layout
    if weight is None or (layout and weight.shape[-manifold.ndim :] != layout.shape):
        raise RuntimeError(
            f"the weight of constrained layer {manifold.layer_name!r} has been flattened, resized "
            "or reparametrized, so its constraint cannot be kept. In place of FSDP or DeepSpeed, "
            "use FSDP2 (fully_shard). To prune or reparametrize, call gen_stiefel.release first."
        )


def _tag(param: Any, manifold: Any) -> None:
    """Tag in place, so that optimizers which hold the parameter see it too. None untags."""
    if param.__dict__.get("manifold") is manifold:
        return
    if type(param) in (nn.Parameter, ManifoldParameter):
        param.__class__ = nn.Parameter if manifold is None else ManifoldParameter
    param.manifold = manifold
    if manifold is None:
        del param.manifold


def _refuse_to_train(layer: nn.Module, inputs: Any) -> None:
    for name, manifold in manifolds_of(layer).items() if torch.is_grad_enabled() else ():
        require_fit(layer._parameters.get(name), manifold)


@torch.no_grad()
def _after_load(layer: Any, incompatible_keys: Any) -> None:
    """What is loaded is what is kept."""
    for name, manifold in getattr(layer._parameters, "manifolds", {}).items():
        weight, first = layer._parameters[name], manifold.parts[0][1]
        if first.keeps_gram and not first.awaits_gram and not weight.is_meta:
            error = manifold.weight_error(values_of(weight))
            manifold.load_changed_gram = bool(error > rounding_limit(weight.dtype))
        layer._parameters.retag(name)
        layer._parameters.keep_next_gram(name)
