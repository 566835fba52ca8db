"""Users' own images: one folder a class, with or without train and test folders above."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from gen_stiefel.experiments.console import console
from gen_stiefel.experiments.data.files import open_files, read_splits
from gen_stiefel.experiments.data.splits import Dataset
from gen_stiefel.experiments.errors import ExperimentError

# HEIC is listed so that, without a Pillow plugin, it is refused rather than left out in silence.
_IMAGE_SUFFIX = re.compile(r"(?i)\.(avif|bmp|gif|hei[cf]|jfif|jp2|jpe?g|png|p[bgnp]m|tiff?|webp)")
_LITTER = (".", "__MACOSX", "@eaDir", "$RECYCLE.BIN")
_TRAIN_NAMES = ("train", "training")
_TEST_NAMES = ("test", "testing", "val", "valid", "validation")  # in order of preference

_Folders = dict[str, list[PurePosixPath]]


def load_class_folders(source: Path, size: int) -> Dataset:
    """Read `[train|test|val]/<class>/**/<image>` from a folder or an archive."""
    with open_files(source) as files:
        images = [path for path in files if _is_image(path)]
        train, test = _find_splits(images)
        if len(train) < 2:
            raise ExperimentError(
                f"{source} needs images in at least two class folders, as CLASS/IMAGE or "
                f"train/CLASS/IMAGE. Found {len(images):,} images, and classes {sorted(train)}."
            )
        classes = sorted(train)
        labels = [_labels(split, classes) for split in (train, test) if split]
        if unused := sorted(set(images).difference(*labels)):
            console.print(f"Not in the splits used: {len(unused):,} image(s), such as {unused[0]}")
        splits = read_splits(files, size, *labels)
    if not test:
        return Dataset.from_unsplit(splits[0], classes)
    return Dataset(splits[0], splits[1], classes)


def _is_image(path: PurePosixPath) -> bool:
    hidden = any(part.startswith(_LITTER) for part in path.parts)
    return not hidden and bool(_IMAGE_SUFFIX.fullmatch(path.suffix))


def _subfolders(paths: Iterable[PurePosixPath], depth: int) -> _Folders:
    """`paths` by their folder at `depth`. macOS spells accents differently, hence NFC."""
    folders = defaultdict(list)
    for path in paths:
        if len(path.parts) > depth + 1:
            folders[unicodedata.normalize("NFC", path.parts[depth])].append(path)
    return dict(folders)


def _find_splits(paths: list[PurePosixPath], depth: int = 0) -> tuple[_Folders, _Folders]:
    """The class folders of the training and of the test split, which may be empty."""
    folders = _subfolders(paths, depth)
    inner = {name.lower(): _subfolders(inside, depth + 1) for name, inside in folders.items()}
    train, test = (
        next((inner[name] for name in names if inner.get(name)), {})
        for names in (_TRAIN_NAMES, _TEST_NAMES)
    )
    # Names such as seg_train count only as a pair: train_station alone is a class.
    held_out = test or _named_like(inner, _TEST_NAMES)
    if train := train or (held_out and _named_like(inner, _TRAIN_NAMES)):
        return _unwrap(train, depth + 2), _unwrap(held_out, depth + 2)
    if len(folders) == 1 and any(inner.values()):  # archives often wrap everything in one folder
        return _find_splits(paths, depth + 1)
    # Alone, "train" may well be a class of vehicles.
    if test or (inner.keys() & _TRAIN_NAMES and inner.keys() & _TEST_NAMES):
        raise ExperimentError(f"Found the folders {sorted(folders)}, but no train/CLASS/IMAGE.")
    return folders, {}


def _named_like(inner: dict[str, _Folders], names: tuple[str, ...]) -> _Folders:
    """The class folders of the first split that has one of `names` as a word, as in test_set."""
    for name in names:
        word = re.compile(f"(?<![a-z]){name}(set|data|images)?(?![a-z])")
        if found := [
            inner[folder] for folder in sorted(inner) if inner[folder] and word.search(folder)
        ]:
            return found[0]
    return {}


def _unwrap(split: _Folders, depth: int) -> _Folders:
    """Look through a folder that repeats its parent's name, as in seg_train/seg_train/CLASS."""
    paths = [path for inside in split.values() for path in inside]
    is_repeated = all(path.parts[depth - 1] == path.parts[depth - 2] for path in paths)
    return _subfolders(paths, depth) if is_repeated else split


def _labels(split: _Folders, classes: list[str]) -> dict[PurePosixPath, int]:
    """Each image's class. Letter case matters only where it tells two classes apart."""
    exact = {name: label for label, name in enumerate(classes)}
    caseless = {name.casefold(): label for name, label in exact.items()}
    labels: dict[PurePosixPath, int] = {}
    for name, paths in split.items():
        label = exact.get(name, caseless.get(name.casefold()))
        if label is None:
            raise ExperimentError(f"The class {name!r} has test images but no training images.")
        labels |= dict.fromkeys(paths, label)
    return labels
