"""The papers' wide residual and VGG networks, and a small one that suits a CPU."""

import re
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from gen_stiefel.experiments.errors import ExperimentError, require_memory
from gen_stiefel.experiments.settings import Settings

_VGG_WIDTHS = (64, 128, 256, 512, 512)
_VGG_CONVS = {11: (1, 1, 2, 2, 2), 13: (2, 2, 2, 2, 2), 16: (2, 2, 3, 3, 3), 19: (2, 2, 4, 4, 4)}

_BatchNorm = nn.BatchNorm1d | nn.BatchNorm2d


def build_network(settings: Settings, channels: int, classes: int) -> nn.Module:
    """The unconstrained network that `settings` names, for images of `channels` channels."""
    settings = settings.resolved()
    build = partial(_architecture(settings), channels, classes, settings.dropout)
    with torch.device("meta"):
        size = sum(parameter.numel() for parameter in build().parameters())
    # A weight, its gradient and its momentum, in float32.
    require_memory(12 * size, f"Training {settings.network}, with {size:,} parameters,")
    network = build()
    for module in network.modules():
        if isinstance(module, _BatchNorm):
            module.momentum = settings.bn_momentum
        elif isinstance(module, nn.Conv2d) and settings.network != "small":
            nn.init.kaiming_normal_(module.weight, nonlinearity="relu")
    return network


def activation_bytes(network: nn.Module, shape: tuple[int, ...]) -> int:
    """The memory that a forward pass on an input of `shape` keeps for the backward pass."""
    state = {name: value.to("meta") for name, value in network.state_dict(keep_vars=True).items()}
    kept: set[Tensor] = set()
    with torch.autograd.graph.saved_tensors_hooks(kept.add, lambda packed: packed):
        torch.func.functional_call(network, state, torch.empty(shape, device="meta"))
    return sum(tensor.nbytes for tensor in kept)


def _architecture(settings: Settings) -> Callable[..., nn.Module]:
    name = settings.network
    if settings.width:  # only the small network has one
        return partial(_small, settings.width)
    if match := re.fullmatch(r"vgg-(11|13|16|19)(-cho)?", name):
        return partial(_vgg, int(match[1]), bool(match[2]))
    if match := re.fullmatch(r"wrn-(\d{1,4})-([1-9]\d{0,3})", name):
        blocks, remainder = divmod(int(match[1]) - 4, 6)
        if blocks > 0 and not remainder:
            return partial(_wide_resnet, blocks, int(match[2]))
    raise ExperimentError(
        f"Unknown network {name!r}. Choose small; wrn-D-K, with D = 10, 16, 22, ...; "
        "or vgg-D or vgg-D-cho, with D = 11, 13, 16 or 19."
    )


def _conv(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)


def _activation(channels: int) -> list[nn.Module]:
    return [nn.BatchNorm2d(channels), nn.ReLU(inplace=True)]


def _average() -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten()]


def _small(width: int, channels: int, classes: int, dropout: float) -> nn.Module:
    """Three stages of two convolutions. Pooling after the first of each halves the work."""
    layers: list[nn.Module] = []
    for outputs in (width, 2 * width, 4 * width):
        layers += [_conv(channels, outputs), nn.MaxPool2d(2), *_activation(outputs)]
        layers += [_conv(outputs, outputs), *_activation(outputs), nn.Dropout(dropout)]
        channels = outputs
    return nn.Sequential(*layers, *_average(), nn.Linear(channels, classes))


class _WideBlock(nn.Module):
    """The pre-activation block of Zagoruyko and Komodakis (2016)."""

    def __init__(self, inputs: int, outputs: int, stride: int, dropout: float) -> None:
        super().__init__()
        self.activation = nn.Sequential(*_activation(inputs))
        self.residual = nn.Sequential(
            _conv(inputs, outputs, stride=stride),
            *_activation(outputs),
            nn.Dropout(dropout),
            _conv(outputs, outputs),
        )
        self.shortcut = _conv(inputs, outputs, 1, stride) if inputs != outputs else None

    def forward(self, x: Tensor) -> Tensor:
        activated = self.activation(x)
        residual: Tensor = self.residual(activated)
        return residual.add(x if self.shortcut is None else self.shortcut(activated))


def _wide_resnet(blocks: int, k: int, channels: int, classes: int, dropout: float) -> nn.Module:
    layers: list[nn.Module] = [_conv(channels, 16)]
    channels = 16
    for outputs, stride in ((16 * k, 1), (32 * k, 2), (64 * k, 2)):
        layers.append(_WideBlock(channels, outputs, stride, dropout))
        layers += [_WideBlock(outputs, outputs, 1, dropout) for _ in range(blocks - 1)]
        channels = outputs
    return nn.Sequential(*layers, *_activation(channels), *_average(), nn.Linear(channels, classes))


def _vgg(depth: int, cho: bool, channels: int, classes: int, dropout: float) -> nn.Module:
    """VGG as Li et al. (2020) use it, or as Cho and Lee (2017) do: a narrow head, no BN scales."""
    layers: list[nn.Module] = []
    for outputs, convs in zip(_VGG_WIDTHS, _VGG_CONVS[depth], strict=True):
        for _ in range(convs):
            layers += [_conv(channels, outputs), *_activation(outputs)]
            channels = outputs
        # Rounding up lets images smaller than 32×32 through all five stages.
        layers += [nn.MaxPool2d(2, ceil_mode=True), nn.Dropout(dropout)]
    layers += _average()
    for _ in range(2):
        if cho:
            layers += [nn.Linear(512, 512, bias=False), nn.BatchNorm1d(512), nn.ReLU(inplace=True)]
        else:
            layers += [nn.Linear(channels, 4096), nn.ReLU(inplace=True)]
            channels = 4096
    for layer in layers:
        if cho and isinstance(layer, _BatchNorm):
            del layer.weight
            layer.register_buffer("weight", torch.ones(layer.num_features))
    return nn.Sequential(*layers, nn.Linear(channels, classes))
