"""Every method on CIFAR-10 at a scale that suits a CPU, with equal tuning for each.

    python recipes/cifar10_comparison.py tune     # a grid of rates, on a validation split
    python recipes/cifar10_comparison.py final    # each method's winner, on the test set
    python recipes/cifar10_comparison.py short    # the leading methods, in fewer epochs
    python recipes/cifar10_comparison.py race     # their error against time; run this one alone
    gen-stiefel report runs/cifar10/final

Start a stage twice to use two cores: each process skips the runs that the other has. With --whole,
the leading methods train on the whole training set, for fewer epochs.
"""

import math
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import mean, median
from typing import Any, Literal

from matplotlib.figure import Figure

from gen_stiefel.experiments.cli import run_recipe
from gen_stiefel.experiments.console import console
from gen_stiefel.experiments.errors import ExperimentError
from gen_stiefel.experiments.grid import Grid
from gen_stiefel.experiments.runs import Run
from gen_stiefel.experiments.settings import Precision, Runtime, Settings
from gen_stiefel.experiments.training import train

SEARCH = {"overlap_lr": 1e-3}
JOINT = {"overlap_lr": 3e-3, "overlap_penalty": 1e-4}
# Each contender, and the centre of its grid. docs/results.md says how the rest was chosen.
CONTENDERS: list[dict[str, Any]] = [
    {"method": "sgd", "lr": 0.1, "weight_decay": 1e-2},
    {"method": "muon", "lr": 0.06},
    {"method": "cayley-muon", "lr": 0.06},
    {"method": "cayley-muon-joint", "lr": 0.06},
    {"method": "muon-g", "lr": 0.06},
    {"method": "cayley-sgd", "lr": 0.3},
    {"method": "cayley-sgd-search", "lr": 0.3, **SEARCH},
    {"method": "cayley-sgd-search", "lr": 0.3, **SEARCH, "gradient": "euclidean"},
    {"method": "cayley-sgd-joint", "lr": 0.3, **JOINT},
    {"method": "cayley-adam", "lr": 1.6},
    {"method": "cayley-adam-search", "lr": 1.6, **SEARCH},
    {"method": "cayley-adam-joint", "lr": 1.6, **JOINT},
    {"method": "sgd-g", "lr": 0.4},
    {"method": "adam-g", "lr": 0.2},
    {"method": "geoopt-sgd", "lr": 0.3},
    {"method": "geoopt-adam", "lr": 1.6},
]
WHOLE_SET_CONTENDERS: list[dict[str, Any]] = [
    {"method": "sgd", "lr": 0.05, "weight_decay": 2.5e-3},
    {"method": "muon", "lr": 0.03, "kernel_decay": 0.05},
    {"method": "cayley-muon", "lr": 0.03},
    {"method": "cayley-muon-joint", "lr": 0.03, "overlap_lr": 3e-3},
    {"method": "muon-g", "lr": 0.06},
]
FACTORS, WHOLE_SET_FACTORS = (0.25, 0.5, 1.0, 2.0), (0.5, 1.0, 2.0)
EUCLIDEAN_LR = 0.05
VALIDATION_SIZE = 5000
SEEDS = (1, 2, 3)  # tuning takes seed 0
RACERS = ("sgd", "muon", "cayley-muon", "muon-g")
SHORT = (1 / 3, 1 / 2, 2 / 3)  # of the epochs
ONE_CORE_EACH = Grid(Path("runs/cifar10"), runtime=Runtime(threads=1, eval_every=0))


def candidates(
    base: Settings, contender: dict[str, Any], factors: Sequence[float]
) -> list[Settings]:
    centre = replace(base, **contender, validation_size=VALIDATION_SIZE)
    if centre.method != "sgd":
        centre = replace(centre, euclidean_lr=EUCLIDEAN_LR)
    return [replace(centre, lr=factor * contender["lr"]) for factor in factors]


def error_of(grid: Grid, settings: Settings) -> float:
    """A run's error on whichever split it held out, in %."""
    run = grid.find(settings)
    if run.result is None:
        raise ExperimentError(
            f"Complete the {grid.out.name} stage first: {run.folder} has no result."
        )
    split = "validation" if settings.validation_size else "test"
    return 100 * float(run.result.get(f"{split}_error", math.inf))  # a diverged run has none


def seeded(winner: Settings, share: float = 1.0) -> list[Settings]:
    epochs = max(1, round(share * winner.epochs))
    return [replace(winner, validation_size=None, epochs=epochs, seed=seed) for seed in SEEDS]


def epoch_seconds(settings: Settings, runtime: Runtime) -> float:
    """Time a few epochs afresh, since the other stages share their cores."""
    with tempfile.TemporaryDirectory() as folder:
        train(replace(settings, epochs=4), Path(folder), runtime, reuse_images=True)
        return float(median(epoch["seconds"] for epoch in Run(Path(folder)).metrics[1:]))


def race(racers: list[Settings], final: Grid, short: Grid) -> None:
    """Plot the error of whole runs against their length, and find the first to match SGD's."""
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    by_epochs, by_seconds = figure.subplots(1, 2, sharey=True)
    goal = mean(error_of(final, run) for run in seeded(racers[0]))
    lines = []
    for winner in racers:
        lengths = [*((short, seeded(winner, share)) for share in SHORT), (final, seeded(winner))]
        errors = {runs[0].epochs: mean(error_of(grid, r) for r in runs) for grid, runs in lengths}
        seconds = epoch_seconds(winner, final.runtime)
        by_epochs.plot(list(errors), list(errors.values()), "o-", label=winner.method)
        by_seconds.plot([seconds * epochs for epochs in errors], list(errors.values()), "o-")
        enough = min((epochs for epochs, error in errors.items() if error <= goal), default=None)
        reached = f"in {enough} epochs, {enough * seconds:.0f} s" if enough else "never"
        curve = ", ".join(f"{error:.2f}% at {epochs}" for epochs, error in errors.items())
        lines.append(f"{winner.method}: {curve}; {seconds:.2f} s an epoch; SGD's error {reached}")
    for axes, label in ((by_epochs, "epochs"), (by_seconds, "seconds of training")):
        axes.axhline(goal, color="grey", linestyle=":")
        axes.set_xlabel(label)
    by_epochs.set_ylabel("test error, %")
    by_epochs.legend(frameon=False)
    figure.suptitle("Each point is the mean of whole runs of that length. Dotted: SGD's last error")
    figure.savefig(final.out.parent / "race.png", dpi=130)
    console.print("\n".join(lines))


def main(
    stage: Literal["tune", "final", "short", "race"],
    /,
    data: str = "cifar10",
    whole: bool = False,
    train_size: int = 10_000,
    epochs: int | None = None,
    width: int = 32,
    precision: Precision = "bf16",
    grid: Grid = ONE_CORE_EACH,
) -> None:
    """Compare all methods: choose rates on a validation split, then test with three seeds.

    Args:
        whole: train on all the images, in place of --train-size.
        epochs: by default 12, or 8 with --whole.
        precision: pass fp32 on a CPU without bfloat16 instructions.
    """
    base = Settings(data, width=width, schedule="cosine", precision=precision)
    if whole:
        base, grid = replace(base, epochs=epochs or 8), replace(grid, out=grid.out / "whole")
        grids = [candidates(base, each, WHOLE_SET_FACTORS) for each in WHOLE_SET_CONTENDERS]
    else:
        base = replace(base, train_size=train_size, epochs=epochs or 12)
        grids = [candidates(base, each, FACTORS) for each in CONTENDERS]
    tuning, final, short = (replace(grid, out=grid.out / s) for s in ("tune", "final", "short"))
    if stage == "tune":
        tuning.run(settings for cells in grids for settings in cells)
        return
    winners = [min(cells, key=lambda cell: error_of(tuning, cell)) for cells in grids]
    racers = [winner for winner in winners if winner.method in RACERS]
    if stage == "final":
        final.run(run for winner in winners for run in seeded(winner))
    elif stage == "short":
        short.run(run for winner in racers for share in SHORT for run in seeded(winner, share))
    else:
        race(racers, final, short)


if __name__ == "__main__":
    run_recipe(main)
