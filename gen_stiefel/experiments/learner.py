"""A network under one method: its constraint, optimizers and schedules, and one step of them."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.optim import SGD, Optimizer
from torch.optim.lr_scheduler import ChainedScheduler, CosineAnnealingLR, LRScheduler, MultiStepLR
from torch.optim.swa_utils import update_bn

import gen_stiefel as gs
from gen_stiefel.experiments.arithmetic import autocast
from gen_stiefel.experiments.baseline import KernelMuon
from gen_stiefel.experiments.distributed import World
from gen_stiefel.experiments.methods import METHODS
from gen_stiefel.experiments.settings import Settings

from geoopt.optim import RiemannianAdam

# The factor, and the shares of the run at which it applies: epochs 60, 120, 160 of 200, or of 160.
_STEP_DECAYS = {"step": (0.2, (0.3, 0.6, 0.8)), "step-svhn": (0.1, (0.375, 0.75))}


class Learner:
    """Constrains `model` in place and trains it for `steps` steps, as resolved `settings` say."""

    def __init__(
        self, model: nn.Module, settings: Settings, steps: int, world: World, compile: bool = False
    ) -> None:
        self.model, self.settings, self.device = model, settings, world.device
        self.manifold = METHODS[settings.method].manifold
        model.to(world.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        if self.manifold:
            every_kernel = METHODS[settings.method].takes_every_kernel
            weights = (lambda _, weight: weight.dim() == 4) if every_kernel else None
            overlap = settings.overlap or "identity"
            gs.constrain(model, self.manifold, overlap=overlap, init="random", weights=weights)

        self.optimizers = _optimizers(model, settings)
        self.schedulers = [_decay(optimizer, settings, steps) for optimizer in self.optimizers]
        share = settings.search_fraction
        self.search_steps = max(1, round(share * steps)) if share else 0
        if settings.search_fraction is not None:
            search = gs.optim.SearchThenTrain(self.optimizers[0], self.search_steps)
            self.schedulers[0] = ChainedScheduler([self.schedulers[0], search])
        # torch's first scale, 2¹⁶, overflows at once and would cost the first steps.
        self.scaler = torch.GradScaler(
            self.device.type, 2.0**10, enabled=settings.precision == "fp16"
        )

        shared = world.wrap(model)
        self._forward = torch.compile(shared, dynamic=False) if compile else shared

    @property
    def lr(self) -> float:
        """The kernels' current rate."""
        return float(self.optimizers[0].param_groups[0]["lr"])

    def step(self, images: Tensor, labels: Tensor) -> Tensor:
        """Learn from one batch, and return its cross-entropy without waiting for the device."""
        with autocast(self.settings.precision, self.device):
            loss = objective = cross_entropy(self._forward(images), labels)
        if strength := self.settings.orthogonality_penalty:
            objective = loss + gs.orthogonality_penalty(self.model, strength)
        self.scaler.scale(objective).backward()
        if isinstance(self.optimizers[0], KernelMuon):
            self.optimizers[0].take_gradients()
        for optimizer, scheduler in zip(self.optimizers, self.schedulers, strict=True):
            self.scaler.step(optimizer)
            optimizer.zero_grad()
            scheduler.step()
        self.scaler.update()
        return loss.detach()

    def refresh_statistics(self, batches: Iterable[tuple[Tensor, Tensor]]) -> None:
        """Replace batch normalisation's running statistics with their mean over `batches`."""
        with autocast(self.settings.precision, self.device):
            update_bn(batches, self.model)

    @torch.no_grad()
    def score(self, images: Tensor, labels: Tensor) -> Tensor:
        """A batch's summed cross-entropy, its number of mistakes and its size."""
        with autocast(self.settings.precision, self.device):
            logits = self.model(images).float()
        loss = cross_entropy(logits, labels, reduction="sum")
        return torch.stack([loss, (logits.argmax(1) != labels).sum(), loss.new_tensor(len(labels))])

    def state_dict(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self._parts().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, part in self._parts().items():
            part.load_state_dict(state[name])
        if isinstance(self.optimizers[0], RiemannianAdam):
            # Loading turns its step counts into float32 tensors, which round the bias correction.
            for moments in self.optimizers[0].state.values():
                moments["step"] = int(moments["step"])

    def _parts(self) -> dict[str, Any]:
        return {
            "model": self.model,
            "scaler": self.scaler,
            **{f"optimizer{i}": optimizer for i, optimizer in enumerate(self.optimizers)},
            **{f"scheduler{i}": scheduler for i, scheduler in enumerate(self.schedulers)},
        }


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
