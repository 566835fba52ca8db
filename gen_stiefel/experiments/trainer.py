"""The training loop of the command and the recipes: epochs, scores, progress and resuming."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import islice
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from gen_stiefel.experiments.arithmetic import convolutions_in
from gen_stiefel.experiments.console import console, progress_bar
from gen_stiefel.experiments.errors import Diverged, reason
from gen_stiefel.experiments.learner import Learner
from gen_stiefel.experiments.runs import Record, RunFolder

# Running statistics remember 1/momentum steps. They are sound once the run is this much longer.
_SETTLED = 30
_REFRESH_BATCHES = 32


class BatchSource(Protocol):
    """Inputs and their labels: `steps` batches an epoch, and those that are held out."""

    steps: int
    held_out_name: str
    unit: str

    def training(self, seed: int, augmented: bool = True) -> Iterator[tuple[Tensor, Tensor]]: ...
    def evaluation(self) -> Iterator[tuple[Tensor, Tensor]]: ...


@dataclass
class Trainer:
    """Trains `learner`, and scores it every `eval_every` epochs and after the last."""

    learner: Learner
    batches: BatchSource
    epochs: int
    seed: int = 0
    eval_every: int = 1
    title: str = "Training"
    prints_epochs: bool = True
    metrics: list[Record] = field(default_factory=list, init=False)

    def run(self, after_epoch: Callable[[], None] = lambda: None) -> Record:
        """Train the epochs that are left, and return the last record with the total seconds."""
        steps, done = self.batches.steps, len(self.metrics)
        with progress_bar() as bar, convolutions_in(self.learner.precision):
            task = bar.add_task(self.title, total=self.epochs * steps, completed=done * steps)
            for epoch in range(done + 1, self.epochs + 1):
                try:
                    record = self._train_epoch(epoch, lambda: bar.advance(task))
                    if epoch == self.epochs or (self.eval_every and epoch % self.eval_every == 0):
                        record |= self._evaluate(epoch) | self.learner.measure(self.metrics)
                except (FloatingPointError, torch.linalg.LinAlgError) as error:  # type: ignore[attr-defined]
                    raise Diverged(
                        f"The run diverged in epoch {epoch}: {reason(error)}. Try lower rates."
                    ) from error
                self.metrics.append(record)
                after_epoch()
                if self.prints_epochs:
                    console.print(f"Epoch {epoch}/{self.epochs}: {summary(record)}")
        seconds = sum(record["seconds"] for record in self.metrics)
        return {"status": "finished", **self.metrics[-1], "seconds": seconds}

    def complete(
        self, folder: RunFolder, settings: Record, data: Record, **notes: object
    ) -> Record:
        """`run`, going on from the checkpoint in `folder`. A run that has ended is not repeated.

        `settings` and `data` are what decides the result, so a folder with others is refused.
        """
        on_first = self.learner.world.on_first
        description = {"settings": settings, "processes": self.learner.world.size, "data": data}
        with ExitStack() as stack:
            on_first(lambda: stack.enter_context(folder.lock()))
            on_first(lambda: folder.begin(description | notes))
            if not on_first(lambda: folder.result):
                self._resume(folder)
        return on_first(folder.outcome)

    def _resume(self, folder: RunFolder) -> None:
        learner, on_first = self.learner, self.learner.world.on_first
        if checkpoint := on_first(folder.checkpoint):
            with folder.restoring("checkpoint.pt"):
                learner.load_state_dict(checkpoint["state"])
            self.metrics = checkpoint["metrics"]
            console.print(f"Resuming after epoch {len(self.metrics)}.")

        def save() -> None:
            folder.save_epoch(learner.state_dict(), self.metrics)

        try:
            result = self.run(lambda: on_first(save))
        except Diverged as error:
            cause = reason(error.__cause__ or error)
            result = {"status": "diverged", "epoch": len(self.metrics), "reason": cause}
        except KeyboardInterrupt:
            console.print(f"The same command resumes after epoch {len(folder.metrics)}.")
            raise
        else:
            on_first(lambda: folder.save("model.pt", learner.export()))
        on_first(lambda: folder.write_json("result.json", result))

    def _train_epoch(self, epoch: int, advance: Callable[[], None]) -> Record:
        learner, world = self.learner, self.learner.world
        # Seeding each epoch afresh leaves no random state for the checkpoint to carry.
        torch.manual_seed(derived_seed(self.seed, epoch, world.rank + 1))
        record = {"epoch": epoch, **learner.status()}
        start = time.perf_counter()
        learner.model.train()
        total = torch.zeros((), device=world.device)
        for inputs, labels in self.batches.training(derived_seed(self.seed, epoch)):
            total += learner.step(inputs, labels)
            advance()
        loss = world.sum(total).item() / (self.batches.steps * world.size)
        seconds = time.perf_counter() - start

        world.share_first(learner.batch_statistics())
        if not math.isfinite(loss):
            raise FloatingPointError(f"the loss is {loss}")
        for name, value in learner.model.state_dict().items():
            if isinstance(value, Tensor) and not value.isfinite().all():
                raise FloatingPointError(f"{name} is not finite")
        return record | {"train_loss": loss, "seconds": seconds}

    def _evaluate(self, epoch: int) -> Record:
        """Score the model, with fresh batch statistics while the running ones lag behind."""
        learner, steps = self.learner, epoch * self.batches.steps
        if all(steps * (layer.momentum or 0) >= _SETTLED for layer in learner.batch_norms):
            return self._score()
        running = [buffer.clone() for buffer in learner.batch_statistics()]
        # The statistics are for images as they will be scored.
        batches = self.batches.training(derived_seed(self.seed, epoch), augmented=False)
        learner.refresh_statistics(islice(batches, _REFRESH_BATCHES))
        learner.world.share_first(learner.batch_statistics())
        record = self._score()
        if epoch < self.epochs:  # so that --eval-every leaves no trace in the weights
            for buffer, before in zip(learner.batch_statistics(), running, strict=True):
                buffer.copy_(before)
        return record

    def _score(self) -> Record:
        scores, count = self.learner.evaluate(self.batches.evaluation())
        if not math.isfinite(scores["loss"]):
            raise FloatingPointError(f"the held-out loss is {scores['loss']}")
        scores[self.batches.unit] = count
        return {f"{self.batches.held_out_name}_{name}": value for name, value in scores.items()}


def derived_seed(seed: int, epoch: int = 0, stream: int = 0) -> int:
    """An independent seed for each epoch and each use of random numbers in it."""
    return int(np.random.SeedSequence([seed, epoch, stream]).generate_state(1)[0])


def summary(record: Record) -> str:
    """An epoch's record, or a result, on one line."""
    formats = {
        "train_loss": "loss {:.4f}",
        "validation_error": "validation error {:.2%}",
        "test_error": "test error {:.2%}",
        "constraint_error": "constraint error {:.1e}",
        "condition": "cond(S) {:.3g}",
        "seconds": "{:.1f} s",
    }
    return ", ".join(
        text.format(record[name]) for name, text in formats.items() if record.get(name) is not None
    )
