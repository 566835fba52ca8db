"""A network under one of the command's methods: its constraint, optimizers and schedules."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Optimizer
from torch.optim.lr_scheduler import ChainedScheduler, CosineAnnealingLR, LRScheduler, MultiStepLR

import gen_stiefel as gs
from gen_stiefel.experiments.baseline import KernelMuon
from gen_stiefel.experiments.learner import Learner
from gen_stiefel.experiments.methods import METHODS
from gen_stiefel.experiments.runs import Record
from gen_stiefel.experiments.settings import Settings
from gen_stiefel.experiments.world import World

from geoopt.optim import RiemannianAdam

# The factor, and the shares of the run at which it applies: epochs 60, 120, 160 of 200, or of 160.
_STEP_DECAYS = {"step": (0.2, (0.3, 0.6, 0.8)), "step-svhn": (0.1, (0.375, 0.75))}


class MethodLearner(Learner):
    """Constrains `model` in place and trains it for `steps` steps, as resolved `settings` say."""

    def __init__(
        self, model: nn.Module, settings: Settings, steps: int, world: World, compile: bool = False
    ) -> None:
        self.settings, self.manifold = settings, METHODS[settings.method].manifold
        model.to(world.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        if self.manifold:
            every_kernel = METHODS[settings.method].takes_every_kernel
            weights = (lambda _, weight: weight.dim() == 4) if every_kernel else None
            overlap = settings.overlap or "identity"
            gs.constrain(model, self.manifold, overlap=overlap, init="random", weights=weights)

        optimizers = _optimizers(model, settings)
        schedulers = [_decay(optimizer, settings, steps) for optimizer in optimizers]
        share = settings.search_fraction
        self.search_steps = max(1, round(share * steps)) if share else 0
        if share is not None:
            search = gs.optim.SearchThenTrain(optimizers[0], self.search_steps)
            schedulers[0] = ChainedScheduler([schedulers[0], search])
        super().__init__(model, optimizers, schedulers, world, settings.precision, compile)

    def _backward(self, loss: Tensor) -> None:
        if strength := self.settings.orthogonality_penalty:
            loss = loss + gs.orthogonality_penalty(self.model, strength)
        super()._backward(loss)
        if isinstance(self.optimizers[0], KernelMuon):
            self.optimizers[0].take_gradients()

    def status(self) -> Record:
        return {"searching": self.schedulers[-1].last_epoch < self.search_steps} | super().status()

    @torch.no_grad()
    def measure(self, history: Sequence[Record]) -> Record:
        record = super().measure(history)
        if self.manifold == "grassmann":
            record["penalty"] = float(gs.orthogonality_penalty(self.model, 1.0))
        if self.settings.overlap:
            # A dense S is costly to decompose, and stays as it is once the search is over.
            settled = [r["condition"] for r in history if "condition" in r and not r["searching"]]
            if self.search_steps and settled:
                record["condition"] = settled[0]
            else:
                record["condition"] = max(gs.overlap_condition(self.model).values())
        return record

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        if isinstance(self.optimizers[0], RiemannianAdam):
            # Loading turns its step counts into float32 tensors, which round the bias correction.
            for moments in self.optimizers[0].state.values():
                moments["step"] = int(moments["step"])


def _optimizers(model: nn.Module, settings: Settings) -> list[Optimizer]:
    """The kernels' optimizer, then Nesterov SGD for the rest, as both papers' code has it."""
    assert settings.lr is not None, "the settings are not resolved"
    nesterov: dict[str, Any] = {"momentum": settings.momentum, "nesterov": settings.momentum > 0}
    optimizer = METHODS[settings.method].optimizer
    if optimizer is None:
        return [
            SGD(model.parameters(), settings.lr, weight_decay=settings.weight_decay, **nesterov)
        ]

    groups = gs.param_groups(
        model,
        settings.lr,
        euclidean_lr=settings.euclidean_lr,
        overlap_lr=settings.overlap_lr,
        weight_decay=settings.weight_decay,
        overlap_penalty=settings.overlap_penalty or 0.0,
        overlap_power=settings.overlap_power or 2.0,
    )
    offered = {
        "momentum": settings.manifold_momentum,
        "betas": (settings.manifold_momentum, 0.99),
        "iterations": settings.iterations,
        "gradient": settings.gradient,
    }
    del offered["momentum" if "adam" in settings.method else "betas"]
    options = {name: value for name, value in offered.items() if value is not None}
    if optimizer is KernelMuon:
        kernels = {m.weight: None for m in model.modules() if isinstance(m, nn.Conv2d)}
        rest = [g | {"params": [p for p in g["params"] if p not in kernels]} for g in groups]
        muon = KernelMuon(kernels, lr=settings.lr, weight_decay=settings.kernel_decay, **options)
        return [muon, SGD(rest, **nesterov)]
    constrained = [group for group in groups if group["name"] in ("manifold", "overlap")]
    plain = [group for group in groups if group["name"] in ("decay", "no_decay")]
    return [optimizer(constrained, lr=settings.lr, **options), SGD(plain, **nesterov)]


def _decay(optimizer: Optimizer, settings: Settings, steps: int) -> LRScheduler:
    """Counted in steps, so that a run of a few epochs has the same shape as a long one."""
    if settings.schedule == "cosine":
        return CosineAnnealingLR(optimizer, steps)
    factor, shares = _STEP_DECAYS[settings.schedule]
    return MultiStepLR(optimizer, [max(1, round(share * steps)) for share in shares], factor)
