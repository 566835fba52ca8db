"""Orthogonal convolutions beside orthogonium's and deel-torchlip's.

    python -m benchmarks.certified_peers steps
    python -m benchmarks.certified_peers accuracy ~/cifar10 --validate --runs ours,muon,0.06

The peers come with the extra `peers`.
"""

import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from pathlib import Path

import torch
import tyro
from torch import nn

import gen_stiefel as gs
from benchmarks.timing import Contender, describe_machine, measure
from gen_stiefel.experiments.batches import Batches
from gen_stiefel.experiments.distributed import World
from gen_stiefel.experiments.settings import Settings
from recipes import certified

CPU = torch.device("cpu")
BIAS_LR = 3e-3
RADIUS = certified.Certification.radius
# Library, optimizer, rate and temperature: the best of each library on validation images.
TUNED = ("ours,muon,0.06,0.25",)


def layers(library: str) -> tuple[Callable[..., nn.Module], Callable[..., nn.Module]]:
    """Return a library's convolution, with zero padding, and its linear layer."""
    match library.split("-"):
        case ["plain"]:
            return nn.Conv2d, nn.Linear
        case ["ours"]:
            return certified.CONVOLUTION, gs.nn.OrthogonalLinear
        case ["torchlip"]:
            from deel import torchlip

            return torchlip.SpectralConv2d, torchlip.SpectralLinear
        case ["orthogonium", method]:
            from orthogonium import reparametrizers
            from orthogonium.layers import AdaptiveOrthoConv2d, OrthoLinear

            chosen = {"ortho_params": getattr(reparametrizers, f"{method.upper()}_ORTHO_PARAMS")}
            convolution = partial(AdaptiveOrthoConv2d, padding_mode="zeros", **chosen)
            return convolution, partial(OrthoLinear, **chosen)
    raise ValueError(f"unknown library {library!r}")


class StackMuon(torch.optim.Muon):
    """`torch.optim.Muon` on the peers' free weights: kernels, and orthogonium's stacks of bases."""

    def __init__(self, weights: list[nn.Parameter], lr: float) -> None:
        self._weights = weights
        matrices = [nn.Parameter(m) for weight in weights for m in self._cut(weight.detach())]
        super().__init__(matrices, lr, weight_decay=0, momentum=0.8)

    @staticmethod
    def _cut(weight: torch.Tensor) -> tuple[torch.Tensor, ...]:
        is_stack = weight.dim() == 3 or (weight.dim() == 4 and len(weight) == 1)
        return weight.flatten(0, -3).unbind() if is_stack else (weight.flatten(1),)

    def step(self) -> None:
        gradients = [g for weight in self._weights for g in self._cut(weight.grad)]
        for matrix, gradient in zip(self.param_groups[0]["params"], gradients, strict=True):
            matrix.grad = gradient
        super().step()


def optimizers(model: nn.Module, library: str, rule: str, lr: float) -> list[torch.optim.Optimizer]:
    params = [param for param in model.parameters() if param.requires_grad]
    if library == "ours":
        kind = {"muon": gs.optim.CayleyMuon, "adam": gs.optim.CayleyAdam}[rule]
        return [kind(params, lr, euclidean_lr=BIAS_LR)]
    weights, biases = ([p for p in params if (p.dim() > 1) == side] for side in (True, False))
    first = StackMuon(weights, lr) if rule == "muon" else torch.optim.Adam(weights, lr, fused=True)
    return [first, torch.optim.Adam(biases, BIAS_LR, fused=True)]


def steps(
    channels: tuple[int, ...] = (128, 256, 512), device: str = "cpu", settle: int = 30
) -> None:
    """Print what each layer adds to the training step of a plain 3×3 convolution.

    That does not depend on the batch, so the batch is tiny. Each contender first takes `settle`
    steps, since deel-torchlip iterates for longer once its weights have left their start.
    """
    target = torch.device(device)
    print(describe_machine(target, ("orthogonium", "deel-torchlip")))
    rules = [("plain", "adam", 1e-3), ("ours", "muon", 0.06), ("ours", "adam", 0.1)]
    peers = "torchlip", "orthogonium-default", "orthogonium-qr", "orthogonium-cholesky"
    rules += [(peer, "adam", 3e-3) for peer in peers]
    for width in channels:
        contenders = {
            f"{library}, {rule}": _training(width, library, rule, lr, target, settle)
            for library, rule, lr in rules
        }
        measured = measure(contenders, target, turns=7)
        plain = measured.pop("plain, adam")["seconds"]
        print(f"{width} channels: the plain step takes {1e3 * plain:.1f} ms")
        for name, own in measured.items():
            print(f"  {name:<28} adds {1e3 * (own['seconds'] - plain):7.1f} ms", flush=True)


def _training(
    width: int, library: str, rule: str, lr: float, device: torch.device, settle: int
) -> Contender:
    layer = layers(library)[0](width, width, 3, padding=1).to(device)
    steppers = optimizers(layer, library, rule, lr)

    def step() -> None:
        x, pull = torch.randn(2, 4, width, 4, 4, device=device)
        layer.zero_grad()
        layer(x).backward(pull)
        for optimizer in steppers:
            optimizer.step()

    for _ in range(settle if library == "torchlip" else 0):
        step()
    return Contender(step)


class Run:
    """One training, whose rates fall linearly to nothing over `seconds` of its own CPU time."""

    def __init__(self, name: str, batches: Batches, seconds: float, seed: int) -> None:
        library, rule, lr, temperature = name.split(",")
        self.name, self.temperature, self.spent, self.steps = name, float(temperature), 0.0, 0
        *_, side, channels = batches.train.images.shape
        torch.manual_seed(seed)
        convolution, linear = layers(library)
        self.model = certified.network(
            channels, side, len(batches.data.classes), convolution=convolution, linear=linear
        )
        self.optimizers = optimizers(self.model, library, rule, float(lr))
        self.schedulers = [
            torch.optim.lr_scheduler.LambdaLR(o, lambda _: max(0, 1 - self.spent / seconds))
            for o in self.optimizers
        ]
        self.stream: Iterator[tuple[torch.Tensor, torch.Tensor]] = (
            batch for epoch in count(1000 * seed) for batch in batches.training(epoch)
        )

    def step(self) -> None:
        images, labels = next(self.stream)
        start = time.process_time()
        self.model.zero_grad()
        certified.margin_loss(self.model(images), labels, RADIUS, self.temperature).backward()
        for optimizer, scheduler in zip(self.optimizers, self.schedulers, strict=True):
            optimizer.step()
            scheduler.step()
        self.spent += time.process_time() - start
        self.steps += 1


def accuracy(
    data: Path,
    /,
    runs: tuple[str, ...] = TUNED,
    seconds: float = 40,
    seeds: tuple[int, ...] = (0,),
    validate: bool = False,
) -> None:
    """Train the recipe's network with each library's layers, for equal time on one CPU thread.

    Args:
        runs: each is library,optimizer,rate,temperature.
        validate: score on a tenth of the training images, as for tuning, and not on the test set.
    """
    torch.set_num_threads(1)
    settings = Settings(str(data)).resolved()
    images = settings.images()
    images = images.select(None, len(images.train) // 10 if validate else None)
    batches = certified.centred(images, settings, World(CPU))
    for seed in seeds:
        field = [Run(name, batches, seconds, seed) for name in runs]
        # They take turns, so that whatever slows the machine slows them all.
        while (last := min(field, key=lambda run: run.spent)).spent < seconds:
            last.step()
        for run in field:
            if not all(param.isfinite().all() for param in run.model.parameters()):
                print(f"{run.name:<40} seed {seed}: diverged")
                continue
            with torch.nn.utils.parametrize.cached():
                radii, bound = certified.certify(run.model, batches)
            clean, proven = (certified.share_above(radii, radius) for radius in (0, RADIUS))
            print(
                f"{run.name:<40} seed {seed}: {run.steps:4} steps, bound {bound:.4f}, "
                f"{images.held_out_name} accuracy {clean:.2%}, certified {proven:.2%}",
                flush=True,
            )


if __name__ == "__main__":
    tyro.extras.subcommand_cli_from_dict({"steps": steps, "accuracy": accuracy})
