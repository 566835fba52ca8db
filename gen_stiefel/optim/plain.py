"""Updates of unconstrained tensors, by torch's own foreach kernels and with its state keys."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from gen_stiefel.backend.precision import is_half
from gen_stiefel.optim.copies import merged
from gen_stiefel.optim.rule import Group
from gen_stiefel.optim.stack import State, gradient_of

ADAM_LR = 1e-3
States = Sequence[dict[str, Any]]
Update = Callable[[list[Tensor], list[Tensor], States, Group], None]


def move_(update: Update, params: list[Tensor], state: State, group: Group) -> None:
    """Update parameters, those in half precision by way of a float32 copy.

    bfloat16 would round small steps away, and float16 would turn Adam's into NaN.
    """
    states = [state[param] for param in params]
    values = list(map(_in_full_precision, params, states, strict=True))
    grads = [gradient_of(p).to(value.dtype) for p, value in zip(params, values, strict=True)]
    update(values, grads, states, group)
    for param, value in zip(params, values, strict=True):
        if value is not param:
            param.copy_(value)


def _in_full_precision(param: Tensor, state: dict[str, Any]) -> Tensor:
    if not is_half(param.dtype):
        state.pop("copy", None)
        return param
    copy = state["copy"] = merged(state["copy"], param) if "copy" in state else param.float()
    return copy


def _rate(group: Group) -> float:
    return float(group["lr"] * group.get("euclidean_scale", 1.0))


def sgd_update(params: list[Tensor], grads: list[Tensor], states: States, group: Group) -> None:
    has_momentum = group["momentum"] != 0
    decay = group["weight_decay"]
    if group.get("decoupled_weight_decay"):
        torch._foreach_mul_(params, 1 - _rate(group) * decay)
        decay = 0.0
    if group["nesterov"] and not decay:
        grads = [grad.clone() for grad in grads]  # the foreach kernel would overwrite them
    buffers = [state.get("momentum_buffer") if has_momentum else None for state in states]
    sgd(
        params,
        grads,
        buffers,
        has_sparse_grad=any(grad.is_sparse for grad in grads),
        foreach=True,
        lr=_rate(group),
        momentum=group["momentum"],
        nesterov=group["nesterov"],
        weight_decay=decay,
        dampening=0.0,
        maximize=False,
    )
    if has_momentum:
        for state, buffer in zip(states, buffers, strict=True):
            state["momentum_buffer"] = buffer


def adam_update(params: list[Tensor], grads: list[Tensor], states: States, group: Group) -> None:
    for param, state in zip(params, states, strict=True):
        if "step" not in state:
            state["step"] = torch.zeros((), dtype=torch.float32, device="cpu")
            state["exp_avg"] = torch.zeros_like(param)
            state["exp_avg_sq"] = torch.zeros_like(param)
    adam(
        params,
        [grad.to_dense() if grad.is_sparse else grad for grad in grads],
        [state["exp_avg"] for state in states],
        [state["exp_avg_sq"] for state in states],
        [],
        [state["step"] for state in states],
        foreach=True,
        has_complex=any(param.is_complex() for param in params),
        lr=_rate(group),
        beta1=group["betas"][0],
        beta2=group["betas"][1],
        eps=group["eps"],
        weight_decay=group["weight_decay"],
        decoupled_weight_decay=group.get("decoupled_weight_decay", False),
        amsgrad=False,
        maximize=False,
    )
