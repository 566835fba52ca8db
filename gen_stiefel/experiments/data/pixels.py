"""Image files, as square arrays of 8-bit pixels."""

import io
from collections.abc import Callable, Mapping
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from gen_stiefel.experiments.console import progress_bar
from gen_stiefel.experiments.data.files import Files
from gen_stiefel.experiments.data.splits import Split
from gen_stiefel.experiments.errors import UnreadableImage, reason, require_memory
from gen_stiefel.experiments.text import printable

Fit = Literal["crop", "pad"]


def read_splits(
    files: Files, size: int, *splits: Mapping[str, int], fit: Fit = "crop"
) -> list[Split]:
    """Decode splits, each given as labels by path, to RGB images of `size` × `size`."""
    count = sum(map(len, splits))
    # Twice the pixels, since cutting out a subset copies them.
    require_memory(2 * count * size * size * 3, f"{count:,} images of {size}×{size} pixels")
    # Sorted, so that the result does not depend on the order of storage.
    paths = [sorted(split) for split in splits]
    images = [np.empty((len(split), size, size, 3), np.uint8) for split in splits]
    slots = {
        path: slot
        for names, pixels in zip(paths, images, strict=True)
        for path, slot in zip(names, pixels, strict=True)
    }
    unreadable = []
    with progress_bar() as bar:
        for path in bar.track([p for p in files.paths if p in slots], description="Reading images"):
            try:
                slots[path][:] = read_image(files.read, path, size, fit=fit)
            except UnreadableImage as error:
                unreadable.append(printable(str(error)))
    if unreadable:
        heading = f"Mend or remove {len(unreadable):,} image(s):"
        raise UnreadableImage("\n  ".join([heading, *unreadable]))
    return [
        Split(torch.from_numpy(pixels), torch.tensor([split[path] for path in names]))
        for split, names, pixels in zip(splits, paths, images, strict=True)
    ]


def read_image(
    read: Callable[[str], bytes], path: str, size: int, channels: int = 3, fit: Fit = "crop"
) -> NDArray[np.uint8]:
    """Read and decode one image, or say why that cannot be done."""
    try:
        return decode(read(path), size, channels, fit)
    except UnidentifiedImageError as error:
        raise UnreadableImage(f"{path} is corrupt, or in an unknown format.") from error
    except Exception as error:  # Pillow's decoders raise many kinds
        raise UnreadableImage(f"{path} cannot be read: {reason(error)}.") from error


def decode(content: bytes, size: int, channels: int = 3, fit: Fit = "crop") -> NDArray[np.uint8]:
    """The upright image in RGB or grey, cropped or padded to a square, and box-filtered."""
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
    image = image.convert("RGB" if channels == 3 else "L")
    if fit == "pad":  # scaled first, since `pad` would round a thin strip away
        sides = (max(1, round(side * size / max(image.size))) for side in image.size)
        image = image.resize((next(sides), next(sides)), Image.Resampling.BOX)
        image = ImageOps.pad(image, (size, size), color="white")
    elif image.size != (size, size):
        image = ImageOps.fit(image, (size, size), Image.Resampling.BOX)
    return np.atleast_3d(np.asarray(image))
