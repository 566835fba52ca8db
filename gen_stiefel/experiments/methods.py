"""The training methods: for each, its manifold, its optimizer and the settings it takes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from torch.optim import Optimizer

from gen_stiefel.experiments.baseline import KernelMuon
from gen_stiefel.optim import (
    CayleyAdam,
    CayleyMuon,
    CayleySGD,
    GrassmannAdam,
    GrassmannMuon,
    GrassmannSGD,
)

from geoopt.optim import RiemannianAdam, RiemannianSGD

DEFAULT_METHOD = "cayley-muon"


@dataclass(frozen=True)
class Method:
    """`defaults` holds every method-specific setting that applies; the others are refused."""

    manifold: Literal["stiefel", "grassmann"] | None
    optimizer: Callable[..., Optimizer] | None
    defaults: Mapping[str, Any]
    takes_every_kernel: bool = False  # and not only those with enough inputs, as in the papers


_RATES = {"lr": 0.1, "euclidean_lr": 0.01, "manifold_momentum": 0.9}
_CAYLEY = _RATES | {"iterations": None}
_LEARNED = _CAYLEY | {"gradient": "riemannian", "overlap_penalty": 0.0, "overlap_power": 2.0}
_SEARCH = _LEARNED | {"overlap": "dense", "overlap_lr": 5e-5, "search_fraction": 0.1}
# No paper has the joint method, so its defaults are those that won on CIFAR-10's validation split.
_JOINT = _LEARNED | {"overlap": "kronecker", "overlap_lr": 3e-3, "overlap_penalty": 1e-4}
_JOINT |= {"lr": 0.3, "euclidean_lr": 0.05}
_GRASSMANN = _RATES | {"lr": 0.2, "orthogonality_penalty": 0.1}
_SPECTRAL = {"lr": 0.06, "euclidean_lr": 0.05, "manifold_momentum": 0.8}
_SPECTRAL_JOINT = _SPECTRAL | {"overlap": "kronecker", "overlap_lr": 1e-3}
_SPECTRAL_JOINT |= {"overlap_penalty": 1e-4, "overlap_power": 2.0}

METHODS = {
    "sgd": Method(None, None, {"lr": 0.1}),
    "muon": Method(None, KernelMuon, _SPECTRAL | {"lr": 0.03, "kernel_decay": 0.2}),
    "cayley-muon": Method("stiefel", CayleyMuon, _SPECTRAL, True),
    "cayley-muon-joint": Method("stiefel", CayleyMuon, _SPECTRAL_JOINT, True),
    "muon-g": Method("grassmann", GrassmannMuon, _SPECTRAL | {"orthogonality_penalty": 0.0}, True),
    "cayley-sgd": Method("stiefel", CayleySGD, _CAYLEY),
    "cayley-sgd-search": Method("stiefel", CayleySGD, _SEARCH),
    "cayley-sgd-joint": Method("stiefel", CayleySGD, _JOINT),
    "cayley-adam": Method("stiefel", CayleyAdam, _CAYLEY),
    "cayley-adam-search": Method("stiefel", CayleyAdam, _SEARCH),
    "cayley-adam-joint": Method("stiefel", CayleyAdam, _JOINT | {"lr": 1.6}),
    "sgd-g": Method("grassmann", GrassmannSGD, _GRASSMANN),
    "adam-g": Method("grassmann", GrassmannAdam, _GRASSMANN | {"lr": 0.05}),
    "geoopt-sgd": Method("stiefel", RiemannianSGD, _RATES),
    "geoopt-adam": Method("stiefel", RiemannianAdam, _RATES),
    "geoopt-sgd-g": Method("grassmann", RiemannianSGD, _GRASSMANN),
    "geoopt-adam-g": Method("grassmann", RiemannianAdam, _GRASSMANN | {"lr": 0.05}),
}

METHOD_SETTINGS = sorted({name for method in METHODS.values() for name in method.defaults})
