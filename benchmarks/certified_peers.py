"""Orthogonal convolutions beside orthogonium's and deel-torchlip's.

    python -m benchmarks.certified_peers steps
    python -m benchmarks.certified_peers accuracy ~/cifar10 --validate --runs ours,muon,0.06,1

The peers come with the extra `peers`.
"""

import copy
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path

import torch
import tyro
from torch import nn

import gen_stiefel as gs
from benchmarks.timing import Contender, describe_machine, measure
from gen_stiefel.backend.precision import fastest_dtype, roundoff
from gen_stiefel.experiments.batches import Batches
from gen_stiefel.experiments.settings import Settings
from gen_stiefel.experiments.world import World
from gen_stiefel.geometry.metric import EUCLIDEAN
from gen_stiefel.optim.functional import matrix_sign
from recipes import certified

BIAS_LR = 3e-3
RADIUS = certified.Certification.radius
# Library, optimizer, rate and temperature: the best of each library on validation images.
TUNED = ("ours,muon,0.12,1.2", "torchlip,muon,0.2,1", "orthogonium-default,muon,0.2,1.2")
TIMED = {
    "plain,adam": 1e-3,
    "ours,muon": 0.12,
    "torchlip,muon": 0.2,
    "orthogonium-default,muon": 0.2,
    "orthogonium-qr,muon": 0.2,
    "ours,adam": 0.4,
    "torchlip,adam": 3e-3,
    "orthogonium-default,adam": 5e-3,
    "orthogonium-qr,adam": 5e-3,
    "orthogonium-cholesky,adam": 5e-3,
}
# deel-torchlip iterates for longer once its weights have left their orthogonal start.
SETTLING_STEPS = 10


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


class FreeMuon(torch.optim.Optimizer):
    """Muon for the peers' free weights: kernels, and orthogonium's stacks of bases.

    torch's takes only matrices, and only in bfloat16, which many CPUs emulate. This one has the
    matrix sign and the precision of `CayleyMuon`, so that the peers pay no more for it. Its rate is
    likewise an angle, since the peers' weights start at very different sizes.
    """

    def __init__(self, weights: list[nn.Parameter], lr: float) -> None:
        super().__init__(weights, {"lr": lr, "momentum": 0.8})
        for weight in weights:
            size = torch.linalg.matrix_norm(self._matrices(weight.detach()), 2).mean()
            self.state[weight] = {"momentum": torch.zeros_like(weight), "size": float(size)}

    @staticmethod
    def _matrices(weight: torch.Tensor) -> torch.Tensor:
        is_stack = weight.dim() == 3 or (weight.dim() == 4 and len(weight) == 1)
        return weight if is_stack else weight.flatten(1)

    @torch.no_grad()
    def step(self) -> None:
        (group,) = self.param_groups
        for weight, state in self.state.items():
            momentum = state["momentum"].mul_(group["momentum"]).add_(weight.grad)
            ahead = self._matrices(weight.grad.add(momentum, alpha=group["momentum"]))
            dtype = fastest_dtype(weight.dtype, weight.device, weight.numel())
            sign = matrix_sign(ahead.to(dtype), EUCLIDEAN, roundoff(dtype, weight.device))
            weight.sub_(sign.reshape_as(weight), alpha=group["lr"] * state["size"])


def optimizers(
    model: nn.Module, library: str, rule: str, lr: float, **options: bool
) -> list[torch.optim.Optimizer]:
    params = [param for param in model.parameters() if param.requires_grad]
    if library == "ours":
        kind = {"muon": gs.optim.CayleyMuon, "adam": gs.optim.CayleyAdam}[rule]
        return [kind(params, lr, euclidean_lr=BIAS_LR, **options)]
    weights, biases = ([p for p in params if (p.dim() > 1) == side] for side in (True, False))
    adam = partial(torch.optim.Adam, fused=True, **options)
    return [{"muon": FreeMuon, "adam": adam}[rule](weights, lr), adam(biases, BIAS_LR)]


def steps(
    channels: tuple[int, ...] = (128, 256, 512),
    depth: int = 1,
    device: str = "cpu",
    graphs: bool = False,
    turns: int = 5,
) -> None:
    """Print what each layer adds to the training step of a plain 3×3 convolution.

    That does not depend on the batch, so the batch is tiny.

    Args:
        depth: the layers that train together. Each figure is one layer's share.
        graphs: replay each step as a CUDA graph, and leave out those that read a value.
    """
    target = torch.device(device)
    print(describe_machine(target, ("orthogonium", "deel-torchlip")))
    names = ("plain,adam", "ours,muon", "orthogonium-default,adam") if graphs else TIMED
    for width in channels:
        contenders = {name: _training(name, width, depth, target, graphs) for name in names}
        measured = measure(contenders, target, turns)
        times = {name: 1e3 * own["seconds"] / depth for name, own in measured.items()}
        plain = times.pop("plain,adam")
        print(f"{width} channels, {depth} deep: a plain layer takes {plain:.2f} ms")
        for name, own in times.items():
            print(f"  {name:<28} adds {own - plain:7.2f} ms", flush=True)


def _training(name: str, width: int, depth: int, device: torch.device, graph: bool) -> Contender:
    library, rule = name.split(",")
    layer = layers(library)[0](width, width, 3, padding=1)
    model = nn.Sequential(*(copy.deepcopy(layer) for _ in range(depth))).to(device)
    steppers = optimizers(model, library, rule, TIMED[name], capturable=graph)

    def step() -> None:
        x, pull = torch.randn(2, 4, width, 4, 4, device=device)
        model.zero_grad()
        model(x).backward(pull)
        for optimizer in steppers:
            optimizer.step()

    for _ in range(SETTLING_STEPS if library == "torchlip" else 0):
        step()
    return Contender(_captured(step) if graph else step)


def _captured(step: Callable[[], None]) -> Callable[[], None]:
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
    with torch.cuda.graph(graph, stream=stream):
        step()
    return lambda _owner_of_the_graphs_tensors=step: graph.replay()


@dataclass(frozen=True)
class Size:
    width: int = certified.Certification.width
    depth: int = certified.Certification.depth
    batch_size: int = certified.Certification.batch_size


class Run:
    """One training of the recipe's network. `name` is library,optimizer,rate,temperature."""

    def __init__(self, name: str, batches: Batches, size: Size, seed: int) -> None:
        library, rule, lr, temperature = name.split(",")
        self.name, self.batches, self.temperature = name, batches, float(temperature)
        self.steps, self.seconds, self.progress = 0, 0.0, 0.0
        *_, side, channels = batches.train.images.shape
        self.shape = channels, side, len(batches.data.classes), size.width, size.depth
        torch.manual_seed(seed)
        self.model = certified.network(*self.shape, *layers(library)).to(batches.world.device)
        self.optimizers = optimizers(self.model, library, rule, float(lr))
        self.schedulers = [
            torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1 - self.progress)
            for optimizer in self.optimizers
        ]
        self.stream: Iterator[tuple[torch.Tensor, torch.Tensor]] = (
            batch for epoch in count(1000 * seed) for batch in batches.training(epoch)
        )

    def step(self) -> None:
        images, labels = next(self.stream)
        self.model.zero_grad()
        certified.margin_loss(self.model(images), labels, RADIUS, self.temperature).backward()
        for optimizer, scheduler in zip(self.optimizers, self.schedulers, strict=True):
            optimizer.step()
            scheduler.step()
        self.steps += 1

    @torch.no_grad()
    def plain(self) -> nn.Module:
        """Return the network in plain layers, which is how every library's is certified."""
        plain = certified.network(*self.shape, nn.Conv2d, nn.Linear)
        for layer, trained in zip(plain, self.model.eval(), strict=True):
            for name, param in layer.named_parameters():
                param.copy_(getattr(trained, name))
        return plain

    def score(self) -> str:
        plain = self.plain().to(self.batches.world.device)
        if not all(param.isfinite().all() for param in plain.parameters()):
            return "diverged"
        radii, bound = certified.certify(plain, self.batches)
        clean, proven = (certified.share_above(radii, radius) for radius in (0, RADIUS))
        name = self.batches.held_out_name
        return f"bound {bound:.4f}, {name} accuracy {clean:.2%}, certified {proven:.2%}"


def take_turn(run: Run, device: torch.device, budget: float) -> None:
    """Step for a hundredth of the budget. A CPU counts its own time, and a GPU the clock's."""
    clock = time.process_time if device.type == "cpu" else time.perf_counter
    start = clock()
    while clock() - start < budget / 100:
        run.step()
    torch.get_device_module(device).synchronize()
    run.seconds += clock() - start
    run.progress = min(1, run.seconds / budget)


def accuracy(
    data: Path,
    /,
    runs: tuple[str, ...] = TUNED,
    size: tyro.conf.OmitArgPrefixes[Size] = Size(),
    seconds: float = 50,
    seeds: tuple[int, ...] = (0,),
    validate: bool = False,
    device: str = "cpu",
) -> None:
    """Train the recipe's network with each library's layers, for equal time.

    Args:
        runs: each is library,optimizer,rate,temperature.
        seconds: of one CPU thread, or of the GPU. The rates fall linearly to 0 over them.
        validate: score on a tenth of the training images, as for tuning, and not on the test set.
    """
    torch.set_num_threads(1)
    target = torch.device(device)
    settings = Settings(str(data), batch_size=size.batch_size).resolved()
    images = settings.images()
    images = images.select(None, len(images.train) // 10 if validate else None)
    batches = certified.centred(images, settings, World(target))
    for seed in seeds:
        field = [Run(name, batches, size, seed) for name in runs]
        # They take turns, so that whatever slows the machine slows them all.
        while (last := min(field, key=lambda run: run.seconds)).progress < 1:
            take_turn(last, target, seconds)
        for run in field:
            print(f"{run.name:<36} seed {seed}: {run.steps:4} steps, {run.score()}", flush=True)


if __name__ == "__main__":
    tyro.extras.subcommand_cli_from_dict({"steps": steps, "accuracy": accuracy})
