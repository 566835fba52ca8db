"""Tables 1 and 2 and Figures 1 and 2 of the generalized Stiefel paper: 32 cells, three runs each.

python recipes/generalized_stiefel.py --list
python recipes/generalized_stiefel.py --only cifar10 wrn-28-10
python recipes/generalized_stiefel.py --reduced --data digits
gen-stiefel report runs/generalized-stiefel
"""

from dataclasses import replace
from pathlib import Path
from typing import Literal

from gen_stiefel.experiments.cli import run_recipe
from gen_stiefel.experiments.grid import Grid
from gen_stiefel.experiments.papers import STIEFEL_ERRORS, Scale, stiefel_protocol

GRID = Grid(Path("runs/generalized-stiefel"))


def main(
    scale: Scale, grid: Grid = GRID, gradient: Literal["euclidean", "riemannian"] = "euclidean"
) -> None:
    """Rerun the generalized Stiefel paper: S = I against the searched S.

    Args:
        gradient: euclidean is what the paper prints. With S = I the two are the same.
    """
    cells = [stiefel_protocol(*scale.cell(*cell)) for cell in STIEFEL_ERRORS]
    cells = [replace(cell, gradient=gradient) if cell.gradient else cell for cell in cells]
    grid.run(scale.apply(cells, seeds=3))


if __name__ == "__main__":
    run_recipe(main)
