"""The language model recipe with more methods: ours without gains, Muon with more, and SOAP.

    PYTHONPATH=recipes python -m benchmarks.language_model_parts tune --methods sphere soap

SOAP comes with the extra `peers`.
"""

from dataclasses import replace

import language_model
import torch
from language_model import METHODS, Method
from muon_h import add_gains
from torch import nn
from tuning import Choice

from gen_stiefel.backend.precision import fastest_dtype, roundoff
from gen_stiefel.experiments.cli import run_recipe
from gen_stiefel.geometry.metric import EUCLIDEAN
from gen_stiefel.optim.functional import matrix_sign


class PreconditionedMuon(torch.optim.Muon):
    """Muon in a metric on each layer's inputs, which is measured from the gradients.

    The step is msign(UR)Rᵀ, at the length of that sign. R shrinks along the inputs in which
    A = URRᵀ is largest, and relaxes towards I. At rest it is about the inverse fourth root of the
    mean of UᵀU, as in Shampoo.
    """

    @torch.no_grad()
    def step(self) -> None:
        (group,) = self.param_groups
        lr, momentum = group["lr"], group["momentum"]
        for weight in group["params"]:
            outputs, inputs = weight.shape
            if not (state := self.state[weight]):
                state["m"] = torch.zeros_like(weight)
                state["r"] = torch.eye(inputs, device=weight.device)
            nesterov = weight.grad + momentum * state["m"].mul_(momentum).add_(weight.grad)
            dtype = fastest_dtype(weight.dtype, weight.device, weight.numel())
            r = state["r"].to(dtype)
            whitened = nesterov.to(dtype) @ r
            sign = matrix_sign(whitened, EUCLIDEAN, roundoff(dtype, weight.device))
            direction, a = _unit(sign @ r.T) * sign.norm(), _unit(whitened @ r.T)
            size = (a @ a.T if outputs < inputs else a.T @ a).norm().clamp_min(1e-6)
            state["r"].sub_(a.T @ (a @ r) / (2 * size)).mul_(0.995).diagonal().add_(0.005)
            weight.mul_(1 - lr * group["weight_decay"])
            weight.sub_(lr * max(1, outputs / inputs) ** 0.5 * direction.float())


def _unit(matrix: torch.Tensor) -> torch.Tensor:
    return matrix / matrix.norm().clamp_min(1e-12)


def soap(weights: list[nn.Parameter], lr: float, momentum: float) -> torch.optim.Optimizer:
    from emerging_optimizers.soap import SOAP

    return SOAP(weights, lr, (momentum, 0.99), weight_decay=0.1)


MUON = METHODS["muon"]
PARTS = {
    "sphere": replace(METHODS["grassmann-muon"], constraint={"manifold": "sphere"}),
    "muon-no-decay": replace(MUON, options={"weight_decay": 0.0}),
    "muon-more-decay": replace(MUON, options={"weight_decay": 0.3}),
    "muon-gains": replace(MUON, prepare=add_gains),
    "muon-metric": replace(MUON, optimizer=PreconditionedMuon),
    "soap": Method(soap, Choice(0.008, 0.9)),
}

if __name__ == "__main__":
    METHODS.update(PARTS)
    run_recipe(language_model.main)
