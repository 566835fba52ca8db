"""The parameter shapes that the benchmarks step."""

import math
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Any

import torch
import torchvision
from torch import nn

import gen_stiefel as gs

import geoopt

Sizes = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Workload:
    """Convolutions as (c_in, c_out, kernel size, groups), or one batch of (count, n, p) points."""

    name: str
    convolutions: Sizes = ()
    batch: tuple[int, ...] = ()
    channels_last: bool = False
    linears: Sizes = ()  # as (inputs, outputs)

    def model(self, device: torch.device, manifold: Any = "stiefel", **options: Any) -> nn.Module:
        """Return the constrained parameters, each with a random gradient of unit norm."""
        torch.manual_seed(0)
        if self.batch:
            count, n, p = self.batch
            space = gs.GeneralizedStiefel() if manifold == "stiefel" else gs.Grassmann()
            shape = (count, n, p) if manifold == "stiefel" else (count * p, n)
            model = nn.ParameterList([geoopt.ManifoldParameter(space.random(shape, device=device))])
        else:
            model = self.plain_model(device)
            choice = {"weights" if self.linears else "include": "*"}
            gs.constrain(model, manifold, **choice, **options)
        for param in trainable(model):
            points = self.batch[0] if self.batch else 1
            param.grad = torch.randn_like(param) / math.sqrt(param.numel() / points)
        return model

    def plain_model(self, device: torch.device) -> nn.Sequential:
        model = nn.Sequential(
            *(
                nn.Conv2d(c_in, c_out, size, groups=groups, bias=False, device=device)
                for c_in, c_out, size, groups in self.convolutions
            )
        )
        model.extend(nn.Linear(*sizes, bias=False, device=device) for sizes in self.linears)
        return model.to(memory_format=torch.channels_last) if self.channels_last else model

    def product_flops(self) -> int:
        """Return the cost of one n×p×p product over all the points."""
        if self.batch:
            count, n, p = self.batch
            return 2 * count * n * p * p
        dense = sum(2 * max(sizes) * min(sizes) ** 2 for sizes in self.linears)
        return dense + sum(2 * i * k * k * o * o // g**2 for i, o, k, g in self.convolutions)


def trainable(model: nn.Module) -> list[Any]:
    return [param for param in model.parameters() if param.requires_grad]


def _of_torchvision(name: str) -> Sizes:
    with torch.device("meta"):
        model = torchvision.models.get_model(name)
    convolutions = [
        (m.in_channels, m.out_channels, m.kernel_size[0], m.groups)
        for m in model.modules()
        if isinstance(m, nn.Conv2d) and m.weight[0].numel() > m.out_channels // m.groups
    ]
    return tuple(convolutions)


def _chain(*widths: int) -> Sizes:
    return tuple((c_in, c_out, 3, 1) for c_in, c_out in pairwise(widths))


WRN_16_4 = Workload("WRN-16-4", _chain(3, 16, *[64] * 4, *[128] * 4, *[256] * 4))


def _transformer(width: int, depth: int) -> Sizes:
    """Query, key, value and output, which are square, and a tall and a wide feed-forward layer."""
    return (*[(width, width)] * 4, (width, 4 * width), (4 * width, width)) * depth


@cache
def workloads() -> dict[str, Workload]:
    wrn = _chain(3, 16) + _chain(*[160] * 8, *[320] * 8, *[640] * 8)
    return {
        workload.name: workload
        for workload in [
            Workload("WRN-28-10", wrn),
            Workload("WRN-28-10, channels_last", wrn, channels_last=True),
            Workload("ResNet-50", _of_torchvision("resnet50")),
            Workload("transformer", linears=_transformer(width=768, depth=4)),
            Workload("DenseNet-121", _of_torchvision("densenet121")),
            Workload("MobileNetV2", _of_torchvision("mobilenet_v2")),
            Workload("300 small layers", _chain(*[16] * 101, *[32] * 100, *[64] * 100)),
            Workload("6-layer CNN", _chain(3, 16, 32, 64, 64, 128, 128)),
            Workload("40 small layers, all different", _chain(*range(16, 57))),
            Workload("one 144×16 layer", _chain(16, 16)),
            Workload("4096 matrices of 32×8", batch=(4096, 32, 8)),
        ]
    }
