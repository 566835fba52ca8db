"""Tables 1 to 3 and Figures 2 and 3 of the batch-norm paper: 72 cells, five runs each.

python recipes/batch_norm.py --list
python recipes/batch_norm.py --only cifar100 vgg-16-cho
python recipes/batch_norm.py --reduced --data digits
gen-stiefel report runs/batch-norm
"""

from dataclasses import replace
from pathlib import Path

from gen_stiefel.experiments.cli import run_recipe
from gen_stiefel.experiments.grid import Grid
from gen_stiefel.experiments.papers import BATCH_NORM_ERRORS, Scale, batch_norm_protocol

GRID = Grid(Path("runs/batch-norm"))
STRENGTHS = (0.0, 0.001, 0.01)  # Figure 2 sets these beside the tables' 0.1, with one run each


def main(scale: Scale, grid: Grid = GRID) -> None:
    """Rerun the batch-norm paper: SGD against SGD-G and Adam-G."""
    tables = [batch_norm_protocol(*scale.cell(*cell)) for cell in BATCH_NORM_ERRORS]
    figure = batch_norm_protocol(*scale.cell("cifar10", "vgg-11-cho", "sgd-g"))
    sweep = [replace(figure, orthogonality_penalty=strength) for strength in STRENGTHS]
    grid.run([*scale.apply(tables, seeds=5), *scale.apply(sweep, seeds=1)])


if __name__ == "__main__":
    run_recipe(main)
