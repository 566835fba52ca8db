"""A model with its optimizers and schedules: one step of them, and their scores."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.swa_utils import update_bn

import gen_stiefel as gs
from gen_stiefel.experiments.arithmetic import autocast
from gen_stiefel.experiments.runs import Record
from gen_stiefel.experiments.settings import Precision
from gen_stiefel.experiments.world import World


class Learner:
    """Trains a classifier that is on `world`'s device. Each optimizer has a per-step scheduler.

    A recipe with its own objective overrides `loss`, and one with more figures `scores`.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        schedulers: Sequence[LRScheduler],
        world: World,
        precision: Precision = "fp32",
        compile: bool = False,
    ) -> None:
        self.model, self.optimizers, self.schedulers = model, optimizers, schedulers
        self.world, self.precision = world, precision
        self.is_constrained = any(hasattr(weight, "manifold") for weight in model.parameters())
        kinds = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d
        self.batch_norms = [layer for layer in model.modules() if isinstance(layer, kinds)]
        # torch's first scale, 2¹⁶, overflows at once and would cost the first steps.
        self.scaler = torch.GradScaler(world.device.type, 2.0**10, enabled=precision == "fp16")
        shared = world.wrap(model)
        self._forward = torch.compile(shared, dynamic=False) if compile else shared

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """What training minimises, as a mean over the batch."""
        return cross_entropy(logits, labels)

    def scores(self, logits: Tensor, labels: Tensor) -> dict[str, Tensor]:
        """Held-out figures, each summed over the batch."""
        loss = cross_entropy(logits, labels, reduction="sum")
        return {"loss": loss, "error": (logits.argmax(1) != labels).sum()}

    def step(self, inputs: Tensor, labels: Tensor) -> Tensor:
        """Learn from one batch, and return its loss without waiting for the device."""
        self._backward(loss := self._loss_on(inputs, labels))
        for optimizer, scheduler in zip(self.optimizers, self.schedulers, strict=True):
            self.scaler.step(optimizer)
            optimizer.zero_grad()
            scheduler.step()
        self.scaler.update()
        return loss.detach()

    def warm_up(self, inputs: Tensor, labels: Tensor) -> None:
        """A pass that keeps compiling out of the epochs' times. Batch statistics count it."""
        self._loss_on(inputs, labels).backward()
        self.model.zero_grad()

    def _loss_on(self, inputs: Tensor, labels: Tensor) -> Tensor:
        with autocast(self.precision, self.world.device):
            return self.loss(self._forward(inputs), labels)

    def _backward(self, loss: Tensor) -> None:
        self.scaler.scale(loss).backward()

    @torch.no_grad()
    def evaluate(self, batches: Iterable[tuple[Tensor, Tensor]]) -> tuple[Record, int]:
        """The mean of each of `scores` over all processes' batches, and the number of labels."""
        self.model.eval()
        sums, count = [], 0
        for inputs, labels in batches:
            with autocast(self.precision, self.world.device):
                logits = self.model(inputs).float()
            sums.append(self.scores(logits, labels))
            count += len(labels)
        # A process may have had no batch, and so cannot name the scores by itself.
        names = self.world.on_first(lambda: list(sums[0]))
        totals = torch.zeros(len(names), device=self.world.device)
        for batch in sums:
            totals += torch.stack([batch[name] for name in names])
        count = int(self.world.sum(torch.tensor(count, device=self.world.device)))
        means = (total / count for total in self.world.sum(totals).tolist())
        return dict(zip(names, means, strict=True)), count

    def status(self) -> Record:
        """What an epoch's record notes at its start."""
        return {"lr": float(self.optimizers[0].param_groups[0]["lr"])}

    def measure(self, history: Sequence[Record]) -> Record:
        """What a record notes of the weights, after the epochs in `history` and one more."""
        error = gs.constraint_error(self.model) if self.is_constrained else None
        return {"constraint_error": error}

    def batch_statistics(self) -> list[Tensor]:
        """What batch normalisation has gathered."""
        return [buffer for layer in self.batch_norms for buffer in layer.buffers()]

    def refresh_statistics(self, batches: Iterable[tuple[Tensor, Tensor]]) -> None:
        """Replace batch normalisation's running statistics with their mean over `batches`."""
        with autocast(self.precision, self.world.device):
            update_bn(batches, self.model)

    def export(self) -> dict[str, Tensor]:
        """Release the model, and return its plain state dict."""
        if self.is_constrained:
            gs.release(self.model)
        return {name: value.cpu().contiguous() for name, value in self.model.state_dict().items()}

    def state_dict(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self._parts().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, part in self._parts().items():
            part.load_state_dict(state[name])

    def _parts(self) -> dict[str, Any]:
        return {
            "model": self.model,
            "scaler": self.scaler,
            **{f"optimizer{i}": optimizer for i, optimizer in enumerate(self.optimizers)},
            **{f"scheduler{i}": scheduler for i, scheduler in enumerate(self.schedulers)},
        }
