"""What a run computes (`Settings`) and how it is executed (`Runtime`). Both are the CLI's flags."""

import hashlib
import json
import math
import re
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
import tyro

from gen_stiefel.experiments.data import NAMED_SETS, Dataset, Fit, load_dataset
from gen_stiefel.experiments.errors import ExperimentError
from gen_stiefel.experiments.methods import DEFAULT_METHOD, METHOD_SETTINGS, METHODS
from gen_stiefel.experiments.world import World

Precision = Literal["fp32", "bf16", "fp16"]

_MINIMUM = {
    "width": 1,
    "image_size": 8,
    "epochs": 1,
    "batch_size": 2,
    "train_size": 2,
    "validation_size": 1,
    "overlap_power": 1,
}
_OWN_IMAGES = {"image_size": 32, "train_split": None, "test_split": None}
_BELOW_ONE = {"momentum", "manifold_momentum", "dropout", "bn_momentum", "search_fraction"}


@dataclass(frozen=True)
class Settings:
    """Everything that decides a run's result. None leaves the choice to the method or the data."""

    data: str = "digits"
    """digits, cifar10, cifar100, svhn, svhn-extra, tiny-imagenet, or the path of a folder or
    archive of images in class folders."""
    network: str = "small"
    """small, wrn-D-K, vgg-D or vgg-D-cho."""
    method: Annotated[str, tyro.conf.arg(metavar="{" + ",".join(METHODS) + "}")] = DEFAULT_METHOD
    """How the kernels are constrained and trained."""
    epochs: int = 30
    """Length of the run. The schedule and the search scale with it."""
    seed: int = 0
    """Decides the first weights, the batches and dropout, never the splits."""
    batch_size: int = 128
    """Images a step, over all processes."""
    schedule: Literal["step", "step-svhn", "cosine"] = "step"
    """step: × 0.2 at 30, 60 and 80% of the run. step-svhn: × 0.1 at 37.5 and 75%."""
    precision: Precision = "fp32"
    """bf16 and fp16 are mixed precision: weights and optimizer steps stay in float32."""

    lr: float | None = None
    """Rate of the constrained kernels; with sgd, of every parameter."""
    euclidean_lr: float | None = None
    """Rate of the unconstrained parameters, which take Nesterov SGD."""
    momentum: float = 0.9
    """Momentum of the unconstrained parameters."""
    manifold_momentum: float | None = None
    """Momentum, or Adam's β₁, of the constrained kernels."""
    weight_decay: float = 5e-4
    """With sgd, on everything; otherwise on unconstrained weights only."""
    kernel_decay: float | None = None
    """With muon, the kernels' decoupled weight decay."""
    iterations: int | None = None
    """Fixed-point iterations of the Cayley step. None is the closed form."""
    gradient: Literal["riemannian", "euclidean"] | None = None
    """euclidean leaves out S⁻¹, as the paper prints it."""
    overlap: Literal["dense", "kronecker", "diagonal"] | None = None
    """Form of the learned overlap S."""
    overlap_lr: float | None = None
    """Adam's rate on the overlap's factors."""
    search_fraction: float | None = None
    """Share of the run in which the overlap moves and the kernels only follow."""
    overlap_penalty: float | None = None
    """Strength of the regulariser ‖S − I‖^power."""
    overlap_power: float | None = None
    """That regulariser's power."""
    orthogonality_penalty: float | None = None
    """Strength of the penalty on Grassmann layers."""

    width: int | None = None
    """Channels in the small network's first stage (32)."""
    dropout: float | None = None
    """Inside each WRN block (0.3), or after each pooling stage of the other networks (0)."""
    bn_momentum: float = 0.1
    """Batch normalisation's momentum, in torch's convention."""

    train_split: str | None = None
    """The folder, inside your own images, whose subfolders are the classes (`.` is the top), or a
    path with * for the class, such as '*/train'."""
    test_split: str | None = None
    """The same for the test images. Name the training split to test on a fifth of it."""
    train_size: int | None = None
    """Train on this many images only."""
    validation_size: int | None = None
    """Hold this many training images out, and evaluate on them in place of the test set."""
    image_size: int | None = None
    """Side to which your own images are scaled (32)."""
    fit: Fit = "crop"
    """How your own images become square: crop keeps the centre, and pad keeps everything."""
    augment: Literal["none", "crop", "crop-flip"] | None = None
    """none for digits and SVHN, otherwise crop-flip."""
    standardize: bool = True
    """Give each channel zero mean and unit deviation, rather than the range 0 to 1."""

    def resolved(self) -> Settings:
        """These settings, checked, with every open choice made: the form a run folder stores."""
        if self.method not in METHODS:
            raise ExperimentError(f"Unknown method {self.method!r}. Choose {', '.join(METHODS)}.")
        named = NAMED_SETS.get(self.data)
        defaults: dict[str, Any] = {
            **METHODS[self.method].defaults,
            **({"width": 32} if self.network == "small" else {}),
            **({} if named else _OWN_IMAGES),
            "dropout": 0.3 if self.network.startswith("wrn") else 0.0,
            "augment": "none" if named and named.shows_digits else "crop-flip",
        }
        given = {name: value for name, value in asdict(self).items() if value is not None}
        if named and self.fit != "crop":
            raise ExperimentError(f"--fit does not apply to --data {self.data}.")
        owners = dict.fromkeys(METHOD_SETTINGS, "method") | dict.fromkeys(_OWN_IMAGES, "data")
        for name, owner in (owners | {"width": "network"}).items():
            if name in given and name not in defaults:
                raise ExperimentError(f"{flag(name)} does not apply to --{owner} {given[owner]}.")
        for name, value in given.items():
            _check_range(name, value)
        if not named:
            given["data"] = str(Path(self.data).expanduser().resolve())
        return replace(self, **(defaults | given))

    def images(self, data_dir: Path = Path("data")) -> Dataset:
        """The images that these resolved settings train and evaluate on."""
        splits = self.train_split, self.test_split
        whole = load_dataset(self.data, data_dir, self.image_size, *splits, self.fit)
        return whole.select(self.train_size, self.validation_size)

    @property
    def data_name(self) -> str:
        """The data set's name, without the folders above it."""
        return Path(self.data).name

    def folder_name(self) -> str:
        """A readable name that differs whenever the settings do."""
        settings = self.resolved()
        chosen = {
            name: float(value) if isinstance(value, int) else value  # so that 1 and 1.0 agree
            for name, value in asdict(settings).items()
            if value is not None and (name, value) != ("fit", "crop")  # as before it was a choice
        }
        digest = hashlib.sha256(json.dumps(chosen, sort_keys=True).encode()).hexdigest()[:8]
        parts = settings.data_name.split(".")[0][:40], self.network, self.method, f"seed{self.seed}"
        return re.sub(r"[^\w-]+", "-", "_".join([*parts, digest]))


@dataclass(frozen=True)
class Runtime:
    """How a run is executed. It may change when the run resumes."""

    device: str = "auto"
    """auto, cpu, cuda, cuda:1 and so on. auto takes a CUDA GPU if there is one."""
    compile: bool = False
    """Compile the network with torch.compile."""
    threads: int | None = None
    """CPU threads. None leaves torch's choice."""
    eval_every: int = 1
    """Evaluate every this many epochs, and after the last. 0 is after the last only."""
    data_dir: Path = Path("data")
    """Where downloaded data sets are kept."""

    def __post_init__(self) -> None:
        _check_range("eval_every", self.eval_every)
        if self.threads is not None and self.threads < 1:
            raise ExperimentError(f"--threads must be at least 1, not {self.threads}.")

    def join(self) -> World:
        """Take the threads and the device and, under torchrun, join the other processes."""
        if self.threads:
            torch.set_num_threads(self.threads)
        return World.join(self.device)


def flag(name: str) -> str:
    """The command-line spelling of a setting."""
    return "--" + name.replace("_", "-")


def _check_range(name: str, value: object) -> None:
    if not isinstance(value, int | float):
        return
    low, high = _MINIMUM.get(name, 0), 1 if name in _BELOW_ONE else math.inf
    if not low <= value < high:
        limit = "finite" if high == math.inf else f"below {high}"
        raise ExperimentError(f"{flag(name)} must be at least {low} and {limit}, not {value}.")
