"""An optimizer's stored format, and the older ones that it reads.

An overlap's Adam state was its factors' own in version 1, and a tuple under its kernel's "overlap"
in version 2. Version 3 has tensors under the kernel's "search", which can be flattened. They are
saved even where they are zero, because torch.distributed.checkpoint loads only the keys that a
fresh optimizer has. For that reason "overlap" is saved too, as a place for version 2's tuple.
"""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gen_stiefel.manifolds.scales import Gains
from gen_stiefel.optim.search import complete_state, learned_factors, learned_overlaps, moment_keys

FORMAT_VERSION = 3
type StateDict = dict[str, Any]
_ADAM_KEYS = ("step", "exp_avg", "exp_avg_sq")
_OPTIONS_OF_VERSION_1 = {"euclidean_scale": 1.0, "decoupled_weight_decay": False}


def pack(optimizer: Optimizer, saved: StateDict) -> StateDict:
    state = dict(saved["state"])
    for index, param in _params_by_index(optimizer, saved).items():
        if index in state:
            own = state[index] = {k: int(v) if _is_count(v) else v for k, v in state[index].items()}
            searches = sorted(key for key in own if key.startswith("search"))
            for key, overlap in zip(searches, learned_overlaps(param), strict=False):
                own |= {key: complete_state(own[key], overlap.tensors), "overlap": 0}
    return {**saved, "state": state}


def unpack(optimizer: Optimizer, saved: StateDict) -> StateDict:
    """Check a saved state, and return it as torch would have saved it today."""
    groups = [_upgraded(optimizer, group, saved["state"]) for group in saved["param_groups"]]
    state = {index: dict(own) for index, own in saved["state"].items()}
    params = _params_by_index(optimizer, saved)
    index_of = {id(param): index for index, param in params.items()}
    for index, param in params.items():
        own, manifold = state.get(index, {}), getattr(param, "manifold", None)
        if "factor" in own and manifold and manifold.parts[0][1].kept_gram is None:
            raise ValueError(
                f"this state keeps the Gram matrix of {manifold.layer_name!r}: constrain with "
                'init="keep", as the run that saved it did'
            )
        if "gains" in own and manifold and not isinstance(manifold.parts[0][1].scale, Gains):
            raise ValueError(
                f"this state has gains for {manifold.layer_name!r}: constrain with gains=True, as "
                "the run that saved it did"
            )
        of_factors = [state.pop(index_of.get(id(f)), None) for f in learned_factors(param)]
        older = own.pop("overlap", 0) or [[s[k] for k in _ADAM_KEYS] for s in of_factors if s]
        if older:
            # In version 1, a kernel that had only been searched had no state of its own.
            state[index] = own | {"search": _search_state(older)}
            state[index].setdefault("step", 0)
    return {**saved, "state": state, "param_groups": groups}


def drop_state_of_another_kind(state: dict[str, Any], is_point: bool) -> None:
    """Only points count in integers. Other state dates from before `constrain` or `release`."""
    step = state.get("step")
    if (isinstance(step, int) or _is_count(step)) != is_point:
        state.clear()


def _is_count(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype == torch.int64


def _search_state(factors: Any) -> dict[str, Tensor]:
    return {"step": factors[0][0]} | {
        key: moment
        for index, (_, *moments) in enumerate(factors)
        for key, moment in zip(moment_keys(index), moments, strict=True)
    }


def _upgraded(optimizer: Optimizer, group: StateDict, state: StateDict) -> StateDict:
    version = group.get("format_version", FORMAT_VERSION)
    if version > FORMAT_VERSION:
        raise ValueError(
            f"the optimizer was saved in format version {version}, and this gen_stiefel reads up "
            f"to {FORMAT_VERSION}: upgrade gen_stiefel"
        )
    if version == 1:
        group = {**group, **_OPTIONS_OF_VERSION_1}
        if group.pop("has_moments", False) and not state.keys() & set(group["params"]):
            raise ValueError("torch.distributed.checkpoint has dropped the overlaps' moments")
    if missing := sorted(optimizer.defaults.keys() - group.keys() - {"differentiable"}):
        name = type(optimizer).__name__
        raise ValueError(f"this state was not saved by {name}: it lacks {missing}")
    return {**group, "format_version": FORMAT_VERSION}


def _params_by_index(optimizer: Optimizer, saved: StateDict) -> dict[Any, Tensor]:
    indices = (index for group in saved["param_groups"] for index in group["params"])
    params = (param for group in optimizer.param_groups for param in group["params"])
    return dict(zip(indices, params, strict=False))  # torch names a mismatch
