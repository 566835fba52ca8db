"""Unconstrained parameters, which move as under torch.optim and have its state keys."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam

from gen_stiefel.backend.precision import is_half, working_dtype
from gen_stiefel.optim.options import Group, RateTensors
from gen_stiefel.optim.weight_map import dense_gradient, merged

ADAM_LR = 1e-3


class PlainBucket:
    """Parameters of one kind and one group. Those in half precision move by way of a float32 copy.

    bfloat16 would round small steps away, and float16 would turn Adam's into NaN.
    """

    def __init__(
        self, params: list[Tensor], state: Any, group: Group, capturable: bool, for_graph: bool
    ) -> None:
        self.params, self.group, self.capturable = params, group, capturable
        self.states = [state[param] for param in params]
        self.is_adam = "betas" in group
        self.lr: Any = 0.0
        self.beta2 = 0.0  # apart from β₁, which a scheduler may change
        dtype, device = working_dtype(params[0].dtype), params[0].device
        self._rates = RateTensors(torch.empty(0, dtype=dtype, device=device), 2)
        # As in torch, a count stays on the host unless a graph needs it.
        counter = device if capturable or for_graph else torch.device("cpu")
        for param, own in zip(params, self.states, strict=True):
            _allocate(param, own, group, counter)

    def tensors(self) -> list[Tensor]:
        return self._rates.tensors

    def prepare(self, lr: Tensor | float, *, for_graph: bool = False) -> None:
        self.lr, self.beta2 = lr, self.group["betas"][1] if self.is_adam else 0.0
        if self.capturable or for_graph:
            self._rates.fill_(lr, self._momentum())

    def step_(self) -> None:
        values = self.params
        if is_half(values[0].dtype):
            values = [own["copy"] for own in self.states]
            for copy, param in zip(values, self.params, strict=True):
                copy.copy_(merged(copy, param.to(copy.dtype), param.dtype))
        grads = [dense_gradient(param).to(values[0].dtype) for param in self.params]
        if self.capturable or torch.compiler.is_compiling():
            lr, momentum = self._rates.tensors
        else:
            lr, momentum = float(self.lr), self._momentum()  # type: ignore[assignment]
        (self._adam_ if self.is_adam else self._sgd_)(values, grads, lr, momentum)
        if values is not self.params:
            torch.foreach.copy_(self.params, values)

    def _momentum(self) -> Any:
        return self.group["betas"][0] if self.is_adam else self.group["momentum"]

    def _sgd_(self, params: list[Tensor], grads: Any, lr: Any, momentum: Any) -> None:
        """torch's own function looks at the momentum's value, which a graph cannot."""
        decay = self.group["weight_decay"]
        if self.group.get("decoupled_weight_decay"):
            torch.foreach.mul_(params, 1 - lr * decay)
        elif decay:
            grads = torch.foreach.add(grads, params, alpha=decay)
        if "momentum_buffer" in self.states[0]:
            buffers = [own["momentum_buffer"] for own in self.states]
            torch.foreach.mul_(buffers, momentum)
            torch.foreach.add_(buffers, grads)
            if self.group["nesterov"]:
                grads = _add_scaled(torch.foreach.add, grads, buffers, momentum)
            else:
                grads = buffers
        _add_scaled(torch.foreach.add_, params, grads, -lr)

    def _adam_(self, params: list[Tensor], grads: list[Tensor], lr: Any, beta1: Any) -> None:
        is_fused = self.capturable and not torch.compiler.is_compiling()
        if is_fused:  # whose kernel walks all its tensors in one order
            grads = [
                grad if grad.stride() == param.stride() else torch.empty_like(param).copy_(grad)
                for param, grad in zip(params, grads, strict=True)
            ]
        adam(
            params,
            grads,
            [own["exp_avg"] for own in self.states],
            [own["exp_avg_sq"] for own in self.states],
            [],
            [own["step"] for own in self.states],
            foreach=not is_fused,
            fused=is_fused,
            capturable=isinstance(lr, Tensor),
            has_complex=params[0].is_complex(),
            lr=lr,
            beta1=self._momentum() if is_fused else beta1,
            beta2=self.beta2,
            eps=self.group["eps"],
            weight_decay=self.group["weight_decay"],
            decoupled_weight_decay=self.group.get("decoupled_weight_decay", False),
            amsgrad=False,
            maximize=False,
        )


def _allocate(param: Tensor, own: dict[str, Any], group: Group, counter: torch.device) -> None:
    keys = ["exp_avg", "exp_avg_sq"] if "betas" in group else []
    keys += ["momentum_buffer"] * bool(not keys and (group["momentum"] or "momentum_buffer" in own))
    if is_half(param.dtype):
        keys.append("copy")
    else:
        own.pop("copy", None)
    dtype = working_dtype(param.dtype)
    for key in keys:
        value = own.get(key)
        if value is None or (value.dtype, value.device, value.stride()) != (
            dtype,
            param.device,
            param.stride(),
        ):
            own[key] = torch.zeros_like(param, dtype=dtype)
            if value is not None:
                own[key].copy_(value)
    if "betas" in group:
        own["step"] = torch.as_tensor(own.get("step", 0.0), device=counter, dtype=torch.float32)


def _add_scaled(add: Any, tensors: list[Tensor], others: list[Tensor], scale: Any) -> Any:
    if isinstance(scale, Tensor):
        return add(tensors, torch.foreach.mul(others, scale))
    return add(tensors, others, alpha=scale)
