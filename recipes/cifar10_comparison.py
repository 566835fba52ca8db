"""Every method on CIFAR-10 at a scale that suits a CPU, with equal tuning for each.

    python recipes/cifar10_comparison.py tune     # a grid of rates, on a validation split
    python recipes/cifar10_comparison.py final    # each method's winner, on the test set
    gen-stiefel report runs/cifar10/final

Start a stage twice to use two cores: each process skips the runs that the other has.
"""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from gen_stiefel.experiments.cli import run_recipe
from gen_stiefel.experiments.errors import ExperimentError
from gen_stiefel.experiments.grid import Grid
from gen_stiefel.experiments.settings import Runtime, Settings

SEARCH = {"overlap_lr": 1e-3}
JOINT = {"overlap_lr": 3e-3, "overlap_penalty": 1e-4}
# Each contender, and the centre of its grid. docs/results.md says how the rest was chosen.
CONTENDERS: list[dict[str, Any]] = [
    {"method": "sgd", "lr": 0.1, "weight_decay": 1e-2},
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
FACTORS = (0.25, 0.5, 1.0, 2.0)
EUCLIDEAN_LR = 0.05
VALIDATION_SIZE = 5000
SEEDS = (1, 2, 3)  # tuning takes seed 0
ONE_CORE_EACH = Grid(Path("runs/cifar10"), runtime=Runtime(threads=1, eval_every=0))


def candidates(base: Settings, contender: dict[str, Any]) -> list[Settings]:
    centre = replace(base, **contender, validation_size=VALIDATION_SIZE)
    if centre.method != "sgd":
        centre = replace(centre, euclidean_lr=EUCLIDEAN_LR)
    return [replace(centre, lr=factor * contender["lr"]) for factor in FACTORS]


def validation_error(tuning: Grid, settings: Settings) -> float:
    run = tuning.find(settings)
    if run.result is None:
        raise ExperimentError(f"Complete the tune stage first: {run.folder} has no result.")
    return float(run.result.get("validation_error", math.inf))  # a diverged run has none


def main(
    stage: Literal["tune", "final"],
    /,
    data: str = "cifar10",
    train_size: int = 10_000,
    epochs: int = 12,
    width: int = 32,
    grid: Grid = ONE_CORE_EACH,
) -> None:
    """Compare all methods: choose rates on a validation split, then test with three seeds."""
    base = Settings(
        data, train_size=train_size, epochs=epochs, width=width, schedule="cosine", precision="bf16"
    )
    grids = [candidates(base, contender) for contender in CONTENDERS]
    tuning = replace(grid, out=grid.out / "tune")
    if stage == "tune":
        tuning.run(settings for cells in grids for settings in cells)
        return
    winners = [min(cells, key=lambda cell: validation_error(tuning, cell)) for cells in grids]
    replace(grid, out=grid.out / "final").run(
        replace(winner, validation_size=None, seed=seed) for seed in SEEDS for winner in winners
    )


if __name__ == "__main__":
    run_recipe(main)
