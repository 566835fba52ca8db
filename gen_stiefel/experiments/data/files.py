"""The files of a folder or an archive, and the pixels of an image file."""

import io
import lzma
import os
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, cast

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from gen_stiefel.experiments.console import progress_bar
from gen_stiefel.experiments.data.splits import Split
from gen_stiefel.experiments.errors import ExperimentError, require_memory

Files = Mapping[PurePosixPath, Callable[[], bytes]]
"""Readers by relative path, in the order that is quickest to read."""

_DAMAGED_ARCHIVE = (tarfile.TarError, zipfile.BadZipFile, EOFError, lzma.LZMAError, zlib.error)


@contextmanager
def open_files(source: Path) -> Iterator[Files]:
    """The files under a folder, or in a zip or tar archive, which is never unpacked to disk."""
    try:
        if source.is_dir():
            yield {PurePosixPath(p.relative_to(source)): p.read_bytes for p in _walk(source)}
        elif source.suffix.lower() == ".zip":
            with zipfile.ZipFile(source) as archive:
                yield {
                    PurePosixPath(entry.filename.replace("\\", "/")): partial(archive.read, entry)
                    for entry in archive.infolist()
                    if not entry.is_dir()
                }
        else:
            with tarfile.open(source) as tar:
                yield {PurePosixPath(m.name): partial(_read, tar, m) for m in tar if not m.isdir()}
    except _DAMAGED_ARCHIVE as error:
        raise ExperimentError(f"{source} is not a folder or an intact zip or tar file.") from error


def _read(tar: tarfile.TarFile, member: tarfile.TarInfo) -> bytes:
    return cast("IO[bytes]", tar.extractfile(member)).read()


def _walk(folder: Path, above: Collection[Path] = ()) -> Iterator[Path]:
    """Follows links to folders, except those that lead back up."""
    if (real := folder.resolve()) not in above:
        for entry in os.scandir(folder):
            if entry.is_dir():
                yield from _walk(Path(entry), {*above, real})
            else:
                yield Path(entry)


def read_splits(files: Files, size: int, *splits: Mapping[PurePosixPath, int]) -> list[Split]:
    """Decode splits, each given as labels by path, to RGB images of `size` × `size`."""
    count = sum(map(len, splits))
    # Twice the pixels, since cutting out a subset copies them.
    require_memory(2 * count * size * size * 3, f"{count:,} images of {size}×{size} pixels")
    # Sorted, so that the result does not depend on the order of storage.
    paths = [sorted(split, key=str) for split in splits]
    images = [np.empty((len(split), size, size, 3), np.uint8) for split in splits]
    slots = {
        path: slot
        for names, pixels in zip(paths, images, strict=True)
        for path, slot in zip(names, pixels, strict=True)
    }
    with progress_bar() as bar:
        for path in bar.track([p for p in files if p in slots], description="Reading images"):
            try:
                slots[path][:] = decode(files[path](), size)
            except UnidentifiedImageError as error:
                raise ExperimentError(f"{path} is corrupt, or in an unknown format.") from error
            except Exception as error:  # Pillow's decoders raise many kinds
                raise ExperimentError(f"Cannot read the image {path}: {error}") from error
    return [
        Split(torch.from_numpy(pixels), torch.tensor([split[path] for path in names]))
        for split, names, pixels in zip(splits, paths, images, strict=True)
    ]


def decode(content: bytes, size: int) -> NDArray[np.uint8]:
    """The upright image's central square in 8-bit RGB, scaled with a box filter."""
    image: Image.Image = Image.open(io.BytesIO(content))
    image.draft(None, (4 * size, 4 * size))  # decodes large photographs at a fraction of the cost
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("I", "F")):  # `convert` would clip these at 255
        white = 1.0 if image.mode == "F" else 65535.0
        values = np.asarray(image)
        levels = np.where(values == image.info.get("transparency", np.nan), 1, values / white)
        if not 0 <= levels.min() <= levels.max() <= 1:
            raise ValueError(f"its values are not between 0 and {white:g}")
        image = Image.fromarray((255 * levels).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    if image.size != (size, size):
        image = ImageOps.fit(image, (size, size), Image.Resampling.BOX)
    return np.asarray(image)
