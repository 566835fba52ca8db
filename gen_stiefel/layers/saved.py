"""Restoring the overlaps that `from_pretrained` drops as it loads a plain model."""

import importlib
import re
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from gen_stiefel.backend.sharding import whole
from gen_stiefel.layers.binding import attribute_for
from gen_stiefel.layers.matrices import Weight
from gen_stiefel.layers.pretrained import in_trained_adapter
from gen_stiefel.overlaps.learned import LearnedOverlap
from gen_stiefel.overlaps.stored import kind_in

Checkpoint = str | PathLike[str] | Mapping[str, Tensor] | None
State = Mapping[str, Tensor]
Manifolds = Mapping[Weight, Any]

_OVERLAP_KEY = re.compile(r"(.*manifold\.(?:blocks\.\d+\.)?overlap\.)\w+")
_ASK = "Pass checkpoint=, with the file of these weights, or checkpoint={} to restore nothing."
_ROUNDING, _UNRELATED = 2**-8, 1.0  # distances between weights, relative to their size
_COMPARED = 4096  # entries of each weight


def restore_overlaps(
    manifolds: Manifolds, given: Checkpoint, model: nn.Module, *, keeps_gram: bool
) -> None:
    """Give each weight the S that was saved under its name. Where that is in doubt, stop."""
    if isinstance(given, Mapping):
        states = [given]
    elif given is not None:
        path = Path(given)
        states = _read([path] if not path.is_dir() else _weight_files(path.iterdir()))
    else:
        states = _loaded_from(model, manifolds, keeps_gram)
    if not any(map(_overlaps_in, states)):
        if given:
            raise ValueError("the checkpoint has no overlap. Leave it out to start at S = I.")
        return
    if given is None or len(states) > 1:
        states = _holding_these_weights(states, manifolds, model, is_given=given is not None)
    found = [_by_name(state, manifolds, model) for state in states]
    if any(not _same(found[0], other) for other in found[1:]):
        raise ValueError(f"these weights were saved with more than one overlap. {_ASK}")
    if given is not None and not any(found[0].values()):
        raise ValueError("the checkpoint has no overlap under the names of these weights")
    for part, state in found[0].items() if found else ():
        overlap, kind = getattr(part, "overlap", None), kind_in(state, "")
        if state and getattr(overlap, "kind", None) != kind:
            raise ValueError(
                f"{part.layer_name!r} was saved with a {kind.replace('_', ' ')} overlap: ask for "
                "the same one, or pass checkpoint={} to drop it"
            )
        if state and (given is not None or _is_learned(part)):  # or else the caller has given S
            part.overlap.load_state_dict(state)


def _loaded_from(model: nn.Module, manifolds: Manifolds, keeps_gram: bool) -> list[State]:
    """Return all that `from_pretrained` may have read: it notes neither subfolder nor variant."""
    weights = [weight for weight in manifolds if weight.has_values]
    sources = {vars(body).get("name_or_path") for _, body in _hugging_face_models(model)}
    folders = [_folder_of(source) for source in sources if source and weights]
    files = _weight_files(path for folder in folders for path in folder.rglob("*"))
    states = _read(files, skip_damaged=True)  # it cannot have read those
    if _is_learned(next(iter(manifolds.values())).parts[0][1]):
        was_loaded = keeps_gram or any(hasattr(w.param, "_is_hf_initialized") for w in weights)
        if (folders and not states and was_loaded) or (
            keeps_gram and in_trained_adapter(weights, model)
        ):
            raise ValueError(f"cannot tell whether these weights were saved with an S. {_ASK}")
    return states


def _hugging_face_models(model: nn.Module, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the outermost ones, each with the prefix of its keys."""
    if hasattr(type(model), "base_model_prefix"):
        yield path, model
    else:
        for name, child in model.named_children():
            yield from _hugging_face_models(child, f"{path}{name}.")


def _folder_of(source: str) -> Path:
    if Path(source).is_dir():
        return Path(source)
    cache = importlib.import_module("huggingface_hub.constants").HF_HUB_CACHE
    return Path(cache, "--".join(["models", *str(source).split("/")]), "snapshots")


def _weight_files(paths: Iterable[Path]) -> list[Path]:
    def holds_weights(path: Path) -> bool:
        is_pickle = path.match("pytorch_model*.bin") or path.match("adapter_model*.bin")
        return path.suffix == ".safetensors" or is_pickle

    return sorted(filter(holds_weights, paths))


def _read(files: Iterable[Path], *, skip_damaged: bool = False) -> list[State]:
    """Map files into memory, as one state for each set of shards."""
    states: dict[Path, dict[str, Tensor]] = {}
    for file in files:
        try:
            if file.suffix == ".safetensors":
                shard = safetensors.torch.load_file(file)
            else:
                shard = torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
        except Exception as error:  # a damaged pickle can raise any kind
            if skip_damaged:
                continue
            raise ValueError(f"cannot read {file} as a file of weights: {error}") from error
        states.setdefault(file.with_name(re.sub(r"-\d+-of-\d+", "", file.name)), {}).update(shard)
    return list(states.values())


def _as_saved(key: str, tensor: Tensor, model: nn.Module) -> dict[str, Tensor]:
    """Return a tensor under every name that saving may have given it, or its pieces."""
    saved = {key: tensor}
    for adapter in getattr(model, "peft_config", ()):  # peft leaves out the adapter's name
        saved["".join(key.rsplit(f".{adapter}", 1))] = tensor
    for path, body in _hugging_face_models(model):
        if key.startswith(path):
            rename = importlib.import_module("transformers.core_model_loading")
            own, prefix = {key.removeprefix(path): tensor}, f"{body.base_model_prefix}."
            for name, piece in (rename.revert_weight_conversion(body, own) | own).items():
                saved |= dict.fromkeys([name, prefix + name, name.removeprefix(prefix)], piece)
    return saved


def _holding_these_weights(
    states: list[State], manifolds: Manifolds, model: nn.Module, *, is_given: bool
) -> list[State]:
    """Return the states whose weights are the model's, but for rounding."""
    sums = torch.zeros(len(states), 2, dtype=torch.float64, device="cpu")
    for weight in (weight for weight in manifolds if weight.has_values):
        for name, piece in _as_saved(weight.names[0], whole(weight.param), model).items():
            own = piece.flatten()[:_COMPARED].cpu()
            for row, state in zip(sums, states, strict=True):
                if name in state and state[name].shape == piece.shape:
                    saved = state[name].flatten()[:_COMPARED].to(own)
                    row += torch.stack([saved - own, own]).abs().double().square().sum(-1)
    distances = (sums[:, 0] / sums[:, 1]).sqrt().nan_to_num(torch.inf)
    nearest = float(distances.min())
    if nearest <= _ROUNDING:
        return [state for state, d in zip(states, distances, strict=True) if d == nearest]
    if nearest < _UNRELATED or is_given:
        raise ValueError(f"overlaps were saved here, but not with these very weights. {_ASK}")
    return []  # such as a fresh model that has only the folder's configuration


def _by_name(state: State, manifolds: Manifolds, model: nn.Module) -> dict[Any, State]:
    """Return the saved state of the overlap of each weight's each part."""
    overlaps = _overlaps_in(state)
    found: dict[Any, State] = {}
    for weight, manifold in manifolds.items():
        path, _, name = weight.holders[0]
        for index, (_, part) in enumerate(manifold.parts):
            block = "" if part is manifold else f"blocks.{index}."
            key = f"{path}.{attribute_for(name)}.{block}overlap.format_version".removeprefix(".")
            names = (k.removesuffix("format_version") for k in _as_saved(key, torch.ones(1), model))
            found[part] = next((overlaps.pop(k) for k in names if k in overlaps), {})
    missing = [part for part, saved in found.items() if _is_learned(part) and not saved]
    if overlaps and missing:
        raise ValueError(
            f"no overlap was saved for {missing[0].layer_name!r}, and no weight fits the one saved "
            f"as {next(iter(overlaps))[:-1]!r}. Choose the same weights and views as then, or "
            "pass checkpoint={} to restore nothing."
        )
    return found


def _overlaps_in(state: State) -> dict[str, dict[str, Tensor]]:
    overlaps: dict[str, dict[str, Tensor]] = {}
    for key in filter(None, map(_OVERLAP_KEY.fullmatch, state)):
        overlaps.setdefault(key[1], {})[key[0].removeprefix(key[1])] = state[key[0]]
    return overlaps


def _same(these: Mapping[Any, State], those: Mapping[Any, State]) -> bool:
    return all(
        state.keys() == those[part].keys() and all(state[k].equal(those[part][k]) for k in state)
        for part, state in these.items()
    )


def _is_learned(part: Any) -> bool:
    return isinstance(getattr(part, "overlap", None), LearnedOverlap)
