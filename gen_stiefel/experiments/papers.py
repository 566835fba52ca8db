"""The two papers' protocols and published figures, and smaller versions of the protocols."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from gen_stiefel.experiments.errors import ExperimentError
from gen_stiefel.experiments.settings import Precision, Settings

Cell = tuple[str, str, str]
"""Data, network and method."""

STIEFEL_METHODS = ("cayley-sgd", "cayley-sgd-search", "cayley-adam", "cayley-adam-search")
BATCH_NORM_METHODS = ("sgd", "sgd-g", "adam-g")

# Spelled out, here and below, so that a change to the command's defaults changes no protocol.
_BOTH: dict[str, Any] = {"batch_size": 128, "momentum": 0.9, "weight_decay": 5e-4}


def stiefel_protocol(data: str, network: str, method: str) -> Settings:
    """The generalized Stiefel paper's settings, with the gradient as it is printed there."""
    settings = Settings(
        data,
        network,
        method,
        epochs=200,
        schedule="step",
        lr=0.1,
        euclidean_lr=0.01,
        iterations=5,
        standardize=data != "svhn",
        **_BOTH,
    )
    if method.endswith("search"):
        return replace(settings, overlap_lr=5e-5, search_fraction=0.1, gradient="euclidean")
    return settings


def batch_norm_protocol(data: str, network: str, method: str) -> Settings:
    """The batch-norm paper's settings."""
    svhn = data == "svhn-extra"
    lr = {"sgd": (0.1, 0.01), "sgd-g": (0.2, 0.02), "adam-g": (0.05, 0.005)}[method][svhn]
    settings = Settings(
        data, network, method, epochs=200, schedule="step", lr=lr, bn_momentum=0.01, **_BOTH
    )
    if method != "sgd":
        settings = replace(
            settings, euclidean_lr=0.001 if svhn else 0.01, orthogonality_penalty=0.1
        )
    if svhn:
        return replace(settings, epochs=160, schedule="step-svhn", dropout=0.4, standardize=False)
    return settings


@dataclass(frozen=True)
class Scale:
    """How to shrink a paper's grid. Without these flags it runs as published."""

    reduced: bool = False
    """Suit a CPU: the small network, 10 epochs, and 5,000 images of a downloaded set."""
    data: str | None = None
    """Use this data set or path in every run."""
    network: str | None = None
    """Use this network in every run."""
    epochs: int | None = None
    """Length of each run."""
    train_size: int | None = None
    """Train on this many images only."""
    seeds: int | None = None
    """Runs of each cell, if not as many as the paper has."""
    precision: Precision = "fp32"
    """bf16 and fp16 are mixed precision."""

    def cell(self, data: str, network: str, method: str) -> Cell:
        """The cell that stands in for one of the paper's."""
        return self.data or data, self.network or ("small" if self.reduced else network), method

    def apply(self, cells: Iterable[Settings], seeds: int) -> Iterator[Settings]:
        """Each cell at this scale. Every cell has its first seed before any has its second."""
        if self.seeds is not None and self.seeds < 1:
            raise ExperimentError(f"--seeds must be at least 1, not {self.seeds}.")
        changes: dict[str, Any] = {"precision": self.precision}
        if self.reduced:  # with the paper's momentum, batch statistics would trail so short a run
            changes |= {"epochs": 10, "bn_momentum": 0.1}
            changes |= {} if self.data else {"train_size": 5000}
        for name in ("epochs", "train_size"):
            if (value := getattr(self, name)) is not None:
                changes[name] = value
        for seed, cell in product(range(self.seeds or seeds), cells):
            yield replace(cell, seed=seed, **changes)


def _cells(
    data: Sequence[str], methods: Sequence[str], rows: dict[str, Sequence[Any]]
) -> dict[Cell, Any]:
    return {
        (name, network, method): value
        for network, values in rows.items()
        for (name, method), value in zip(product(data, methods), values, strict=True)
    }


# fmt: off
STIEFEL_ERRORS: dict[Cell, str] = _cells(
    ["cifar10", "cifar100", "svhn", "tiny-imagenet"], STIEFEL_METHODS, {
        "wrn-28-10": ["3.73 ± 0.17",  "3.34 ± 0.06",  "3.62 ± 0.07",  "3.61 ± 0.11",
                      "18.35 ± 0.22", "17.33 ± 0.10", "18.3 ± 0.16",  "18.1 ± 0.21",
                      "3.41 ± 0.06",  "2.97 ± 0.01",  "2.84 ± 0.13",  "2.63 ± 0.11",
                      "47.09 ± 0.33", "44.99 ± 0.52", "45.79 ± 0.17", "44.66 ± 0.15"],
        "vgg-16":    ["5.81 ± 0.19",  "5.78 ± 0.24",  "5.97 ± 0.17",  "5.95 ± 0.15",
                      "25.70 ± 0.25", "23.95 ± 0.38", "25.53 ± 0.33", "25.45 ± 0.23",
                      "3.78 ± 0.10",  "3.74 ± 0.10",  "3.44 ± 0.11",  "3.41 ± 0.04",
                      "60.98 ± 0.35", "57.34 ± 0.29", "57.93 ± 0.11", "56.72 ± 0.81"],
    },
)
"""Table 1 of the generalized Stiefel paper: test error in %, over three runs."""

STIEFEL_TIMES: dict[Cell, tuple[int, int | None, float]] = _cells(
    ["cifar10", "cifar100", "svhn", "tiny-imagenet"], STIEFEL_METHODS, {
        "wrn-28-10": [
            (237, None, 13.17), (237, 516, 14.72),  (240, None, 13.33), (240, 516, 14.78),
            (237, None, 13.17), (237, 516, 14.72),  (240, None, 13.33), (240, 516, 14.78),
            (344, None, 19.12), (344, 735, 20.45),  (350, None, 19.45), (350, 735, 20.65),
            (479, None, 26.62), (479, 1030, 29.67), (488, None, 27.12), (488, 1030, 30.12),
        ],
        "vgg-16": [
            (87, None, 4.83),   (87, 193, 5.42),    (88, None, 4.89),   (88, 193, 5.47),
            (87, None, 4.83),   (87, 193, 5.42),    (88, None, 4.89),   (88, 193, 5.47),
            (129, None, 7.17),  (129, 286, 8.04),   (131, None, 7.28),  (131, 286, 8.14),
            (161, None, 8.94),  (161, 346, 9.97),   (163, None, 9.05),  (163, 346, 10.07),
        ],
    },
)
"""Its Table 2: seconds a Cayley epoch, seconds a search epoch, and hours in all, on an RTX 3080.
The paper misprints one 286 as 186."""

BATCH_NORM_ERRORS: dict[Cell, float] = _cells(
    ["cifar10", "cifar100"], BATCH_NORM_METHODS, {
        "vgg-11-cho": [7.43, 7.14, 7.59, 29.25, 28.02, 28.05],
        "vgg-13-cho": [5.88, 5.87, 6.05, 26.17, 25.29, 24.89],
        "vgg-16-cho": [6.32, 5.88, 5.98, 26.84, 25.64, 25.29],
        "vgg-19-cho": [6.49, 5.92, 6.02, 27.62, 25.79, 25.59],
        "wrn-52-1":   [6.23, 6.56, 6.58, 27.44, 28.13, 28.16],
        "wrn-16-4":   [4.96, 5.35, 5.28, 23.41, 24.51, 24.24],
        "wrn-28-10":  [3.89, 3.85, 3.78, 18.66, 18.19, 18.30],
        "wrn-40-10":  [3.72, 3.72, 3.80, 18.39, 18.04, 17.85],
    },
) | _cells(
    ["svhn-extra"], BATCH_NORM_METHODS, {
        "vgg-11-cho": [2.11, 2.10, 2.14],
        "vgg-13-cho": [1.78, 1.74, 1.72],
        "vgg-16-cho": [1.85, 1.76, 1.76],
        "vgg-19-cho": [1.94, 1.81, 1.77],
        "wrn-52-1":   [1.68, 1.72, 1.67],
        "wrn-16-4":   [1.64, 1.67, 1.61],
        "wrn-16-8":   [1.60, 1.69, 1.68],
        "wrn-22-8":   [1.64, 1.63, 1.55],
    },
)
"""Tables 1 and 2 of the batch-norm paper: test error in %, the median of five runs."""
# fmt: on

BATCH_NORM_BEST: dict[Cell, float] = {
    ("cifar10", "wrn-40-10", "sgd-g"): 3.49,
    ("cifar100", "wrn-40-10", "adam-g"): 17.59,
    ("svhn-extra", "wrn-22-8", "adam-g"): 1.49,
}
"""The paper's own row of its Table 3: the best of five runs."""
