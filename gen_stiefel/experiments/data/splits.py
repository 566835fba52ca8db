"""Labelled images in memory, and the fixed cuts that make subsets and hold-outs of them."""

import zlib
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from gen_stiefel.experiments.errors import ExperimentError


@dataclass(frozen=True)
class Split:
    """`images` is contiguous uint8, (count, height, width, channels); `labels` is int64."""

    images: Tensor
    labels: Tensor

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: Tensor | slice) -> Split:
        return Split(self.images[index], self.labels[index])

    def cut(self, count: int) -> tuple[Split, Split]:
        """`count` images and the rest, with classes in proportion. Always the same images."""
        labels = self.labels.numpy()
        # RandomState's stream is frozen, so a cut outlives upgrades of NumPy.
        shuffled = np.random.RandomState(0).permutation(len(labels))
        position = np.empty(len(labels))
        for label in np.unique(labels):
            members = shuffled[labels[shuffled] == label]
            position[members] = (np.arange(len(members)) + 0.5) / len(members)
        order = torch.from_numpy(np.argsort(position, kind="stable"))
        return self[order[:count]], self[order[count:]]

    def channel_statistics(self) -> tuple[list[float], list[float]]:
        """Each channel's mean and deviation, on the scale 0 to 1."""
        # Histograms are exact, and need no float copy of the images.
        counts = torch.zeros(self.images.shape[-1], 256, dtype=torch.float64)
        for chunk in self.images.split(1024):
            counts += torch.stack([c.flatten().bincount(minlength=256) for c in chunk.unbind(-1)])
        shares = counts / counts.sum(1, keepdim=True)
        levels = torch.arange(256, dtype=torch.float64) / 255
        mean = shares @ levels
        deviation = (shares * (levels - mean[:, None]) ** 2).sum(1).sqrt()
        return mean.tolist(), deviation.where(deviation > 0, 1.0).tolist()

    def checksum(self) -> int:
        """Changes when any pixel or label does."""
        return zlib.crc32(self.images.numpy().data, zlib.crc32(self.labels.numpy().data))


@dataclass(frozen=True)
class Dataset:
    """Images to train on and images to evaluate on. Label i means `classes[i]`."""

    train: Split
    held_out: Split
    classes: list[str]
    held_out_name: Literal["test", "validation"] = "test"

    @classmethod
    def from_unsplit(cls, images: Split, classes: list[str]) -> Dataset:
        """Keep a fifth of `images` for testing."""
        test, train = images.cut(max(1, len(images) // 5))
        return cls(train, test, classes)

    def identity(self) -> dict[str, object]:
        """What tells this set's images, labels and cuts from any other's."""
        checksums = [self.train.checksum(), self.held_out.checksum()]
        return {"classes": self.classes, "checksums": checksums}

    def select(self, train_size: int | None, validation_size: int | None) -> Dataset:
        """Swap the test set for a cut of the training set, then shorten what is left."""
        if (train_size or 2) + (validation_size or 0) > len(self.train):
            raise ExperimentError(
                f"The training split has {len(self.train):,} images: too few to train on "
                f"{train_size or 2:,} and validate on {validation_size or 0:,}."
            )
        data = self
        if validation_size:
            validation, train = data.train.cut(validation_size)
            data = Dataset(train, validation, self.classes, "validation")
        if train_size:
            data = replace(data, train=data.train.cut(train_size)[0])
        return data
