"""The options of a group: their valid ranges, and the tensors that carry its rates."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

type Group = dict[str, Any]
DEFAULT_Q, DEFAULT_CLIP = 0.5, 0.1

_Rule = tuple[Callable[[Any], bool], str]
_NOT_NEGATIVE: _Rule = (lambda value: 0 <= value < math.inf, "finite and not negative")
_LIMIT: _Rule = (lambda value: value is None or value > 0, "positive, or None for no limit")

_RULES: dict[str, _Rule] = {
    "lr": (_NOT_NEGATIVE[0], "a learning rate that is finite and not negative"),
    "momentum": (lambda value: 0 <= value < 1, "in [0, 1)"),
    "momentum_dtype": (lambda value: value in (None, torch.bfloat16), "None or torch.bfloat16"),
    "betas": (lambda pair: len(pair) == 2 and all(0 <= b < 1 for b in pair), "a pair in [0, 1)"),
    "gain_scale": _NOT_NEGATIVE,
    "eps": _NOT_NEGATIVE,
    "weight_decay": _NOT_NEGATIVE,
    "q": _LIMIT,
    "clip": _LIMIT,
    "iterations": (
        lambda value: value is None or (isinstance(value, int) and value >= 0),
        "a whole number that is not negative, or None for the closed form",
    ),
    "gradient": (lambda value: value in ("riemannian", "euclidean"), "'riemannian' or 'euclidean'"),
    "penalty": _NOT_NEGATIVE,
    "penalty_power": (lambda value: 1 <= value < math.inf, "at least 1"),
}


def check_option(option: str, value: Any, *, called: str | None = None) -> None:
    is_valid, expectation = _RULES[option]
    if not is_valid(value):
        raise ValueError(f"{called or option} must be {expectation}, not {value!r}")


def check_options(options: Mapping[str, Any]) -> None:
    for option in _RULES.keys() & options.keys():
        check_option(option, options[option])
    if options.get("nesterov") and not options["momentum"]:
        raise ValueError("nesterov needs a momentum above 0")


class RateTensors:
    """Numbers at fixed addresses, from which a graph reads whatever a scheduler last set."""

    def __init__(self, like: Tensor, count: int) -> None:
        self.tensors = [like.real.new_zeros(()) for _ in range(count)]
        self._last: list[Tensor | float | None] = [None] * count

    def fill_(self, *values: Tensor | float) -> None:
        for tensor, value, last in zip(self.tensors, values, self._last, strict=True):
            if isinstance(value, Tensor):
                tensor.fill_(value.reshape(()))
            elif isinstance(last, Tensor) or value != last:
                tensor.fill_(value)
        self._last = list(values)
