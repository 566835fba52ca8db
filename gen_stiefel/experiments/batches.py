"""Batches cut from uint8 images that stay on the device."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from gen_stiefel.experiments.data import Dataset, Split
from gen_stiefel.experiments.errors import ExperimentError
from gen_stiefel.experiments.settings import Settings
from gen_stiefel.experiments.world import World


class Batches:
    """This process's share of every batch, as normalised channels-last floats and their labels."""

    unit = "images"

    def __init__(
        self,
        data: Dataset,
        settings: Settings,
        world: World,
        statistics: tuple[Sequence[float], Sequence[float]] | None = None,
    ) -> None:
        """`statistics` are the channels' means and deviations, if not those that `settings` say."""
        self.data, self.world, self.augment = data, world, settings.augment
        self.held_out_name: str = data.held_out_name
        self.batch_size = min(settings.batch_size, len(data.train) // world.size * world.size)
        if self.batch_size % world.size or self.batch_size < 2 * world.size:
            raise ExperimentError(
                f"{world.size} processes cannot share a batch of {self.batch_size} images "
                "equally, with at least two each."
            )
        self.steps = len(data.train) // self.batch_size

        _, self.side, _, channels = data.train.images.shape
        if statistics is None and settings.standardize:
            statistics = data.train.channel_statistics()
        self.mean, self.deviation = statistics or ([0.0] * channels, [1.0] * channels)
        self._normalize = normalizer(self.mean, self.deviation, self.side, world.device)

        self.train, self.held_out = (
            Split(split.images.to(world.device), split.labels.to(world.device))
            for split in (data.train, data.held_out[world.share])
        )

    @property
    def description(self) -> dict[str, object]:
        """What a run folder keeps of the images, and of how they become the network's input."""
        shape = list(self.train.images.shape[1:])
        inputs = {"shape": shape, "mean": self.mean, "deviation": self.deviation}
        return self.data.identity() | inputs | {"train_images": len(self.train)}

    def training(self, seed: int, augmented: bool = True) -> Iterator[tuple[Tensor, Tensor]]:
        """One shuffled, augmented epoch of whole batches. `seed` decides all of it."""
        generator = torch.Generator().manual_seed(seed)
        shape = self.steps, self.batch_size
        order = torch.randperm(len(self.train), generator=generator)[: shape[0] * shape[1]]
        windows = _crop_windows(self.side).to(self.world.device)
        shifts = len(windows) // 2
        rows = torch.randint(shifts, shape, generator=generator)
        flips = 2 if self.augment == "crop-flip" else 1
        columns = torch.randint(flips * shifts, shape, generator=generator)
        plan = torch.stack([order.view(shape), rows, columns], dim=1)[..., self.world.share]
        for index, row, column in plan.to(self.world.device):
            images = self.train.images.index_select(0, index)
            if augmented and self.augment != "none":
                images = _crop(images, windows[row], windows[column])
            yield self._normalize(images), self.train.labels[index]

    def evaluation(self) -> Iterator[tuple[Tensor, Tensor]]:
        """The held-out images. Over all processes, each comes exactly once."""
        for start in range(0, len(self.held_out), self.batch_size):
            batch = self.held_out[start : start + self.batch_size]
            yield self._normalize(batch.images), batch.labels


def normalizer(
    mean: Sequence[float], deviation: Sequence[float], side: int, device: torch.device
) -> Callable[[Tensor], Tensor]:
    """The map from uint8 images (count, side, side, channels) to the network's input."""
    # Repeated along a row of pixels: broadcasting over three channels is several times slower.
    centre, spread = (torch.tensor(v, device=device).repeat(side, 1) for v in (mean, deviation))
    scale, shift = 1 / (255 * spread), -centre / spread
    return lambda images: images.float().mul_(scale).add_(shift).permute(0, 3, 1, 2)


def _crop_windows(side: int) -> Tensor:
    """Pixel indices of each crop of a line reflect-padded by an eighth, then of each reversed."""
    pad, last = side // 8, side - 1
    padded = last - (last - torch.arange(-pad, side + pad).abs()).abs()
    windows = padded.unfold(0, side, 1)
    return torch.cat([windows, windows.flip(1)])


def _crop(images: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Pad, crop and flip at once, by looking up each image's own `rows` and `columns`."""
    count, side, _, channels = images.shape
    first_row = side * torch.arange(count, device=images.device)[:, None]
    lines = images.view(count * side, -1).index_select(0, (first_row + rows).flatten())
    values = channels * columns[..., None] + torch.arange(channels, device=images.device)
    lookup = values.view(count, 1, -1).expand(-1, side, -1)
    return lines.view(count, side, -1).gather(2, lookup).view_as(images)
