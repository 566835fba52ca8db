"""Classifying images with a finished run."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gen_stiefel.experiments.arithmetic import autocast, convolutions_in
from gen_stiefel.experiments.batches import normalizer
from gen_stiefel.experiments.console import error_console, progress_bar
from gen_stiefel.experiments.data.files import IMAGE_NAME, open_files
from gen_stiefel.experiments.data.pixels import read_image
from gen_stiefel.experiments.errors import ExperimentError, UnreadableImage, some
from gen_stiefel.experiments.networks import build_network
from gen_stiefel.experiments.runs import Run
from gen_stiefel.experiments.text import printable
from gen_stiefel.experiments.world import take_device


class Prediction(NamedTuple):
    """An image's likeliest class. Inside an archive, `path` is ARCHIVE/MEMBER."""

    path: str
    label: str
    probability: float


def predict(run: str | Path, *paths: str | Path, device: str = "auto") -> Iterator[Prediction]:
    """Classify images, and the images in folders and archives, as the run scored its own.

    One batch of images is held at a time. What cannot be read is named and passed over, and
    `UnreadableImage` is raised once all the others have been given.
    """
    if missing := [str(path) for path in paths if not Path(path).exists()]:
        raise ExperimentError(f"There is no {some(missing)}.")
    return _Classifier(Run(Path(run)), take_device(device)).stream([Path(path) for path in paths])


class _Classifier:
    """A run's exported network, with its preprocessing and its precision."""

    def __init__(self, run: Run, device: torch.device) -> None:
        if not run.exists:
            raise ExperimentError(f"{run.folder} is not a run folder: it has no run.json.")
        if not run.is_finished:
            state = "diverged" if run.result else "has not finished"
            raise ExperimentError(f"The run in {run.folder} {state}, so it has no model.")
        data, self.settings, self.device = run.description["data"], run.settings, device
        self.classes, (side, _, channels) = data["classes"], data["shape"]
        self.square = side, channels, self.settings.fit
        self.normalize = normalizer(data["mean"], data["deviation"], side, device)
        with torch.random.fork_rng([]):  # the caller's random numbers are not ours to spend
            self.model = build_network(self.settings, channels, len(self.classes)).eval()
        with run.restoring("model.pt"):
            self.model.load_state_dict(run.weights())
        self.model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def stream(self, paths: list[Path]) -> Iterator[Prediction]:
        unreadable: list[str] = []

        def pass_over(name: str, error: Exception) -> None:
            error_console.print(printable(str(error)))
            unreadable.append(name)

        images = self._images(paths, pass_over)
        while batch := list(islice(images, self.settings.batch_size)):
            names, pixels = zip(*batch, strict=True)
            best = self._probabilities(torch.from_numpy(np.stack(pixels))).max(1)
            labels = (self.classes[label] for label in best.indices.tolist())
            yield from map(Prediction, names, labels, best.values.tolist(), strict=True)
        if unreadable:
            raise UnreadableImage(f"{len(unreadable):,} path(s) not classified: {some(unreadable)}")

    @torch.no_grad()
    def _probabilities(self, images: Tensor) -> Tensor:
        precision = self.settings.precision
        with convolutions_in(precision), autocast(precision, self.device):
            logits: Tensor = self.model(self.normalize(images.to(self.device)))
        return logits.float().softmax(1)

    def _images(
        self, paths: list[Path], pass_over: Callable[[str, Exception], None]
    ) -> Iterator[tuple[str, NDArray[np.uint8]]]:
        with progress_bar(error_console) as bar:
            task = bar.add_task("Classifying", total=len(paths))
            for path in paths:
                with ExitStack() as stack:
                    try:
                        names, read = stack.enter_context(_open(path))
                    except (ExperimentError, OSError) as error:
                        pass_over(str(path), error)
                        continue
                    for name in names:
                        try:
                            yield name, read_image(read, name, *self.square)
                        except UnreadableImage as error:
                            pass_over(name, error)
                        bar.advance(task, 1 / len(names))


@contextmanager
def _open(path: Path) -> Iterator[tuple[list[str], Callable[[str], bytes]]]:
    """The images at `path`, under names that begin with it, and the function that reads one."""
    if IMAGE_NAME.search(path.name) and not path.is_dir():
        yield [str(path)], lambda _: path.read_bytes()
        return
    prefix = os.path.join(path, "")
    with open_files(path) as files:
        if not (names := [prefix + name for name in files.images()]):
            raise ExperimentError(f"There are no images in {path}.")
        yield names, lambda name: files.read(name.removeprefix(prefix))
