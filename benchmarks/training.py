"""Whole training steps: forward, backward and update."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

import gen_stiefel as gs
from benchmarks.peers import LR, MUON_LR, OVERLAP_LR
from benchmarks.timing import Case, Contender
from gen_stiefel.experiments.baseline import KernelMuon, Muon
from gen_stiefel.experiments.networks import build_network
from gen_stiefel.experiments.settings import Settings

_GPT2_TOKENS = 16, 1024


def training(name: str, device: torch.device, batch: int = 128) -> Case:
    """The papers' methods beside SGD."""

    def contender(
        make: Callable[..., Any], manifold: Any = None, overlap: str = "identity", **rates: float
    ) -> Contender:
        model, loss = _task(name, device, batch)
        if manifold:
            gs.constrain(model, manifold, overlap=overlap)
        optimizer = make(gs.param_groups(model, LR, euclidean_lr=0.01, **rates), momentum=0.9)

        def step() -> None:
            optimizer.zero_grad()
            (loss() + gs.orthogonality_penalty(model)).backward()
            optimizer.step()

        return Contender(step, manifold and (lambda: gs.constraint_error(model)))

    contenders = {
        "CayleySGD": contender(gs.optim.CayleySGD, "stiefel"),
        "CayleySGD, joint Kronecker": contender(
            gs.optim.CayleySGD, "stiefel", "kronecker", overlap_lr=OVERLAP_LR
        ),
        "GrassmannSGD, penalty": contender(gs.optim.GrassmannSGD, "grassmann"),
    }
    rivals = {ours: ["torch SGD"] for ours in contenders}
    return Case(name, contenders | {"torch SGD": contender(torch.optim.SGD)}, rivals)


def beside_muon(name: str, device: torch.device, batch: int = 128) -> Case:
    """The spectral steps beside torch's Muon. All other parameters take the same AdamW."""

    def contender(manifold: str | None, gains: bool = False, **options: bool) -> Contender:
        model, loss = _task(name, device, batch)
        if name == "gpt2":
            matrices = [weight for weight in model.transformer.h.parameters() if weight.dim() == 2]
        else:
            matrices = [weight for weight in model.parameters() if weight.dim() == 4]
        names = [key for key, weight in model.named_parameters() if weight in set(matrices)]
        if manifold:
            gs.constrain(model, manifold, weights=names, init="project", gains=gains)
            muon = gs.optim.CayleyMuon(map(model.get_parameter, names), MUON_LR, **options)
        else:
            muon = (Muon if name == "gpt2" else KernelMuon)(matrices, lr=MUON_LR)
        others = [weight for key, weight in model.named_parameters() if key not in names]
        adamw = torch.optim.AdamW(others, fused=True)

        def step() -> None:
            model.zero_grad()
            loss().backward()
            if isinstance(muon, KernelMuon):
                muon.take_gradients()
            muon.step()
            adamw.step()

        return Contender(step, manifold and functools.partial(gs.constraint_error, model))

    contenders = {
        "CayleyMuon": contender("stiefel"),
        "GrassmannMuon": contender("sphere"),
        "GrassmannMuon, gains": contender("sphere", gains=True),
    }
    rivals = {ours: ["torch Muon"] for ours in contenders}
    return Case(name, contenders | {"torch Muon": contender(None)}, rivals)


def _task(name: str, device: torch.device, batch: int) -> tuple[nn.Module, Callable[[], Tensor]]:
    """Return a fresh model, and its loss on one random batch: on a GPU, in mixed precision."""
    torch.manual_seed(0)
    autocast = torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda")
    if name == "gpt2":
        from transformers import GPT2Config, GPT2LMHeadModel  # slow to import

        with device:
            model = GPT2LMHeadModel(GPT2Config(use_cache=False))
            text = torch.randint(model.config.vocab_size, _GPT2_TOKENS)
        return model, autocast(lambda: model(text, labels=text).loss)
    model = build_network(Settings(network=name).resolved(), 3, 10)
    model.to(device, memory_format=torch.channels_last)
    images = torch.randn(batch, 3, 32, 32, device=device).to(memory_format=torch.channels_last)
    labels = torch.randint(10, (batch,), device=device)
    return model, autocast(lambda: cross_entropy(model(images), labels))
