"""Telling trained weights from fresh ones."""

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gen_stiefel.backend.products import probes
from gen_stiefel.layers.binding import values_of
from gen_stiefel.layers.matrices import Weight, weight_matrices
from gen_stiefel.layers.views import Layouts

# Random matrices score 1 or a little under, and the layers of trained networks about 1.6.
_TRAINED_FROM = 1.25
_POWER_STEPS = 8
_TRAINED_BATCHES = 20  # a fresh network may have seen a few, to check its shapes
_FEWEST_CHANNELS = 32


def looks_trained(chosen: Mapping[Weight, Layouts], model: nn.Module) -> bool:
    """Whether moving these weights would undo what `model` has learned."""
    weights = list(chosen)
    if normalisations_have_trained(weights, model) or in_trained_adapter(weights, model):
        return True
    blocks = (
        layout.to_matrix(view(weight.values))
        for weight in weights
        for view, layout in chosen[weight]
    )
    # A narrow block has too few singular values to show training, so the whole is read too.
    cut = [w for w in weights if any(layout.blocks > 1 for _, layout in chosen[w])]
    if _are_spiky(blocks) or have_structure(cut):
        return True
    if not any(weight.is_zero for weight in weights):
        return False
    # A weight of zeros, as in an adapter, is there to leave a trained network as it is.
    others = weight_matrices(model)
    return have_structure(w for w in others if w.has_values and w.param.is_floating_point())


def in_trained_adapter(weights: Sequence[Weight], model: nn.Module) -> bool:
    """LoRA's A looks fresh for ever, but its B is zero only until it is trained."""
    params = dict(model.named_parameters())
    adapters = [name for weight in weights for name in weight.names if "lora_" in name]
    partners = (params.get(name.replace("lora_A", "lora_B")) for name in adapters)
    return any(b is not None and values_of(b).any() for b in partners)


def normalisations_have_trained(weights: Sequence[Weight], model: nn.Module) -> bool:
    """Whether most of the normalisation layers that come right after these weights have.

    They make a weight's scale irrelevant, so it can train well and still look random.
    """
    layers, norms, follows = {weight.holders[0].layer for weight in weights}, [], False
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._NormBase | nn.GroupNorm | nn.LayerNorm):
            norms += [module] * follows
            follows = False
        elif module in layers or list(module.parameters(recurse=False)):
            follows = module in layers
    if 2 * sum(map(_has_seen_data, norms)) > len(norms):
        return True
    learned = [norm.weight.numel() for norm in norms if _has_learned(norm)]
    return 2 * len(learned) > len(norms) and sum(learned) >= _FEWEST_CHANNELS


def _has_seen_data(norm: Any) -> bool:
    batches = getattr(norm, "num_batches_tracked", None)
    return batches is not None and not batches.is_meta and batches >= _TRAINED_BATCHES


def _has_learned(norm: Any) -> bool:
    """Some initialisations draw the scales at random, but those leave the biases at zero."""
    params = [values_of(p) for p in (norm.weight, norm.bias) if p is not None and not p.is_meta]
    return bool(params) and all((param != param.flatten()[0]).any() for param in params)


def have_structure(weights: Iterable[Weight]) -> bool:
    return _are_spiky(weight.values.flatten(1) for weight in weights)


def _are_spiky(points: Iterable[Tensor]) -> bool:
    """Whether most of these (..., n, p) weights, by number or by size, have learned structure."""
    scored = [(_spikiness(matrices), matrices.numel()) for matrices in points]
    by_size = sum(size if score > _TRAINED_FROM else -size for score, size in scored)
    return bool(scored) and (statistics.median(s for s, _ in scored) > _TRAINED_FROM or by_size > 0)


def _spikiness(matrices: Tensor) -> float:
    """Return σ_max/(rms·(√n + √p)): the largest singular value, over that of noise."""
    centred = matrices - matrices.mean()  # a constant is an initialisation too
    if not centred.abs().max() > 1e-4 * matrices.abs().max():
        return 0.0
    centred = centred / centred.abs().max()
    n, p = centred.shape[-2:]
    z = probes(p, centred.dtype, centred.device)
    for _ in range(_POWER_STEPS):
        z = nn.functional.normalize(centred.mH @ (centred @ z), dim=-2)
    largest = torch.linalg.vector_norm(centred @ z, dim=-2).amax(-1).square().mean().sqrt()
    return float(largest / centred.abs().square().mean().sqrt()) / (math.sqrt(n) + math.sqrt(p))
