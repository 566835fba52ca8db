"""Users' own images: one folder a class, with or without the folders of splits above."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, product
from pathlib import Path

from gen_stiefel.experiments.console import console
from gen_stiefel.experiments.data.files import Files, open_files
from gen_stiefel.experiments.data.pixels import Fit, read_splits
from gen_stiefel.experiments.data.splits import Dataset
from gen_stiefel.experiments.data.tree import FolderTree, as_folder
from gen_stiefel.experiments.errors import ExperimentError, some

_MOST_READINGS = 12  # each decodes every image


def load_class_folders(source: Path, size: int, fit: Fit, *splits: str | None) -> Dataset:
    """Read a folder or an archive, with the training and test `splits` that the user named."""
    with open_files(source) as files:
        return _read(files, size, fit, *splits)


def every_reading(
    source: Path, size: int, classes: list[str], *splits: str | None
) -> Iterator[Dataset]:
    """The ways to read `source` that have these classes, with the likeliest first."""
    known = {name.casefold() for name in classes}
    for zip_names in ("utf-8", "cp437")[: 1 + (source.suffix.lower() == ".zip")]:
        with open_files(source, zip_names) as files:
            tree = FolderTree(files.images())
            above = sorted({folder for home in tree.homes for folder in home.parents})
            found = {str(folder): set(tree.members(folder).values()) for folder in above}
            trains = [name for name in found if found[name] >= set(classes)]
            tests = [name for name in found if {c.casefold() for c in found[name]} <= known]
            trains.sort(key=lambda name: "train" not in name.lower())
            tests.sort(key=lambda name: ("test" not in name.lower(), "val" not in name.lower()))
            choices = (
                [str(as_folder(given))] if given else options
                for given, options in zip(splits, (trains, tests), strict=True)
            )
            for pair in islice(product(*choices), _MOST_READINGS):
                with suppress(ExperimentError):
                    yield _read(files, size, "crop", *pair)


def _read(files: Files, size: int, fit: Fit, *given: str | None) -> Dataset:
    tree = FolderTree(images := files.images())
    train, test = tree.splits(*given)
    held_out = tree.members(test) if test != train else {}
    training = {path: name for path, name in tree.members(train).items() if path not in held_out}
    if len(classes := sorted(set(training.values()))) < 2:
        raise ExperimentError(
            "--data needs images in at least two class folders, as CLASS/IMAGE or "
            f"train/CLASS/IMAGE. Found {len(images):,} images, and classes {classes}."
        )
    # Letter case matters only where it tells two classes apart.
    exact = {name: label for label, name in enumerate(classes)}
    caseless = {name.casefold(): label for name, label in exact.items()}
    if unknown := sorted({repr(c) for c in held_out.values() if c.casefold() not in caseless}):
        raise tree.doubt(f"The class {some(unknown)} has test images but no training images.")
    labels = [
        {path: exact.get(name, caseless[name.casefold()]) for path, name in split.items()}
        for split in (training, held_out)
        if split
    ]
    console.print(f"Training split: {train}/. Test split: {test if held_out else 'a fifth of it'}")
    if unused := sorted(set(images).difference(training, held_out)):
        console.print(f"Not in the splits used: {len(unused):,} image(s), such as {unused[0]}")
    first, *others = read_splits(files, size, *labels, fit=fit)
    return Dataset(first, others[0], classes) if others else Dataset.from_unsplit(first, classes)
