"""Data sets, held whole in memory as uint8."""

from functools import lru_cache
from pathlib import Path

from gen_stiefel.experiments.data.folders import load_class_folders
from gen_stiefel.experiments.data.named import NAMED_SETS, load_named
from gen_stiefel.experiments.data.pixels import Fit
from gen_stiefel.experiments.data.splits import Dataset, Split
from gen_stiefel.experiments.errors import ExperimentError

__all__ = ["NAMED_SETS", "Dataset", "Fit", "Split", "load_dataset"]


@lru_cache(maxsize=1)  # consecutive runs of a grid decode their images once
def load_dataset(
    data: str,
    data_dir: Path,
    image_size: int | None = None,
    train_split: str | None = None,
    test_split: str | None = None,
    fit: Fit = "crop",
) -> Dataset:
    """A data set by name, downloaded to `data_dir` if need be, or the images at a path."""
    if data in NAMED_SETS:
        return load_named(data, data_dir)
    if not Path(data).exists():
        raise ExperimentError(
            f"There is no {data}. --data takes a path or {', '.join(NAMED_SETS)}."
        )
    return load_class_folders(Path(data), image_size or 32, fit, train_split, test_split)
