"""Which weights are hidden linear maps, and so are what `weights="*"` means."""

from collections.abc import Iterator, Sequence
from itertools import takewhile

from torch import Tensor, nn

from gen_stiefel.layers.matrices import Weight
from gen_stiefel.layers.pretrained import have_structure, normalisations_have_trained

_DEEPEST_HEAD = 3
_SAMPLE = 16


def not_hidden(
    model: nn.Module, matrices: Sequence[Weight], init: str | None, *, is_stiefel: bool
) -> dict[Weight, str]:
    """Return every other weight, with what it is."""
    heads = set(_head_parameters(model))
    fresh = _fresh_head(model, matrices) if init == "keep" and not heads else []
    reasons = {}
    for weight in matrices:
        view, layers = weight.view, [holder.layer for holder in weight.holders]
        if any(isinstance(layer, nn.Embedding | nn.EmbeddingBag) for layer in layers):
            reasons[weight] = "an embedding"
        elif weight.param in heads:
            reasons[weight] = "an output head"
        elif weight in fresh:
            reasons[weight] = "a fresh head, which would stay at its random scale"
        elif view is None:
            reasons[weight] = "a table, or not known to be a linear map"
        elif weight.param.shape[1:].numel() == 1 and view.blocks == len(weight.param):
            reasons[weight] = "a scale for each channel"
        elif view.stacked and view.filter_dim is None and not is_stiefel:
            reasons[weight] = "experts that do not say which dimension is their filter_dim"
    return reasons


def _head_parameters(model: nn.Module) -> Iterator[Tensor]:
    """Ask the models of timm and Hugging Face, and any that follow them."""
    for module in model.modules():
        heads: list[object] = []
        for getter in ("get_classifier", "get_output_embeddings"):
            if hasattr(type(module), getter):
                found = getattr(module, getter)()
                heads += found if isinstance(found, tuple | list) else [found]
        # A task's model is a body, which it names, and a head.
        if getattr(type(module), "base_model_prefix", None) in module._modules:
            heads += [child for child in module.children() if not _holds_a_body(child)]
        for head in heads:
            yield from head.parameters() if isinstance(head, nn.Module) else ()


def _holds_a_body(module: nn.Module) -> bool:
    return any(hasattr(type(part), "base_model_prefix") for part in module.modules())


def _fresh_head(model: nn.Module, matrices: Sequence[Weight]) -> list[Weight]:
    """Return the last few maps, if they look fresh and the rest look trained."""
    maps = [w for w in matrices if w.view and w.has_values and w.param.is_floating_point()]

    def looks_fresh(weight: Weight) -> bool:
        return not (have_structure([weight]) or normalisations_have_trained([weight], model))

    fresh = list(takewhile(looks_fresh, maps[: -_DEEPEST_HEAD - 1 : -1]))
    body = maps[: -len(fresh)]  # which is empty if nothing is fresh
    if have_structure(body[:: len(body) // _SAMPLE + 1]):
        return fresh
    # Where trained weights look random too, only the very last can be told for a head.
    return fresh[:1] if normalisations_have_trained(body, model) else []
