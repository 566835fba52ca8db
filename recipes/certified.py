"""Train a classifier whose answers no small change of an image can alter, and prove it.

    python recipes/certified.py ~/photos --out runs/certified

Every layer is orthogonal, so the network is 1-Lipschitz, and a margin between its two highest
scores certifies a radius. Radii are 2-norms over a whole image, with pixels from 0 to 1.
The same command resumes an interrupted run.
"""

import copy
import math
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import tyro
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from torch import Tensor, nn
from torch.nn import functional as F

import gen_stiefel as gs
from gen_stiefel.experiments.arithmetic import convolutions_in
from gen_stiefel.experiments.batches import Batches
from gen_stiefel.experiments.cli import run_recipe
from gen_stiefel.experiments.console import console
from gen_stiefel.experiments.data import Dataset, Fit
from gen_stiefel.experiments.errors import ExperimentError
from gen_stiefel.experiments.learner import Learner
from gen_stiefel.experiments.runs import RunFolder
from gen_stiefel.experiments.settings import Settings, flag
from gen_stiefel.experiments.trainer import Trainer
from gen_stiefel.experiments.world import World

Layer = Callable[..., nn.Module]
CONVOLUTION = partial(gs.nn.OrthogonalConv2d, padding_mode="zeros")


@dataclass(frozen=True)
class Certification:
    data: tyro.conf.Positional[Path]
    """A folder or archive of images in class folders, or a set's name, such as cifar10."""
    radius: float = 36 / 255
    """The radius to train for, and to report the certified accuracy at."""
    width: int = 32
    """Channels in the first stage. Later stages have four times as many."""
    depth: int = 1
    """3×3 convolutions in each stage."""
    lr: float = 0.06
    """Rate of the orthogonal factors."""
    euclidean_lr: float = 3e-3
    """Rate of the biases."""
    temperature: float = 1.0
    """Divides the scores in the loss. A lower one trades certified accuracy for clean."""
    epochs: int = 20
    batch_size: int = 128
    image_size: int | None = None
    """Side to which your own images are scaled (32)."""
    fit: Fit = "crop"
    """How images become square: crop keeps the centre, and pad keeps everything."""
    train_split: str | None = None
    """The folder whose subfolders are the classes, where that is unclear."""
    test_split: str | None = None
    """The folder that holds those classes' test images, likewise."""
    train_size: int | None = None
    """Train on this many images only."""
    validation_size: int | None = None
    """Hold this many training images out, and evaluate on them in place of the test set."""
    seed: int = 0
    device: str = "auto"
    out: Path = Path("runs/certified")
    """Holds the checkpoint, result.json, certified.png and model.pt, the plain network's state."""

    def __post_init__(self) -> None:
        for name in ("radius", "lr", "euclidean_lr", "temperature", "width", "depth"):
            if not 0 < getattr(self, name) < math.inf:
                raise ExperimentError(f"{flag(name)} must be positive, not {getattr(self, name)}.")
        if self.width % 2:
            raise ExperimentError(f"--width must be even, for MaxMin's pairs, not {self.width}.")


def network(
    channels: int,
    side: int,
    classes: int,
    width: int = 32,
    depth: int = 1,
    convolution: Layer = CONVOLUTION,
    linear: Layer = gs.nn.OrthogonalLinear,
) -> nn.Sequential:
    """Stages that each halve the image, until it is smaller than 8×8. Then two linear layers."""
    layers: list[nn.Module] = []
    while side >= 8:
        side //= 2
        stage = width if not layers else 4 * width if side >= 8 else 2 * width
        layers += [convolution(channels, stage, 2, stride=2, padding=0), gs.nn.MaxMin()]
        for _ in range(depth if side >= 8 else 0):
            layers += [convolution(stage, stage, 3, padding=1), gs.nn.MaxMin()]
        channels = stage
    head = linear(channels * side**2, 4 * width), gs.nn.MaxMin(), linear(4 * width, classes)
    return nn.Sequential(*layers, nn.Flatten(), *head)


def margin_loss(logits: Tensor, labels: Tensor, radius: float, temperature: float) -> Tensor:
    """Cross-entropy that asks for half as much again as the margin that certifies `radius`."""
    handicap = 1.5 * math.sqrt(2) * radius * F.one_hot(labels, logits.shape[1])
    return F.cross_entropy((logits - handicap) / temperature, labels)


def centred(data: Dataset, settings: Settings, world: World) -> Batches:
    """Batches whose mean is removed. Dividing by a deviation would change what a radius means."""
    mean, _ = data.train.channel_statistics()
    return Batches(data, settings, world, (mean, [1.0] * len(mean)))


@torch.no_grad()
def certify(model: nn.Module, batches: Batches) -> tuple[Tensor, float]:
    """Return the certified radius of each held-out image, and the model's Lipschitz bound."""
    example, _ = next(batches.evaluation())
    bound = gs.lipschitz_bound(model.eval(), example[:1])
    with convolutions_in("fp32"):
        radii = [gs.nn.certified_radius(model(x), y, bound) for x, y in batches.evaluation()]
    return torch.cat(radii).cpu(), bound


def share_above(radii: Tensor, radius: float) -> float:
    return int((radii > radius).sum()) / len(radii)


def plot(radii: Tensor, radius: float) -> Figure:
    grid = torch.linspace(0, max(2 * radius, float(radii.max())), 200).tolist()
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(grid, [share_above(radii, r) for r in grid])
    axes.axvline(radius, color="grey", linestyle=":")
    share = share_above(radii, radius)
    axes.plot(radius, share, "o", label=f"{share:.1%} at {radius:.3g}")
    axes.set(xlabel="radius (2-norm, pixels from 0 to 1)", ylabel="certified accuracy")
    axes.set(xlim=(0, grid[-1]), ylim=(0, 1.02))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend()
    return figure


class MarginLearner(Learner):
    def __init__(self, model: nn.Module, run: Certification, steps: int, world: World) -> None:
        optimizer = gs.optim.CayleyMuon(model.parameters(), run.lr, euclidean_lr=run.euclidean_lr)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps)
        super().__init__(model, [optimizer], [scheduler], world)
        self.run = run

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return margin_loss(logits, labels, self.run.radius, self.run.temperature)

    def export(self) -> dict[str, Tensor]:
        plain = copy.deepcopy(self.model)
        for name, layer in list(plain.named_children()):
            if isinstance(layer, gs.nn.OrthogonalConv2d):
                plain.set_submodule(name, layer.to_conv2d())
        return {name: value.cpu() for name, value in plain.state_dict().items()}


def main(run: Certification) -> dict[str, Any]:
    """Train, and print the clean and the certified accuracy on the held-out images."""
    world = World.join(run.device)
    shared = "epochs batch_size image_size fit train_split test_split train_size validation_size"
    chosen = {name: getattr(run, name) for name in shared.split()}
    settings = Settings(str(run.data), **chosen).resolved()
    data = settings.images()
    batches = centred(data, settings, world)
    *_, side, channels = data.train.images.shape
    build = partial(network, channels, side, len(data.classes), run.width, run.depth)

    torch.manual_seed(run.seed)
    learner = MarginLearner(build().to(world.device), run, run.epochs * batches.steps, world)
    folder = RunFolder(run.out)
    choices = {k: v for k, v in asdict(run).items() if k not in ("data", "device", "out")}
    result = Trainer(learner, batches, run.epochs, run.seed).complete(
        folder, choices, batches.description
    )

    def report() -> dict[str, Any]:
        # What is certified is what was saved: plain layers, with no constraint to trust.
        plain = build(nn.Conv2d, nn.Linear).to(world.device)
        plain.load_state_dict(folder.weights())
        radii, bound = certify(plain, centred(data, settings, World(world.device)))
        scores = {
            "clean_accuracy": share_above(radii, 0),
            "certified_accuracy": share_above(radii, run.radius),
            "radius": run.radius,
            "lipschitz_bound": bound,
        }
        plot(radii, run.radius).savefig(run.out / "certified.png", dpi=120)
        folder.write_json("result.json", result | scores)
        console.print(
            f"Of {len(radii):,} {data.held_out_name} images, {scores['clean_accuracy']:.2%} are "
            f"right and {scores['certified_accuracy']:.2%} certified at a radius of "
            f"{run.radius:.4g}. The Lipschitz bound is {bound:.6f}."
        )
        return result | scores

    return world.on_first(report)


if __name__ == "__main__":
    run_recipe(main)
