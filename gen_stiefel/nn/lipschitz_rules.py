"""What each of torch's operations can do to the distance between two inputs.

A rule takes an operation's arguments, and bounds the Lipschitz constant of its result.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from gen_stiefel.backend.precision import widen
from gen_stiefel.nn.operator_norms import convolution_norm, matrix_norm

aten: Any = torch.ops.aten
Sizes = Sequence[int]


class NoBound(Exception):
    """An operation's arguments are beyond its rule. The message says how."""


@dataclass(frozen=True)
class Varying:
    """A tensor that depends on the model's input, with a Lipschitz constant of at most `bound`."""

    shape: torch.Size
    bound: float
    wrapped: Varying | None = None  # the tensor that this one is a circular padding of


def _of_first(gain: Callable[..., float]) -> Callable[..., float]:
    """Make a rule of the Lipschitz constant in a first argument, the others being constants."""

    def rule(x: Any, *others: Any, **options: Any) -> float:
        if any(isinstance(other, Varying) for other in (*others, *options.values())):
            raise NoBound("only its first argument may depend on the input")
        return float(x.bound * gain(x, *others, **options))

    return rule


def _slope(steepest: float) -> Callable[..., float]:
    return _of_first(lambda *_, **__: steepest)


def _largest(values: Any) -> float:
    return float(values.abs().max() if isinstance(values, Tensor) else abs(values))


def _bound(x: Any) -> float:
    return x.bound if isinstance(x, Varying) else 0.0


def _broadcast(*operands: Any) -> list[float]:
    """Return the bound of each operand, once it is repeated to their common shape."""
    size = torch.broadcast_shapes(*(getattr(x, "shape", ()) for x in operands)).numel()
    return [_bound(x) and x.bound * math.sqrt(size / x.shape.numel()) for x in operands]


def _add(a: Any, b: Any, alpha: float = 1) -> float:
    first, second = _broadcast(a, b)
    return first + abs(alpha) * second


def _constant_of(a: Any, b: Any) -> Any:
    if isinstance(a, Varying) and isinstance(b, Varying):
        raise NoBound("both of its factors depend on the input, so its slope has no limit")
    return b if isinstance(a, Varying) else a


def _multiply(a: Any, b: Any) -> float:
    return _largest(_constant_of(a, b)) * sum(_broadcast(a, b))


def _divide(a: Any, b: Any) -> float:
    if isinstance(b, Varying):
        raise NoBound("its divisor depends on the input, so its slope has no limit")
    return _multiply(a, 1 / widen(b) if isinstance(b, Tensor) else 1 / b)


def _matrix_product(a: Any, b: Any) -> float:
    matrix = _constant_of(a, b)
    return matrix_norm(torch.atleast_2d(matrix)) * (_bound(a) + _bound(b))


def _add_matrix_product(base: Any, a: Any, b: Any, *, beta: float = 1, alpha: float = 1) -> float:
    varies = isinstance(a, Varying) or isinstance(b, Varying)
    product = Varying(torch.Size([a.shape[0], b.shape[1]]), _matrix_product(a, b) if varies else 0)
    return abs(beta) * _broadcast(base, product)[0] + abs(alpha) * product.bound


def _join(tensors: Sequence[Any], dim: int = 0) -> float:
    return math.hypot(*map(_bound, tensors))


def _expansion(x: Varying, size: Sizes, **options: Any) -> float:
    expanded = torch.empty(x.shape, device="meta").expand(size)
    return math.sqrt(expanded.numel() / x.shape.numel())


def _terms(x: Varying, dim: Sizes | None = None, *_: Any, **__: Any) -> int:
    """Count the entries that a reduction gathers into one."""
    return math.prod(x.shape[d] for d in dim) if dim and x.shape else x.shape.numel()


def _vector_norm(x: Varying, order: float = 2, *_: Any, **__: Any) -> float:
    if order < 2:
        raise NoBound(f"its order is {order}, and only those from 2 up are known")
    return 1.0


def _padding(x: Varying, pad: Sizes, mode: str = "constant", value: float | None = None) -> float:
    """Return the root of how often one entry can be repeated."""
    if mode == "constant":
        return 1.0
    repeats = 1
    for side, before, after in zip(reversed(x.shape), pad[::2], pad[1::2], strict=False):
        positions = torch.arange(side, dtype=torch.float64, device="cpu").view(1, 1, -1)
        repeats *= int(F.pad(positions, (before, after), mode).flatten().long().bincount().max())
    return math.sqrt(repeats)


def _each_axis(sizes: Sizes, count: int) -> list[int]:
    return [*sizes] * (count // len(sizes))


def _convolution(
    x: Varying,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> float:
    if isinstance(weight, Varying) or isinstance(bias, Varying):
        raise NoBound("its weight or bias depends on the input")
    count = weight.dim() - 2
    stride, padding, dilation = (_each_axis(s, count) for s in (stride, padding, dilation))
    sides = x.shape[2:]
    reach = [d * (k - 1) for d, k in zip(dilation, weight.shape[2:], strict=True)]
    if x.wrapped and not transposed and not any(padding) and x.wrapped.shape[:2] == x.shape[:2]:
        axes = list(zip(x.wrapped.shape[2:], sides, reach, stride, strict=True))
        # If no output is computed twice, the padding and this are part of one circular convolution.
        if all(side % s == 0 and padded - r <= side for side, padded, r, s in axes):
            periods = [side // s for side, _, _, s in axes]
            return x.wrapped.bound * convolution_norm(weight, stride, dilation, groups, periods)
    # Any other is part of a circular convolution, or of its adjoint, that is too large to wrap.
    if transposed:
        periods = [side + r + 1 for side, r in zip(sides, reach, strict=True)]
    else:
        periods = [
            -(-(side + 2 * p) // s) for side, p, s in zip(sides, padding, stride, strict=True)
        ]
    return x.bound * convolution_norm(weight, stride, dilation, groups, periods)


def _batch_norm(
    x: Varying,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    training: bool,
    momentum: float,
    eps: float,
    *_: Any,
) -> float:
    if training:
        raise NoBound("it normalises by the batch's own statistics. Call model.eval() first")
    return _largest((1 if weight is None else widen(weight)) / (widen(variance) + eps).sqrt())


def _windows(size: Sizes, stride: Sizes, dilation: Sizes = (1,)) -> int:
    """Bound how many of a pooling's windows hold any one pixel."""
    axes = zip(*(_each_axis(s, 2) for s in (size, stride or size, dilation)), strict=True)
    return math.prod(-(-k * math.gcd(s, d) // s) for k, s, d in axes)


def _max_pool(
    x: Varying, size: Sizes, stride: Sizes = (), padding: Any = 0, dilation: Sizes = (1,), *_: Any
) -> float:
    return math.sqrt(_windows(size, stride, dilation))


def _average_pool(
    x: Varying,
    size: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor: int | None = None,
) -> float:
    if not divisor and (ceil_mode or (any(padding) and not count_include_pad)):
        return math.sqrt(_windows(size, stride))  # a window at the border may hold one pixel
    pixels = math.prod(_each_axis(size, 2))
    return math.sqrt(_windows(size, stride) * pixels) / abs(divisor or pixels)


def _adaptive_average_pool(x: Varying, size: Sizes) -> float:
    eyes = (torch.eye(side, dtype=torch.float64, device="cpu") for side in x.shape[-2:])
    pooled = map(F.adaptive_avg_pool1d, eyes, size, strict=True)
    return math.prod(map(matrix_norm, pooled))


def _elu(x: Varying, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> float:
    if input_scale < 0:
        raise NoBound("its input scale is negative, so its slope has no limit")
    return abs(scale) * max(1, abs(alpha * input_scale))


# These move, drop or clip entries, and never repeat or stretch one.
_NONEXPANSIVE = (
    *(aten.view.default, aten._unsafe_view.default, aten.reshape.default, aten.alias.default),
    *(aten.clone.default, aten.detach.default, aten._to_copy.default),
    *(aten.t.default, aten.transpose.int, aten.permute.default, aten.flip.default),
    *(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims, aten.unsqueeze.default),
    *(aten.slice.Tensor, aten.select.int, aten.unbind.int, aten.roll.default),
    *(aten.split.Tensor, aten.split_with_sizes.default, aten.constant_pad_nd.default),
    *(aten.pixel_shuffle.default, aten.pixel_unshuffle.default, aten.channel_shuffle.default),
    *(aten.sort.default, aten.amax.default, aten.amin.default, aten.neg.default),
    *(aten.relu.default, aten.abs.default, aten.tanh.default, aten.hardtanh.default),
    *(aten.clamp.default, aten.clamp_min.default, aten.clamp_max.default),
)
RULES: dict[Any, Callable[..., float]] = {
    **dict.fromkeys(_NONEXPANSIVE, _slope(1)),
    aten.sigmoid.default: _slope(0.25),
    aten.gelu.default: _slope(1.13),
    aten.silu.default: _slope(1.1),
    aten._softmax.default: _slope(0.5),
    aten.leaky_relu.default: _of_first(lambda x, slope=0.01: max(1, abs(slope))),
    aten.prelu.default: _of_first(lambda x, slopes: max(1, _largest(slopes))),
    aten.elu.default: _of_first(_elu),
    aten.add.Tensor: _add,
    aten.sub.Tensor: _add,
    aten.rsub.Scalar: lambda a, b, alpha=1: _add(b, a, alpha),
    aten.mul.Tensor: _multiply,
    aten.div.Tensor: _divide,
    aten.maximum.default: lambda a, b: math.hypot(*_broadcast(a, b)),
    aten.minimum.default: lambda a, b: math.hypot(*_broadcast(a, b)),
    aten.cat.default: _join,
    aten.stack.default: _join,
    aten.expand.default: _of_first(_expansion),
    aten.pad.default: _of_first(_padding),
    **dict.fromkeys(
        (aten.sum.default, aten.sum.dim_IntList), _of_first(lambda *a, **k: _terms(*a, **k) ** 0.5)
    ),
    **dict.fromkeys(
        (aten.mean.default, aten.mean.dim), _of_first(lambda *a, **k: _terms(*a, **k) ** -0.5)
    ),
    aten.linalg_vector_norm.default: _of_first(_vector_norm),
    **dict.fromkeys((aten.mm.default, aten.mv.default, aten.bmm.default), _matrix_product),
    aten.addmm.default: _add_matrix_product,
    aten.convolution.default: _convolution,
    aten.batch_norm.default: _of_first(_batch_norm),
    aten.max_pool2d.default: _of_first(_max_pool),
    aten.avg_pool2d.default: _of_first(_average_pool),
    aten.adaptive_avg_pool2d.default: _of_first(_adaptive_average_pool),
}
