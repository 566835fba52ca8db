"""Other libraries, and the paper's algorithms as printed, on the same points and gradients."""

from collections.abc import Callable
from typing import Any

import pogo
import pogo.base
import torch
from torch import Tensor, nn

from benchmarks.timing import Contender
from benchmarks.workloads import trainable
from gen_stiefel.backend.precision import has_fast_bfloat16
from gen_stiefel.experiments.baseline import Muon, newton_schulz

import geoopt

LR, MOMENTUM = 0.1, 0.9
MUON_LR, OVERLAP_LR = 0.03, 5e-5


def _matrices(model: nn.Module, arrange: Callable[[Tensor], Tensor]) -> list[Any]:
    """Copy each parameter and its gradient, as (..., n, p), into the layout a peer likes best."""
    return [
        tuple(arrange(p.manifold.to_points(t.detach())).contiguous().clone() for t in (p, p.grad))
        for p in trainable(model)
    ]


def _parameters(pairs: list[Any], make: Callable[..., Any] = nn.Parameter) -> list[Any]:
    params = [make(point) for point, _ in pairs]
    for param, (_, gradient) in zip(params, pairs, strict=True):
        param.grad = gradient
    return params


def _gram_error(points: list[Any]) -> float:
    grams = [x.detach().double().mT @ x.detach().double() for x in points]
    return max(float((g - torch.eye(g.shape[-1], device=g.device)).abs().max()) for g in grams)


def pogo_step(model: nn.Module, adam: bool = False) -> Contender:
    params = _parameters(_matrices(model, lambda x: x.mT.reshape(-1, *x.mT.shape[-2:])))
    base = pogo.base.VectorAdam() if adam else pogo.base.SGD(momentum=MOMENTUM)
    optimizer = pogo.POGO(params, base, lr=LR, check_size=False)
    return Contender(optimizer.step, lambda: _gram_error([p.mT for p in params]))


def geoopt_optimizer(params: list[Any], adam: bool = False) -> Any:
    if adam:
        return geoopt.optim.RiemannianAdam(params, lr=LR)
    return geoopt.optim.RiemannianSGD(params, lr=LR, momentum=MOMENTUM)


def geoopt_stiefel(model: nn.Module, canonical: bool, adam: bool = False) -> Contender:
    manifold = geoopt.Stiefel(canonical=canonical)
    params = _parameters(
        _matrices(model, lambda x: x), lambda x: geoopt.ManifoldParameter(x, manifold=manifold)
    )
    return Contender(geoopt_optimizer(params, adam).step, lambda: _gram_error(params))


def _filters(model: nn.Module) -> list[Any]:
    return [
        tuple(t.detach().flatten(1).contiguous().clone() for t in (p, p.grad))
        for p in trainable(model)
    ]


def geoopt_sphere(model: nn.Module, manifold: Any) -> Contender:
    params = _parameters(_filters(model), lambda y: geoopt.ManifoldParameter(y, manifold=manifold))
    return Contender(
        geoopt_optimizer(params).step, lambda: _gram_error([p.unsqueeze(-1) for p in params])
    )


def unconstrained(model: nn.Module, adam: bool = False) -> Contender:
    params = _parameters(_filters(model))
    if adam:
        return Contender(torch.optim.Adam(params, lr=LR, foreach=True).step)
    return Contender(torch.optim.SGD(params, lr=LR, momentum=MOMENTUM, foreach=True).step)


def torch_muon(model: nn.Module) -> Contender:
    pairs = _matrices(model, lambda x: x.mT)
    return Contender(Muon(_parameters(pairs), lr=MUON_LR, weight_decay=0).step)


def _msign(wide: Tensor) -> Tensor:
    """As Muon takes it: in bfloat16, where that is fast."""
    dtype = torch.bfloat16 if has_fast_bfloat16(wide.device) else wide.dtype
    unit = (wide / (wide.norm() + 1e-7)).to(dtype)
    return newton_schulz(unit, 5, (3.4445, -4.7750, 2.0315)).float()


def _polar(near: Tensor) -> Tensor:
    """Project a short step back. Two cubic iterations are the fewest that reach 1e-5."""
    return newton_schulz(near, 2, (1.5, -0.5, 0.0))


def _spectral(model: nn.Module, direction: Callable[[Tensor, Tensor], Tensor]) -> Contender:
    """Step wide matrices W against direction(W, momentum), and project."""
    pairs = _matrices(model, lambda x: x.mT)
    momenta = [torch.zeros_like(w) for w, _ in pairs]

    def step() -> None:
        for (w, g), m in zip(pairs, momenta, strict=True):
            w.copy_(_polar(w.add(direction(w, m.lerp_(g, 1 - MOMENTUM)), alpha=-MUON_LR)))

    return Contender(step, lambda: _gram_error([w.mT for w, _ in pairs]))


def spel(model: nn.Module) -> Contender:
    """Yang and Lai (2026): msign of the Riemannian gradient, and then the nearest point."""

    def direction(w: Tensor, m: Tensor) -> Tensor:
        along = m @ w.T
        return _msign(torch.addmm(m, along + along.T, w, alpha=-0.5))

    return _spectral(model, direction)


def manifold_muon(model: nn.Module, ascent_steps: int = 5) -> Contender:
    """Bernstein (2025): dual ascent until the msign is tangent. He allows it up to 100 steps."""

    def direction(w: Tensor, m: Tensor) -> Tensor:
        along = m @ w.T
        multiplier = -(along + along.T) / 4
        for step in range(ascent_steps):
            candidate = _msign(torch.addmm(m, multiplier, w, alpha=2))
            miss = candidate @ w.T
            multiplier -= 0.01 * (1 - step / ascent_steps) * (miss + miss.T)
        return candidate

    return _spectral(model, direction)


def parametrized(model: nn.Module, register: Callable[[nn.Module], None]) -> Contender:
    """A parametrization's step is computing the weight, backpropagating through it, and SGD."""
    pairs = _matrices(model, lambda x: x)
    layers = nn.ModuleList(nn.Module() for _ in pairs)
    for layer, (point, _) in zip(layers, pairs, strict=True):
        layer.weight = nn.Parameter(point)
        register(layer)
    optimizer = torch.optim.SGD(layers.parameters(), lr=LR, momentum=MOMENTUM, foreach=True)

    def step() -> None:
        optimizer.zero_grad()
        torch.autograd.backward([layer.weight for layer in layers], [g for _, g in pairs])
        optimizer.step()

    return Contender(step, lambda: _gram_error([layer.weight for layer in layers]))


def torch_orthogonal(layer: nn.Module) -> None:
    # The fastest of its maps for tall matrices, and the only one without an n×n base.
    nn.utils.parametrizations.orthogonal(
        layer, orthogonal_map="householder", use_trivialization=False
    )


def geotorch_orthogonal(layer: nn.Module) -> None:
    import geotorch  # which the GPU check does without

    geotorch.orthogonal(layer, "weight", triv="cayley")


def printed_algorithm(model: nn.Module, overlaps: list[Tensor] | None = None) -> Contender:
    """Algorithm 1 with its n×n matrix W and five iterations. At S = I, S is left out."""
    pairs = _matrices(model, lambda x: x)
    momenta = [torch.zeros_like(x) for x, _ in pairs]

    def step() -> None:
        for (x, g), m, s in zip(pairs, momenta, overlaps or [None] * len(pairs), strict=True):
            m.mul_(MOMENTUM).sub_(g)
            w = (m - x @ (x.mT @ (m if s is None else s @ m)) / 2) @ x.mT
            w = w - w.mT
            ws = w if s is None else w @ s
            m.copy_(ws @ x)
            alpha = (1 / (torch.linalg.matrix_norm(ws, keepdim=True) + 1e-8)).clamp_max(LR)
            y = x + alpha * m
            for _ in range(5):
                y = x + alpha / 2 * (ws @ (x + y))
            x.copy_(y)

    return Contender(step, None if overlaps else lambda: _gram_error([x for x, _ in pairs]))


def search_through_inverse(model: nn.Module, lr: float) -> Contender:
    """The paper's search: backpropagate through X' = inv(R')·RX, and take an Adam step on R'."""
    pairs = _matrices(model, lambda x: x)
    factors = [nn.Parameter(torch.eye(len(x), device=x.device)) for x, _ in pairs]
    optimizers = [torch.optim.Adam([r], lr=lr, fused=True) for r in factors]

    def step() -> None:
        # RX never changes during the search, so this baseline keeps it and saves the product.
        for (q, g), r, optimizer in zip(pairs, factors, optimizers, strict=True):
            (torch.linalg.inv(r) @ q).backward(g)
            optimizer.step()
            optimizer.zero_grad()

    return Contender(step)
