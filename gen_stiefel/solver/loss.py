"""Calling the user's functions, and checking what they return."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from gen_stiefel.backend.precision import convert_like, full_precision
from gen_stiefel.solver.points import Point

type Function = Callable[..., Any]


class Loss:
    """The value and the Euclidean gradients, where the user's points now are."""

    def __init__(
        self,
        function: Function,
        arguments: Sequence[Tensor],
        points: Sequence[Point],
        gradient: Function | bool | None,
    ) -> None:
        self._function, self._arguments, self._gradient = function, arguments, gradient
        self.points, self.is_by_hand, self.evaluations = points, bool(gradient), 0
        self._tensors = [point.tensor for point in points]

    def __call__(self) -> tuple[float, list[Tensor]]:
        self.evaluations += 1
        if not self.is_by_hand:
            return self._by_autograd()
        result = self._function(*self._arguments)
        if callable(self._gradient):
            result = result, self._gradient(*self._arguments)
        elif not (isinstance(result, tuple) and len(result) == 2):
            raise TypeError("with gradient=True, the loss must return (value, gradient)")
        return float(result[0]), like_points(result[1], self.points, "the gradient")

    @contextmanager
    def prepared(self) -> Iterator[None]:
        """Let the points require gradients only if autograd is to find them. Suspend TF32."""
        changed = [x for x in self._tensors if x.requires_grad == self.is_by_hand]
        try:
            for x in changed:
                x.requires_grad_(not self.is_by_hand)
            with full_precision(self._tensors[0].device):
                yield
        finally:
            for x in changed:
                x.requires_grad_(self.is_by_hand)

    def _by_autograd(self) -> tuple[float, list[Tensor]]:
        with torch.enable_grad():
            value = self._function(*self._arguments)
        if not isinstance(value, Tensor):
            raise TypeError(f"the loss must return a tensor, not {type(value).__name__}")
        if value.numel() != 1 or value.is_complex():
            raise ValueError(
                f"the loss must be one real number, but it is {value.dtype} with shape "
                f"{tuple(value.shape)}"
            )
        gradients: Sequence[Any] = [None] * len(self.points)
        if value.requires_grad:
            gradients = torch.autograd.grad(value, self._tensors, allow_unused=True)
        for point, gradient in zip(self.points, gradients, strict=True):
            if gradient is None:
                raise ValueError(
                    f"the loss does not depend on {point.name}: compute it from that tensor with "
                    "torch, and with no detach, item or NumPy on the way, or pass its `gradient`"
                )
        return value.item(), [g.to_dense() for g in gradients]


def like_points(results: Any, points: Sequence[Point], source: str) -> list[Tensor]:
    """Take a tensor or an array for each moving point, in that point's dtype and device."""
    if not isinstance(results, list | tuple):
        results = [results]
    if len(results) != len(points):
        raise ValueError(f"{source} gave {len(results)} results for {len(points)} moving points")
    tensors = []
    for result, (name, x, _) in zip(results, points, strict=True):
        tensor = torch.as_tensor(result)
        if tensor.shape != x.shape:
            raise ValueError(
                f"{source} gave shape {tuple(tensor.shape)} for {name}, which has shape "
                f"{tuple(x.shape)}"
            )
        is_alike = tensor.dtype == x.dtype and tensor.device == x.device
        tensors.append(tensor if is_alike else convert_like(tensor, x))
    return tensors
