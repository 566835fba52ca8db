"""Keeping a layer's weights on their manifolds, whatever torch does to the parameters.

The record is the layer's `_parameters`, which knows the manifold of each name. A weight's
ManifoldParameter type is only a tag, which that puts on whichever parameter takes the name.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gen_stiefel._geoopt import ManifoldParameter
from gen_stiefel.backend.precision import working_dtype
from gen_stiefel.backend.sharding import whole
from gen_stiefel.backend.tagging import TaggedParameters
from gen_stiefel.manifolds.weights import WeightManifold

_LOST_HOOK = -1  # an id that torch never gives out


class Constrained(NamedTuple):
    """A weight that `constrain` took."""

    name: str  # of its layer, or of the parameter itself if that is not called "weight"
    layer: nn.Module
    weight: Tensor
    manifold: Any


class _Bindings(TaggedParameters):
    def __init__(self, parameters: Any, manifolds: Any, forward_hooks: dict[Any, Any]) -> None:
        super().__init__(parameters)
        self.manifolds: dict[str, WeightManifold] = manifolds
        self._forward_hooks = forward_hooks  # the layer's
        self._guests: set[int] = set()  # the ids of parameters that came later, and may go again

    def tag(self, name: str, param: nn.Parameter) -> None:
        if name in self.manifolds and "manifold" not in param.__dict__:
            _tag(param, self.manifolds[name])

    def __setitem__(self, name: str, value: Any) -> None:
        # `functional_call` lends a layer other parameters, which must leave as they came.
        leaving = self.get(name)
        if id(leaving) in self._guests and leaving is not value:
            self._guests.remove(id(leaving))
            _untag(leaving)
        if name in self.manifolds and type(value) is nn.Parameter:
            self._guests.add(id(value))
        super().__setitem__(name, value)
        if self.manifolds.keys() <= self.keys():
            self._forward_hooks.pop(_LOST_HOOK, None)

    def __delitem__(self, name: str) -> None:
        # Unless it comes back, the layer will train some other tensor in its place.
        super().__delitem__(name)
        if name in self.manifolds:
            self._forward_hooks[_LOST_HOOK] = _refuse_to_train

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebound, (dict(self), self.manifolds, self._forward_hooks)


def _rebound(*arguments: Any) -> _Bindings:
    bindings = _Bindings(*arguments)
    for name, manifold in bindings.manifolds.items():
        if isinstance(bindings.get(name), nn.Parameter):
            _tag(bindings[name], manifold)
    return bindings


def bind(layer: nn.Module, name: str, manifold: WeightManifold, *, is_owner: bool) -> None:
    """Of the layers that share a tied weight, only its owner holds the manifold as a submodule."""
    if not is_constrained(layer):
        layer._parameters = _Bindings(layer._parameters, {}, layer._forward_pre_hooks)
        layer.register_load_state_dict_post_hook(_after_load)
    bindings: Any = layer._parameters
    bindings.manifolds[name] = manifold
    if is_owner:
        layer.add_module(attribute_for(name), manifold)
    _tag(bindings[name], manifold)


def unbind(layer: nn.Module) -> None:
    bindings: Any = layer._parameters
    layer._parameters = dict(bindings)
    layer._forward_pre_hooks.pop(_LOST_HOOK, None)
    hooks = layer._load_state_dict_post_hooks
    for key in [key for key, hook in hooks.items() if hook is _after_load]:
        del hooks[key]
    for name, manifold in bindings.manifolds.items():
        layer._modules.pop(attribute_for(name), None)
        for param in layer.parameters():  # a parametrization may have renamed the weight
            if getattr(param, "manifold", None) is manifold:
                _untag(param)


def attribute_for(name: str) -> str:
    """The name under which a layer holds the manifold of this parameter."""
    return "manifold" if name == "weight" else f"{name}_manifold"


def is_constrained(layer: nn.Module) -> bool:
    return isinstance(layer._parameters, _Bindings)


def manifolds_of(layer: nn.Module) -> dict[str, WeightManifold]:
    return getattr(layer._parameters, "manifolds", {})


def constrained_weights(model: nn.Module, sound_only: bool = True) -> Iterator[Constrained]:
    """Yield each weight that `constrain` took, once, when it is known to be sound."""
    seen = set()
    for path, layer in model.named_modules():
        for name, manifold in manifolds_of(layer).items():
            weight = layer._parameters.get(name)
            if weight is None or (sound_only and not fits(weight, manifold)):
                raise lost_weight(manifold)
            if id(manifold) not in seen:
                seen.add(id(manifold))
                label = path if name == "weight" else f"{path}.{name}".removeprefix(".")
                yield Constrained(label, layer, weight, manifold)


def manifold_parameters(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """Yield every parameter on one of our manifolds, whether `constrain` or the user made it."""
    for _ in constrained_weights(model):
        pass
    for name, param in model.named_parameters():
        if isinstance(getattr(param, "manifold", None), WeightManifold):
            yield name, param


def values_of(weight: Tensor) -> Tensor:
    """Return a weight whole, in the precision in which it is stepped."""
    return whole(weight).to(working_dtype(weight.dtype))


def fits(weight: Tensor, manifold: WeightManifold) -> bool:
    return manifold.layout is None or weight.shape[-manifold.ndim :] == manifold.layout.shape


def lost_weight(manifold: WeightManifold) -> RuntimeError:
    return RuntimeError(
        f"the weight of constrained layer {manifold.layer_name!r} has been flattened, resized or "
        "reparametrized, so its constraint cannot be kept. For FSDP, use fully_shard. To prune or "
        "reparametrize, call gen_stiefel.release first."
    )


def _tag(param: Any, manifold: WeightManifold) -> None:
    """Tag in place, so that optimizers which hold the parameter see it too."""
    if type(param) is nn.Parameter:
        param.__class__ = ManifoldParameter
    param.manifold = manifold


def _untag(param: Any) -> None:
    param.__dict__.pop("manifold", None)
    if type(param) is ManifoldParameter:
        param.__class__ = nn.Parameter


def _refuse_to_train(layer: nn.Module, inputs: Any) -> None:
    if torch.is_grad_enabled():
        raise lost_weight(
            next(m for n, m in manifolds_of(layer).items() if n not in layer._parameters)
        )


@torch.no_grad()
def _after_load(layer: Any, incompatible_keys: Any) -> None:
    for name, manifold in manifolds_of(layer).items():
        layer._parameters.retag(name)
        if manifold.kept_gram is not None:  # what is loaded is what is kept
            manifold.kept_gram = manifold.gram(values_of(layer._parameters[name]))
