"""An optimizer's stored format.

Version 2 keeps an overlap's Adam state with its kernel's, under "overlap", because
torch.distributed.checkpoint drops the state of frozen parameters. It is a tuple, which that library
takes whole, so it may be empty on one side of a load and full on the other.
"""

from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from gen_stiefel.backend.precision import working_dtype
from gen_stiefel.optim.search import is_overlap_group, learned_factors

FORMAT_VERSION = 2
StateDict = dict[str, Any]
_ADAM_KEYS = ("step", "exp_avg", "exp_avg_sq")
_OPTIONS_OF_VERSION_1 = {"euclidean_scale": 1.0, "decoupled_weight_decay": False}


def pack(optimizer: Optimizer, saved: StateDict) -> StateDict:
    state = dict(saved["state"])
    for kernel, factors in _overlap_indices(optimizer, saved).items():
        if kernel in state:
            moments = [state.pop(factor) for factor in factors if factor in state]
            packed = tuple(tuple(own[key] for key in _ADAM_KEYS) for own in moments)
            state[kernel] = {**state[kernel], "overlap": packed}
    return {**saved, "state": state}


def unpack(optimizer: Optimizer, saved: StateDict) -> StateDict:
    """Check a saved state, and return it as torch would have saved it today."""
    groups = [_upgraded(optimizer, group, saved["state"]) for group in saved["param_groups"]]
    state = {index: dict(own) for index, own in saved["state"].items()}
    for kernel, factors in _overlap_indices(optimizer, saved).items():
        packed = state.get(kernel, {}).pop("overlap", ())
        for factor, values in zip(factors, packed, strict=False):
            state[factor] = dict(zip(_ADAM_KEYS, values, strict=True))
    for index, param in _params_by_index(optimizer, saved).items():
        manifold: Any = getattr(param, "manifold", None)
        if "factor" in state.get(index, {}) and manifold and manifold.kept_gram is None:
            raise ValueError(
                f"this state keeps the Gram matrix of {manifold.layer_name!r}: constrain with "
                'init="keep", as the run that saved it did'
            )
    return {**saved, "state": state, "param_groups": groups}


def convert_to_working_dtype(optimizer: Optimizer) -> None:
    """Follow a model that was cast since it was saved, but never down to half precision."""
    for param, own in optimizer.state.items():
        for key, value in own.items():
            if isinstance(value, Tensor) and key != "step" and param.is_floating_point():
                own[key] = value.to(working_dtype(param.dtype))


def _upgraded(optimizer: Optimizer, group: StateDict, state: StateDict) -> StateDict:
    version = group.get("format_version", FORMAT_VERSION)
    if version > FORMAT_VERSION:
        raise ValueError(
            f"the optimizer was saved in format version {version}, and this gen_stiefel reads up "
            f"to {FORMAT_VERSION}: upgrade gen_stiefel"
        )
    if version == 1:
        group = {**group, **_OPTIONS_OF_VERSION_1, "format_version": FORMAT_VERSION}
        if group.pop("has_moments", False) and not state.keys() & set(group["params"]):
            raise ValueError("torch.distributed.checkpoint has dropped the overlaps' moments")
    if missing := sorted(optimizer.defaults.keys() - group.keys() - {"differentiable"}):
        name = type(optimizer).__name__
        raise ValueError(f"this state was not saved by {name}: it lacks {missing}")
    return group


def _params_by_index(optimizer: Optimizer, saved: StateDict) -> dict[Any, Tensor]:
    indices = (index for group in saved["param_groups"] for index in group["params"])
    params = (param for group in optimizer.param_groups for param in group["params"])
    return dict(zip(indices, params, strict=False))  # torch names a mismatch


def _overlap_indices(optimizer: Optimizer, saved: StateDict) -> dict[Any, list[Any]]:
    """Map the index of each kernel whose overlap has a group to the indices of its factors."""
    if not any(map(is_overlap_group, optimizer.param_groups)):
        return {}
    params = _params_by_index(optimizer, saved)
    index_of = {id(param): index for index, param in params.items()}
    return {
        index: [index_of[id(factor)] for factor in factors]
        for index, param in params.items()
        if (factors := learned_factors(param)) and all(id(f) in index_of for f in factors)
    }
