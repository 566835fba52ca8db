"""Canonical correlation analysis, linear and deep.

    python recipes/cca.py                   # between exercise and physique, in the Linnerud data
    python recipes/cca.py --data digits     # deep CCA, between the left and right halves of images

Both maximise tr UᵀCV, where U and V each whiten one view: two generalized Stiefel manifolds. In
deep CCA the views are the features of two networks, which learn along with U and V.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from sklearn.datasets import load_linnerud
from torch import Tensor, nn

import gen_stiefel as gs
from gen_stiefel.experiments.batches import Batches
from gen_stiefel.experiments.cli import run_recipe
from gen_stiefel.experiments.console import progress_bar
from gen_stiefel.experiments.errors import ExperimentError
from gen_stiefel.experiments.settings import Settings, flag
from gen_stiefel.experiments.world import World, take_device


@dataclass(frozen=True)
class DeepCCA:
    data: str | None = None
    """Images for deep CCA: digits, cifar10 and so on, or a folder or archive of class folders."""
    components: int = 32
    """Pairs of outputs. Their total correlation is at most this."""
    width: int = 256
    """Features in each network's two hidden layers."""
    epochs: int = 20
    batch_size: int = 128
    lr: float = 0.06
    """Rate of the whitening layers."""
    euclidean_lr: float = 3e-3
    """Rate of the hidden layers."""
    ridge: float = 1e-3
    """Added to the features' variances, so that whitening does not amplify the faintest."""
    image_size: int | None = None
    """Side to which your own images are scaled (32)."""
    train_size: int | None = None
    """Train on this many images only."""
    validation_size: int | None = None
    """Hold this many training images out, and evaluate on them in place of the test set."""
    seed: int = 0
    device: str = "auto"

    def __post_init__(self) -> None:
        limits = {"components": self.width, "lr": 1e3, "euclidean_lr": 1e3, "ridge": 1e3}
        for name, limit in limits.items():
            if not 0 < getattr(self, name) <= limit:
                raise ExperimentError(f"{flag(name)} must be positive and at most {limit}.")

    def batches(self) -> Batches:
        assert self.data
        shared = "epochs batch_size image_size train_size validation_size"
        chosen = {name: getattr(self, name) for name in shared.split()}
        settings = Settings(self.data, augment="none", **chosen).resolved()
        return Batches(settings.images(), settings, World(take_device(self.device)))


def cca(first: Tensor, second: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the largest canonical correlations, and the weights of each view."""
    first, second = first - first.mean(0), second - second.mean(0)
    u, v = (
        gs.GeneralizedStiefel(view.T @ view).random(view.shape[1], count)
        for view in (first, second)
    )
    cross = first.T @ second
    weights = torch.arange(count, 0, -1)  # falling weights put the pairs in order
    solution = gs.minimize(lambda u, v: -(weights * (u.T @ cross @ v).diagonal()).sum(), [u, v])
    if not solution.converged:
        raise RuntimeError(f"the correlations were not found: {solution}")
    # No path changes the sign of a determinant, so square U and V may leave the last one negative.
    correlations = (u.T @ cross @ v).diagonal()
    return correlations.abs(), u, v * correlations.sign()


def halves(images: Tensor) -> tuple[Tensor, Tensor]:
    """Drop the two columns at the cut, where scaling an image mixes each half into the other."""
    left, right = images.chunk(2, -1)
    return left[..., :-1], right[..., 1:]


class Halves(nn.Module):
    """A network for the left half of an image, and one for the right."""

    def __init__(self, batches: Batches, width: int, head: Callable[[], nn.Module]) -> None:
        super().__init__()
        example = next(batches.evaluation())[0][0]
        self.networks = nn.ModuleList(
            nn.Sequential(
                *(nn.Flatten(), nn.Linear(half.numel(), width), nn.GELU()),
                *(nn.Linear(width, width), nn.GELU(), head()),
            )
            for half in halves(example)
        )
        self.to(batches.world.device)

    def forward(self, images: Tensor) -> list[Tensor]:
        return [network(half) for network, half in zip(self.networks, halves(images), strict=True)]


def train(
    model: Halves,
    loss: Callable[[list[Tensor]], Tensor],
    optimizer: torch.optim.Optimizer,
    batches: Batches,
    run: DeepCCA,
) -> None:
    steps = run.epochs * batches.steps
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps)
    with progress_bar() as bar:
        task = bar.add_task("Deep CCA", total=steps)
        for epoch in range(run.epochs):
            for images, _ in batches.training(run.seed * run.epochs + epoch):
                optimizer.zero_grad()
                loss(model(images)).backward()
                optimizer.step()
                scheduler.step()
                bar.advance(task)


@dataclass
class CorrelationLoss:
    """Minus the canonical correlations of two white views, however their outputs are paired.

    A small batch's own would overstate them, so they come from a running cross-covariance, whose
    past counts for `memory` samples.
    """

    memory: int
    past: Tensor | float = 0.0

    def __call__(self, views: list[Tensor]) -> Tensor:
        first, second = views
        share = len(first) / (len(first) + self.memory)
        cross = (1 - share) * self.past + share * first.T @ second / len(first)
        self.past = cross.detach()
        total: Tensor = torch.linalg.matrix_norm(cross, "nuc")
        return -total / share


def deep_cca(batches: Batches, run: DeepCCA) -> Halves:
    """Return two trained networks. Their outputs are white, so a product is a correlation."""
    torch.manual_seed(run.seed)
    head = partial(gs.nn.WhiteningLinear, run.width, run.components, eps=run.ridge)
    model = Halves(batches, run.width, head)
    optimizer = gs.optim.CayleyMuon(model.parameters(), run.lr, euclidean_lr=run.euclidean_lr)
    train(model, CorrelationLoss(memory=2 * run.width), optimizer, batches, run)
    return model


@torch.no_grad()
def held_out_correlation(model: Halves, batches: Batches) -> float:
    """Sum the held-out correlations of the canonical pairs that the training images give."""

    def outputs(stream: Iterator[tuple[Tensor, Tensor]]) -> list[Tensor]:
        views = zip(*(model(images) for images, _ in stream), strict=True)
        return [torch.cat(view).cpu().double() for view in views]

    model.eval()
    # Any network's outputs can be scored so, white or not.
    (left, left_r), (right, right_r) = (
        torch.linalg.qr(view - view.mean(0)) for view in outputs(batches.training(0))
    )
    u, _, vh = torch.linalg.svd(left.T @ right)
    first, second = outputs(batches.evaluation())
    first, second = first @ left_r.pinverse() @ u, second @ right_r.pinverse() @ vh.T
    pairs = torch.cosine_similarity(
        first - first.mean(0), second - second.mean(0), dim=0, eps=1e-30
    )
    return float(pairs.sum())


def main(run: DeepCCA) -> None:
    """Print the Linnerud data's canonical correlations, or with --data, deep CCA's total."""
    if run.data is None:
        torch.manual_seed(run.seed)
        exercise, physique = map(torch.tensor, load_linnerud(return_X_y=True))
        print(*(f"{value:.9f}" for value in cca(exercise, physique, count=3)[0]), sep="\n")
        return
    batches = run.batches()
    total = held_out_correlation(deep_cca(batches, run), batches)
    print(f"Total {batches.held_out_name} correlation: {total:.2f} of {run.components}")


if __name__ == "__main__":
    run_recipe(main)
