"""What a step's products would cost a GPU, counted on any machine: python -m benchmarks.price

A product's operations count once in bfloat16, twice in TF32 and 12 times in float32, which is about
how a recent GPU takes them. Prices are in units of p²n, for a p×n weight.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import gen_stiefel as gs
from gen_stiefel.backend import precision
from gen_stiefel.backend.device import as_accelerator

COSTS = {"bfloat16": 1, "TF32": 2, "float32": 12}
SHAPES = [(640, 5760), (768, 768), (768, 3072), (64, 576), (512, 640), (2048, 512)]
STEPS: dict[str, tuple[Callable[..., Any], dict[str, Any] | None]] = {
    "torch Muon": (torch.optim.Muon, None),
    "GrassmannMuon": (gs.optim.GrassmannMuon, {"manifold": "sphere"}),
    "CayleyMuon": (gs.optim.CayleyMuon, {}),
    "CayleyMuon, kept": (gs.optim.CayleyMuon, {"init": "keep"}),
    "CayleySGD": (gs.optim.CayleySGD, {}),
}
_aten = torch.ops.aten
_PRODUCTS = {_aten.mm, _aten.bmm, _aten.addmm, _aten.addmm_, _aten.baddbmm, _aten.baddbmm_}


class Products(TorchDispatchMode):
    """Counts the floating-point operations of matrix products, by their precision."""

    def __init__(self) -> None:
        super().__init__()
        self.flops: Counter[str] = Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket in _PRODUCTS:
            left, right = args[-2:]
            kind = "TF32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "float32"
            kind = "bfloat16" if left.dtype == torch.bfloat16 else kind
            self.flops[kind] += 2 * left.numel() * right.shape[-1]
            if kind == "bfloat16":  # which a processor may take minutes to emulate
                product = func(*(tensor.float() for tensor in args), **(kwargs or {}))
                in_place = func.overloadpacket.__name__.endswith("_")
                return args[0].copy_(product) if in_place else product.bfloat16()
        return func(*args, **(kwargs or {}))


def flops(step: str, shape: tuple[int, int]) -> dict[str, float]:
    """Count a step after the first, with TF32 allowed, in units of p²n."""
    make, options = STEPS[step]
    layer = torch.nn.Linear(shape[1], shape[0], bias=False)
    if options is not None:
        gs.constrain(layer, weights="weight", **options)
    optimizer, layer.weight.grad = make(layer.parameters()), torch.randn(shape)
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        with (
            as_accelerator(),
            mock.patch.object(precision, "has_fast_bfloat16", return_value=True),
        ):
            for _ in range(2):
                with Products() as products:
                    optimizer.step()
    finally:
        torch.set_float32_matmul_precision(before)
    return {kind: products.flops[kind] / (min(shape) ** 2 * max(shape)) for kind in COSTS}


def price(step: str, shape: tuple[int, int]) -> float:
    return sum(COSTS[kind] * count for kind, count in flops(step, shape).items())


if __name__ == "__main__":
    print("| A step on |", " | ".join(f"{p}×{n}" for p, n in SHAPES), "|")
    print("|---|" + "--:|" * len(SHAPES))
    for name in STEPS:
        print(f"| {name} |", " | ".join(f"{price(name, shape):.0f}" for shape in SHAPES), "|")
