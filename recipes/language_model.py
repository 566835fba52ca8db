"""Compare optimizers on a small decoder of bytes, with equal tuning for each.

    python recipes/language_model.py tune     # rates and momenta, on the validation text
    python recipes/language_model.py final    # each method's winner, on the test text

Give both stages the same flags. Without --text they read Python's standard library. Finished runs
are skipped, and an interrupted one resumes.
"""

import json
import math
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from itertools import accumulate
from pathlib import Path
from statistics import mean, median, stdev
from typing import Any, Literal

import torch
from corpus import Corpus, Windows
from decoder import Decoder
from matplotlib.figure import Figure
from muon_h import MuonH, add_gains
from torch import nn
from torch.optim import AdamW, Optimizer
from torch.optim.lr_scheduler import LambdaLR
from tuning import Choice, best, edges, search

import gen_stiefel as gs
from gen_stiefel.backend.precision import has_fast_bfloat16
from gen_stiefel.experiments.baseline import Muon
from gen_stiefel.experiments.cli import run_recipe
from gen_stiefel.experiments.console import console
from gen_stiefel.experiments.errors import Diverged, ExperimentError, require_memory
from gen_stiefel.experiments.learner import Learner
from gen_stiefel.experiments.report.tables import Table
from gen_stiefel.experiments.runs import RunFolder
from gen_stiefel.experiments.settings import Precision, Runtime, flag
from gen_stiefel.experiments.trainer import Trainer, derived_seed
from gen_stiefel.optim import CayleyMuon, GrassmannMuon


@dataclass(frozen=True)
class Method:
    """How the blocks' weight matrices train. All other parameters take the same AdamW."""

    optimizer: Callable[..., Optimizer]
    """Takes the matrices, `lr`, `momentum` and `options`."""
    start: Choice
    """Where tuning begins."""
    options: dict[str, Any] = field(default_factory=dict)
    constraint: dict[str, Any] = field(default_factory=dict)
    """The arguments of `gs.constrain`, if it applies."""
    prepare: Callable[[nn.Module], None] | None = None
    """Any other change to the blocks."""


def adamw(weights: list[Any], lr: float, momentum: float, weight_decay: float = 0.0) -> Optimizer:
    return AdamW(weights, lr, (momentum, 0.99), weight_decay=weight_decay, fused=True)


STIEFEL, SPHERE = ({"manifold": name, "gains": True} for name in ("stiefel", "sphere"))
METHODS = {
    "adamw": Method(adamw, Choice(0.004, 0.6), {"weight_decay": 0.1}),
    "muon": Method(Muon, Choice(0.03, 0.9), {"weight_decay": 0.1}),
    "muon-h": Method(MuonH, Choice(0.03, 0.9), prepare=add_gains),
    "cayley-muon": Method(CayleyMuon, Choice(0.03, 0.9), {}, STIEFEL),
    "grassmann-muon": Method(GrassmannMuon, Choice(0.03, 0.9), {}, SPHERE),
}


@dataclass(frozen=True)
class Task:
    """What every method is given."""

    width: int = 128
    depth: int = 2
    head_width: int = 32
    context: int = 64
    """Bytes in a window."""
    batch: int = 32
    """Windows a step."""
    steps: int = 500
    epochs: int = 10
    """The steps fall into this many equal stretches, with a checkpoint after each."""
    warm_up: float = 0.05
    """Share of the steps in which the rates rise. They then fall linearly to 0."""
    embedding_lr: float = 0.05
    head_lr: float = 0.004
    gain_lr: float = 0.01
    """Rate of the normalisation layers and of MuonH's gains. Ours take 0.2 of their own rate."""
    scored_bytes: int = 2**17
    """How much of the held-out text a score takes, at most."""
    precision: Precision | None = None
    """By default bf16 where the device is fast at it, and else fp32."""

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            limit = 1 if name == "warm_up" else math.inf
            if name != "precision" and not 0 < value < limit:
                raise ExperimentError(f"{flag(name)} must lie between 0 and {limit}, not {value}.")
        if self.steps % self.epochs:
            raise ExperimentError(f"--steps must be a multiple of --epochs ({self.epochs}).")
        if self.width % self.head_width or self.head_width % 2:
            raise ExperimentError("--head-width must be even, and divide --width.")

    def rate_factor(self, step: int) -> float:
        share = (step + 0.5) / self.steps
        return max(0.0, min(share / self.warm_up, (1 - share) / (1 - self.warm_up)))


class Study:
    """The runs of one task on one text, in a folder that is named after both."""

    def __init__(self, task: Task, text: Path | None, out: Path, runtime: Runtime) -> None:
        self.runtime, self.world = runtime, runtime.join()
        fastest: Precision = "bf16" if has_fast_bfloat16(self.world.device) else "fp32"
        self.precision = task.precision or fastest
        self.task = task = replace(task, precision=self.precision)
        self.corpus = Corpus.read(text, task.context, out)
        if self.world.size > 1:
            raise ExperimentError("This recipe takes one process. Give each its own --methods.")
        if self.world.device.type == "cpu":  # where the system would kill it without a word
            weights, activations = 12 * task.width**2, 16 * task.width * task.batch * task.context
            require_memory(task.depth * (16 * weights + 2 * activations), "A step of this size")
        size = f"width{task.width}_depth{task.depth}_{task.batch}x{task.context}_steps{task.steps}"
        self.folder = out / f"{size}_{digest([asdict(task), self.corpus.checksum])}"
        train = len(self.corpus.parts["train"])
        passes = task.steps * task.batch * task.context / train
        console.print(f"{train:,} training bytes, {passes:.2g} passes a run. In {self.folder}")

    def find(self, name: str, choice: Choice, seed: int) -> RunFolder:
        """Seed 0 is tuning's, and is scored on the validation text. Others take the test text."""
        method = METHODS[name]
        label = f"{name}_lr{choice.lr:g}_momentum{choice.momentum:g}_seed{seed}"
        stage = "final" if seed else "tune"
        return RunFolder(
            self.folder / stage / f"{label}_{digest([method.options, method.constraint])}"
        )

    def train(self, name: str, choice: Choice, seed: int = 0) -> float:
        """Complete a run, and return its held-out loss."""
        task, run = self.task, self.find(name, choice, seed)
        title = f"{name}, lr {choice.lr:g}, momentum {choice.momentum:g}, seed {seed}"
        if not run.result:
            sizes = task.context, task.batch, task.steps // task.epochs, task.scored_bytes
            split = "test" if seed else "validation"
            windows = Windows(self.corpus, split, *sizes, self.world.device)
            torch.manual_seed(derived_seed(seed))
            learner = self._learner(METHODS[name], choice)
            learner.warm_up(*next(windows.training(0)))
            every = self.runtime.eval_every if seed else 0
            trainer = Trainer(learner, windows, task.epochs, seed, every, title, False)
            settings = {"method": name, **choice._asdict(), "seed": seed, **asdict(task)}
            with suppress(Diverged):
                trainer.complete(run, settings, {"checksums": [self.corpus.checksum]})
            for spent in ("checkpoint.pt",) if seed else ("checkpoint.pt", "model.pt"):
                (run.folder / spent).unlink(missing_ok=True)
        loss = loss_of(run)
        console.print(f"{title}: {f'loss {loss:.4f}' if math.isfinite(loss) else 'diverged'}")
        return loss

    def tuned(self, name: str, choice: Choice) -> float:
        """The validation loss that the tune stage found."""
        if not (run := self.find(name, choice, 0)).result:
            raise ExperimentError(
                f"Complete the tune stage first, with the same flags: {run.folder} has no result."
            )
        return loss_of(run)

    def _learner(self, method: Method, choice: Choice) -> Learner:
        task = self.task
        model = Decoder(task.width, task.depth, task.context, task.head_width)
        blocks = model.to(self.world.device).blocks
        if method.prepare:
            method.prepare(blocks)
        if method.constraint:
            arguments: dict[str, Any] = {"weights": "*", "init": "project"} | method.constraint
            gs.constrain(blocks, **arguments)
            matrices = [weight for weight in blocks.parameters() if hasattr(weight, "manifold")]
        else:
            matrices = [weight for weight in blocks.parameters() if weight.dim() == 2]
        taken = {*matrices, model.embedding.weight, model.head.weight}
        others = [
            {"params": [model.embedding.weight], "lr": task.embedding_lr},
            {"params": [model.head.weight], "lr": task.head_lr},
            {"params": [weight for weight in model.parameters() if weight not in taken]},
        ]
        optimizers = [
            method.optimizer(matrices, **choice._asdict(), **method.options),
            adamw(others, task.gain_lr, momentum=0.9),
        ]
        schedulers = [LambdaLR(each, lambda step: task.rate_factor(step)) for each in optimizers]
        compile = self.runtime.compile
        return Learner(model, optimizers, schedulers, self.world, self.precision, compile)

    def publish(self, table: Table, name: str) -> None:
        table.show()
        (self.folder / name).write_text(table.markdown() + "\n", encoding="utf-8")
        console.print(f"Saved in {self.folder / name}")


def digest(value: object) -> str:
    return f"{zlib.crc32(json.dumps(value, sort_keys=True, default=str).encode()):08x}"


def loss_of(run: RunFolder) -> float:
    result = run.result or {}
    split = "test" if run.description["settings"]["seed"] else "validation"
    return float(result.get(f"{split}_loss", math.inf))  # a diverged run has none


def choice_row(name: str, choice: Choice, losses: dict[Choice, float] | None) -> dict[str, str]:
    row = {"Method": name, "Rate": f"{choice.lr:g}", "Momentum": f"{choice.momentum:g}"}
    if not losses:
        return row | {"Trials": "0"}
    row |= {"Trials": str(len(losses)), "Validation loss": f"{losses[choice]:.4f}"}
    return row | {"At the edge: raise --trials": ", ".join(edges(losses))}


def score_columns(runs: Sequence[RunFolder], task: Task) -> dict[str, str]:
    finished = [run for run in runs if run.is_finished]
    row = {"Diverged": str(len(runs) - len(finished) or "")}
    if not finished:
        return row
    losses = [loss_of(run) for run in finished]
    spread = f" ± {stdev(losses):.4f}" if len(losses) > 1 else ""
    epoch = median(record["seconds"] for run in finished for record in run.metrics)
    step = f"{1000 * epoch * task.epochs / task.steps:.1f}"
    return {"Test loss": f"{mean(losses):.4f}{spread}", "Step, ms": step} | row


def plot(runs: dict[str, list[RunFolder]], task: Task) -> Figure:
    """The test loss against steps and against seconds of training, as a mean over the seeds."""
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    by_steps, by_seconds = figure.subplots(1, 2, sharey=True)
    for name, seeds in runs.items():
        epochs = list(zip(*(run.metrics for run in seeds if run.is_finished), strict=True))
        elapsed = accumulate(mean(record["seconds"] for record in epoch) for epoch in epochs)
        points = [
            (number * task.steps // task.epochs, seconds, mean(r["test_loss"] for r in epoch))
            for number, (epoch, seconds) in enumerate(zip(epochs, elapsed, strict=True), 1)
            if all("test_loss" in record for record in epoch)
        ]
        steps, times, losses = zip(*points, strict=True) if points else ((), (), ())
        by_steps.plot(steps, losses, ".-", label=name)
        by_seconds.plot(times, losses, ".-")
    by_steps.set(xlabel="steps", ylabel="test loss, nats a byte")
    by_seconds.set(xlabel="seconds of training")
    by_steps.legend(frameon=False)
    return figure


def main(
    stage: Literal["tune", "final"],
    /,
    task: Task,
    text: Path | None = None,
    methods: tuple[str, ...] = tuple(METHODS),
    trials: int = 8,
    seeds: int = 3,
    lr: float | None = None,
    momentum: float | None = None,
    out: Path = Path("runs/language-model"),
    device: str = "auto",
    threads: int | None = None,
    compile: bool = False,
    eval_every: int = 2,
) -> None:
    """Compare optimizers on a decoder: tune each on the validation text, then test the winners.

    Args:
        text: a text file, or a folder of them. By default, Python's standard library.
        trials: tuning runs for each method. With 0, the final stage takes the starting choice.
        seeds: final runs for each method.
        lr: the rate at which tuning starts, if not each method's own.
        momentum: the same for the momentum.
        compile: compile the network with torch.compile. Runs of one size share that work.
        eval_every: score the final runs every this many epochs. 0 is after the last only.
    """
    if not methods or not METHODS.keys() >= set(methods):
        raise ExperimentError(f"--methods takes some of: {' '.join(METHODS)}.")
    if seeds < 1 or trials < (stage == "tune"):
        raise ExperimentError("--seeds must be at least 1, and so must --trials in the tune stage.")
    given = {k: v for k, v in {"lr": lr, "momentum": momentum}.items() if v is not None}
    starts = {name: METHODS[name].start._replace(**given) for name in methods}
    if not all(0 < start.lr < math.inf and 0 <= start.momentum < 1 for start in starts.values()):
        raise ExperimentError("--lr must be positive, and --momentum at least 0 and below 1.")

    study = Study(task, text, out, Runtime(device, compile, threads, eval_every))
    trial = study.train if stage == "tune" else study.tuned
    tried = {name: search(partial(trial, name), starts[name], trials) for name in starts if trials}
    winners = starts | {name: best(losses) for name, losses in tried.items()}
    rows = {name: choice_row(name, choice, tried.get(name)) for name, choice in winners.items()}
    if stage == "tune":
        study.publish(Table("The best choices, in nats a byte", list(rows.values())), "tune.md")
        return

    runs: dict[str, list[RunFolder]] = {name: [] for name in winners}
    for seed in range(1, seeds + 1):
        for name, choice in winners.items():
            study.train(name, choice, seed)
            runs[name].append(study.find(name, choice, seed))
    scored = [row | score_columns(runs[name], task) for name, row in rows.items()]
    title = f"Losses in nats a byte: mean ± deviation over {seeds} seed(s)"
    plot(runs, task).savefig(study.folder / "final.png", dpi=130)
    study.publish(Table(title, scored), "final.md")


if __name__ == "__main__":
    run_recipe(main)
