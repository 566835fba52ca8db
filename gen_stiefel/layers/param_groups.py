"""Sorting a model's parameters into optimizer groups."""

from typing import Any

from torch import nn

from gen_stiefel._geoopt import Euclidean
from gen_stiefel.layers.binding import manifold_parameters
from gen_stiefel.layers.views import NORMALISATIONS
from gen_stiefel.manifolds import Sphere
from gen_stiefel.optim.options import check_option
from gen_stiefel.optim.search import learned_factors
from gen_stiefel.overlaps.stored import Overlap


def param_groups(
    model: nn.Module,
    lr: float,
    *,
    euclidean_lr: float | None = None,
    sphere_lr: float | None = None,
    overlap_lr: float | None = None,
    weight_decay: float = 0.0,
    overlap_penalty: float = 0.0,
    overlap_power: float = 2.0,
) -> list[dict[str, Any]]:
    """Return optimizer groups, each with a "name". Empty ones are left out.

    - "manifold": the constrained parameters, at `lr`.
    - "sphere": only if `sphere_lr` is given, those of them that are on the sphere or on G(1,n).
    - "overlap": the factors of learnable overlaps, only if `overlap_lr` is given. They minimise
      the loss plus overlap_penalty·‖S − I‖_F^overlap_power, a term that the optimizer adds.
    - "decay": other weights, at `euclidean_lr`, with `weight_decay` or else the optimizer's own.
    - "no_decay": biases and normalisation, at `euclidean_lr`.

    Without a `euclidean_lr`, the last two take `lr`. Our Adam and Muon set theirs to 1e-3.
    """
    plain = {"lr": lr, "borrows_lr": True} if euclidean_lr is None else {"lr": euclidean_lr}
    check_option("lr", lr)
    check_option("lr", plain["lr"], called="euclidean_lr")
    check_option("lr", sphere_lr or 0, called="sphere_lr")
    check_option("lr", overlap_lr or 0, called="overlap_lr")
    check_option("weight_decay", weight_decay)
    check_option("penalty", overlap_penalty, called="overlap_penalty")
    check_option("penalty_power", overlap_power, called="overlap_power")

    factors = [f for _, param in manifold_parameters(model) for f in learned_factors(param)]
    if overlap_lr is not None and not factors:
        raise ValueError(
            "overlap_lr was given, but the model has no learnable overlap: pass "
            'overlap="kronecker", "diagonal" or "dense" to constrain'
        )
    if overlap_penalty and overlap_lr is None:
        raise ValueError("overlap_penalty needs overlap_lr: a fixed overlap does not feel it")

    members = _sort_parameters(model, sphere_lr is not None) | {
        "overlap": [] if overlap_lr is None else factors
    }
    penalty = {"penalty": overlap_penalty, "penalty_power": overlap_power}
    options: dict[str, dict[str, Any]] = {
        "manifold": {"lr": lr, "weight_decay": 0.0},
        "sphere": {"lr": sphere_lr, "weight_decay": 0.0},
        "overlap": {"lr": overlap_lr, "weight_decay": 0.0, **penalty},
        "decay": plain | ({"weight_decay": weight_decay} if weight_decay else {}),
        "no_decay": plain | {"weight_decay": 0.0},
    }
    return [
        {"name": name, "params": members[name], **settings}
        for name, settings in options.items()
        if members[name]
    ]


def _sort_parameters(model: nn.Module, spheres_apart: bool) -> dict[str, list[nn.Parameter]]:
    members: dict[str, list[nn.Parameter]] = {
        "manifold": [],
        "sphere": [],
        "decay": [],
        "no_decay": [],
    }
    for name, param in model.named_parameters():
        path, _, leaf = name.rpartition(".")
        owner = model.get_submodule(path)
        if isinstance(owner, Overlap):
            continue
        manifold = getattr(param, "manifold", None)
        if manifold is not None and not isinstance(manifold, Euclidean):
            is_apart = spheres_apart and isinstance(manifold, Sphere)
            members["sphere" if is_apart else "manifold"].append(param)
        elif "bias" in leaf or isinstance(owner, NORMALISATIONS):
            members["no_decay"].append(param)
        else:
            is_matrix = nn.parameter.is_lazy(param) or param.dim() > 1
            members["decay" if is_matrix else "no_decay"].append(param)
    return members
