"""What is timed beside what. Each suite turns one input into a Case."""

import functools
from collections.abc import Callable
from typing import Any

import scipy.sparse
import torch
from torch import nn

import gen_stiefel as gs
from benchmarks import peers
from benchmarks.peers import LR, OVERLAP_LR
from benchmarks.timing import Case, Contender, captured
from benchmarks.training import beside_muon, training
from benchmarks.workloads import WRN_16_4, Workload, trainable, workloads

import geoopt

WRN, CNN = "WRN-28-10", "6-layer CNN"


def _ours(model: nn.Module, make: Callable[..., Any], lr: float = LR, **rates: float) -> Contender:
    optimizer = make(gs.param_groups(model, lr, **rates))
    # Under one gradient a small point soon converges, and short steps would flatter us.
    reverse = functools.partial(torch.foreach.neg_, [param.grad for param in trainable(model)])
    return Contender(optimizer.step, lambda: gs.constraint_error(model), reverse)


def _without_onednn(contender: Contender) -> Contender:
    def run() -> None:
        enabled, torch.backends.mkldnn.enabled = torch.backends.mkldnn.enabled, False
        contender.run()
        torch.backends.mkldnn.enabled = enabled

    return Contender(run, contender.error)


def _with_tf32(contender: Contender) -> Contender:
    def run() -> None:
        torch.set_float32_matmul_precision("high")
        contender.run()
        torch.set_float32_matmul_precision("highest")

    return Contender(run, contender.error)


def stiefel(workload: Workload, device: torch.device) -> Case:
    """One optimizer step at S = I."""
    model = functools.partial(workload.model, device)
    source = model()
    geoopt_adam = functools.partial(peers.geoopt_optimizer, adam=True)
    contenders = {
        "CayleySGD": _ours(model(), gs.optim.CayleySGD),
        "CayleyAdam": _ours(model(), gs.optim.CayleyAdam),
        "RiemannianSGD on ours": _ours(model(), peers.geoopt_optimizer),
        "RiemannianAdam on ours": _ours(model(), geoopt_adam),
        "POGO, SGD": peers.pogo_step(source),
        "POGO, Adam": peers.pogo_step(source, adam=True),
        "geoopt QR, SGD": peers.geoopt_stiefel(source, canonical=False),
        "geoopt QR, Adam": peers.geoopt_stiefel(source, canonical=False, adam=True),
    }
    if workload.name in (WRN, "ResNet-50") and device.type == "cpu":
        contenders["CayleySGD without oneDNN"] = _without_onednn(_ours(model(), gs.optim.CayleySGD))
    # The rest are slow, so they skip the repeated network or take small ones only.
    if not workload.channels_last and not workload.linears:
        contenders["the paper's iteration"] = peers.printed_algorithm(source)
    if workload.product_flops() < 2e9:
        contenders["geoopt canonical, SGD"] = peers.geoopt_stiefel(source, canonical=True)
    if workload.product_flops() < 2e8:
        contenders["torch orthogonal"] = peers.parametrized(source, peers.torch_orthogonal)
        contenders["geotorch"] = peers.parametrized(source, peers.geotorch_orthogonal)
    rivals = {
        "CayleySGD": ["POGO, SGD", "geoopt QR, SGD", "the paper's iteration"],
        "CayleyAdam": ["POGO, Adam"],
        "CayleySGD without oneDNN": ["POGO, SGD"],
        "RiemannianSGD on ours": ["geoopt QR, SGD", "geoopt canonical, SGD"],
        "RiemannianAdam on ours": ["geoopt QR, Adam"],
    }
    return Case(workload.name, contenders, rivals)


def steps(workload: Workload, device: torch.device) -> Case:
    """Our steps beside the fastest peers alone, in each of the ways in which a GPU runs them."""
    model = functools.partial(workload.model, device)
    source, joint = model(), model(overlap="kronecker")

    def capturable_steps(**options: bool) -> dict[str, Contender]:
        sgd, muon = (
            functools.partial(kind, **options) for kind in (gs.optim.CayleySGD, gs.optim.CayleyMuon)
        )
        return {
            "CayleySGD": _ours(model(), sgd),
            "CayleySGD, TF32": _with_tf32(_ours(model(), sgd)),
            "CayleyMuon": _ours(model(), muon, peers.MUON_LR),
            "GrassmannMuon": _ours(model("grassmann"), muon, peers.MUON_LR),
            "torch Muon": peers.torch_muon(source),
        }

    contenders = capturable_steps() | {
        "CayleySGD, joint Kronecker": _ours(joint, gs.optim.CayleySGD, overlap_lr=OVERLAP_LR),
        "RiemannianSGD on ours": _ours(model(), peers.geoopt_optimizer),
        "POGO": peers.pogo_step(source),  # which reads values, and cannot be captured
        "POGO, TF32": _with_tf32(peers.pogo_step(source)),
        "geoopt QR": peers.geoopt_stiefel(source, canonical=False),
        "SPEL": peers.spel(source),
    }
    rivals = {
        "CayleySGD": ["POGO", "geoopt QR"],
        "CayleySGD, TF32": ["POGO, TF32"],
        "CayleyMuon": ["torch Muon", "SPEL"],
        "GrassmannMuon": ["torch Muon"],
    }
    if device.type == "cuda":
        graphs = capturable_steps(capturable=True)
        contenders |= {f"{name}, captured": captured(each) for name, each in graphs.items()}
        rivals |= {
            f"{name}, captured": [first + ", captured" * (first in graphs)]
            for name, (first, *_) in rivals.items()
        }
    rivals["CayleySGD, joint Kronecker"] = ["CayleySGD"]
    return Case(workload.name, contenders, rivals | {"RiemannianSGD on ours": ["geoopt QR"]})


def grassmann(workload: Workload, device: torch.device) -> Case:
    """One optimizer step with each filter on G(1,n)."""
    model = functools.partial(workload.model, device, "grassmann")
    source = model()
    contenders = {
        "GrassmannSGD": _ours(model(), gs.optim.GrassmannSGD),
        "GrassmannAdam": _ours(model(), gs.optim.GrassmannAdam),
        "RiemannianSGD on ours": _ours(model(), peers.geoopt_optimizer),
        "torch SGD": peers.unconstrained(source),
        "torch Adam": peers.unconstrained(source, adam=True),
        "geoopt Sphere": peers.geoopt_sphere(source, geoopt.Sphere()),
        "geoopt SphereExact": peers.geoopt_sphere(source, geoopt.SphereExact()),
    }
    rivals = {
        "GrassmannSGD": ["torch SGD"],
        "GrassmannAdam": ["torch Adam"],
        "RiemannianSGD on ours": ["geoopt Sphere", "geoopt SphereExact"],
    }
    return Case(workload.name, contenders, rivals)


def spectral(workload: Workload, device: torch.device) -> Case:
    """One spectral step, beside unconstrained Muon and the published Stiefel forms."""
    source = workload.model(device)
    contenders = {
        "CayleyMuon": _ours(workload.model(device), gs.optim.CayleyMuon, peers.MUON_LR),
        "GrassmannMuon": _ours(
            workload.model(device, "grassmann"), gs.optim.GrassmannMuon, peers.MUON_LR
        ),
        "torch Muon": peers.torch_muon(source),
        "SPEL": peers.spel(source),
        "manifold Muon": peers.manifold_muon(source),
    }
    rivals = {
        "CayleyMuon": ["torch Muon", "SPEL", "manifold Muon"],
        "GrassmannMuon": ["torch Muon"],
    }
    return Case(workload.name, contenders, rivals)


def overlaps(workload: Workload, device: torch.device) -> Case:
    """One CayleySGD step with a structured overlap, fixed or learned, beside one at S = I."""
    contenders = {"S = I": _ours(workload.model(device), gs.optim.CayleySGD)}
    for kind in ("diagonal", "kronecker"):
        model = functools.partial(workload.model, device, overlap=kind)
        contenders[f"{kind}, fixed"] = _ours(model(), gs.optim.CayleySGD, overlap_lr=0)
        contenders[f"{kind}, search"] = _ours(model(), gs.optim.CayleySGD, 0, overlap_lr=OVERLAP_LR)
        contenders[f"{kind}, joint"] = _ours(model(), gs.optim.CayleySGD, overlap_lr=OVERLAP_LR)
    rivals = {name: ["S = I"] for name in contenders if name != "S = I"}
    return Case(workload.name, contenders, rivals)


def dense_search(workload: Workload, device: torch.device) -> Case:
    """One step of the paper's search for a dense R."""
    model = workload.model(device, overlap="dense")
    contenders = {
        "CayleySGD": _ours(model, gs.optim.CayleySGD, 0, overlap_lr=OVERLAP_LR),
        "autograd through inv(R)": peers.search_through_inverse(model, OVERLAP_LR),
    }
    return Case(workload.name, contenders, {"CayleySGD": ["autograd through inv(R)"]})


def dense_fixed(workload: Workload, device: torch.device) -> Case:
    """One step with a fixed dense S: given as a matrix, or left by a search."""
    searched = workload.model(device, overlap="dense")
    gs.optim.CayleySGD(gs.param_groups(searched, 0, overlap_lr=OVERLAP_LR)).step()
    gs.optim.CayleySGD(gs.param_groups(searched, LR, overlap_lr=0)).step()
    # Layers with one n share one given S, which keeps the set-up short.
    by_size = {}
    given = workload.plain_model(device)
    for layer, source in zip(given, searched, strict=True):
        n = layer.weight[0].numel()
        if n not in by_size:
            by_size[n] = gs.overlap_matrix(source)
        gs.constrain(layer, overlap=by_size[n])
        layer.weight.grad = source.weight.grad
    matrices = [by_size[layer.weight[0].numel()] for layer in given]
    contenders = {
        "CayleySGD, given S": _ours(given, gs.optim.CayleySGD),
        "CayleySGD, after a search": _ours(searched, gs.optim.CayleySGD),
        "the printed algorithm": peers.printed_algorithm(given, matrices),
    }
    return Case(
        workload.name, contenders, {n: ["the printed algorithm"] for n in [*contenders][:2]}
    )


def sparse(n: int, device: torch.device) -> Case:
    """One CayleySGD step with a tridiagonal S and p = 10, in float64."""
    s = scipy.sparse.diags([-1.0, 4.0, -1.0], [-1, 0, 1], shape=(n, n))
    contenders = {}
    for name, manifold in {
        "sparse S": gs.GeneralizedStiefel(s),
        "S = I": gs.GeneralizedStiefel(),
    }.items():
        point = manifold.random(n, 10, dtype=torch.float64, device=device)
        model = nn.ParameterList([geoopt.ManifoldParameter(point)])
        model[0].grad = torch.randn_like(point) / (10 * n) ** 0.5
        contenders[name] = _ours(model, gs.optim.CayleySGD)
    return Case(f"n = {n:,}", contenders, {"sparse S": ["S = I"]})


def methods(shape: tuple[Any, ...], device: torch.device) -> Case:
    """Each manifold method, beside geoopt's manifold with the same metric."""
    is_sphere = shape[0] == "Sphere"
    ours = getattr(gs, shape[0])()
    theirs = {"Sphere": geoopt.Sphere(), "GeneralizedStiefel": geoopt.EuclideanStiefel()}.get(
        shape[0]
    )
    torch.manual_seed(0)
    x = ours.random(*shape[1:], device=device).detach()
    g = torch.randn_like(x)
    u = ours.proju(x, g)
    u = u / 4 / ours.norm(x, u, keepdim=True)
    y = ours.expmap(x, u)
    arguments = {
        "projx": (x + u,),
        **dict.fromkeys(["proju", "egrad2rgrad"], (x, g)),
        **dict.fromkeys(["inner", "retr", "expmap"], (x, u)),
        "transp": (x, y, u),
        "retr_transp": (x, u, u),
        **dict.fromkeys(["logmap", "dist"], (x, y)),
    }
    contenders, rivals = {}, {}
    for method, args in arguments.items():
        contenders[method] = Contender(functools.partial(getattr(ours, method), *args))
        if theirs is not None and (is_sphere or method not in ("logmap", "dist")):
            contenders[f"geoopt {method}"] = Contender(
                functools.partial(getattr(theirs, method), *args)
            )
            rivals[method] = [f"geoopt {method}"]
    return Case(f"{shape[0]} {'×'.join(map(str, shape[1:]))}", contenders, rivals)


def layers(workload: Workload, device: torch.device) -> Case:
    """The penalty with its gradient, conversion and measuring, beside the plain way to do each."""
    spheres, frames = workload.model(device, "grassmann"), workload.model(device)
    weights = trainable(spheres)
    fresh = workload.plain_model(device)
    initial = {key: value.clone() for key, value in fresh.state_dict().items()}

    def autograd_penalty() -> None:
        filters = [weight.flatten(1) for weight in weights]
        excess = (y @ y.T - torch.eye(len(y), device=device) for y in filters)
        torch.autograd.grad(0.05 * sum(e.square().sum() for e in excess), weights)

    def convert() -> None:
        fresh.load_state_dict(initial)
        gs.constrain(fresh)
        gs.release(fresh)

    def project_with_geoopt() -> None:
        for weight in initial.values():
            geoopt.EuclideanStiefel().projx(weight.flatten(1).T)

    contenders = {
        "orthogonality_penalty": Contender(
            lambda: torch.autograd.grad(gs.orthogonality_penalty(spheres), weights)
        ),
        "penalty by autograd": Contender(autograd_penalty),
        "constrain": Contender(convert),
        "geoopt projx": Contender(project_with_geoopt),
        "constraint_error": Contender(lambda: gs.constraint_error(frames)),
    }
    rivals = {"orthogonality_penalty": ["penalty by autograd"], "constrain": ["geoopt projx"]}
    return Case(workload.name, contenders, rivals)


def suites() -> dict[Callable[..., Case], list[Any]]:
    """Return each suite with the inputs that it runs on."""
    named = workloads()
    everything = list(named.values())
    large_and_small = [named[WRN], named[CNN]]
    shapes = [
        *[("GeneralizedStiefel", *size) for size in [(2880, 320), (64, 8)]],
        ("GeneralizedGrassmann", 2880, 320),
        *[("Sphere", *size) for size in [(640, 5760), (16, 64)]],
    ]
    return {
        stiefel: everything,
        grassmann: everything,
        spectral: [named[name] for name in (WRN, "ResNet-50", "transformer", CNN)],
        overlaps: [named[WRN], named["ResNet-50"], named[CNN]],
        dense_search: [WRN_16_4, named[CNN]],
        dense_fixed: [WRN_16_4, named[CNN]],
        sparse: [10_000, 100_000],
        methods: shapes,
        layers: large_and_small,
        training: ["small", "wrn-16-4", *["wrn-28-10"] * torch.cuda.is_available()],
        beside_muon: ["small", *["wrn-28-10", "gpt2"] * torch.cuda.is_available()],
    }
