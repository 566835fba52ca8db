"""What every form of S shares: its tensors in a state dict, and a factorisation kept current."""

import copy
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from gen_stiefel.backend.batching import stacked
from gen_stiefel.backend.device import Flag, all_hold, same_values
from gen_stiefel.backend.precision import (
    DTYPES,
    for_caching,
    has_double,
    is_double,
    is_half,
    needs_grad,
    widen,
)
from gen_stiefel.backend.products import probes
from gen_stiefel.backend.sharding import whole
from gen_stiefel.backend.tagging import TaggedParameters
from gen_stiefel.geometry.metric import Metric
from gen_stiefel.overlaps.live import Live

FORMAT_VERSION = 1
EXACT_CONDITION_UP_TO = 1024
_KRYLOV_BLOCKS = 16
_KIND_OF_KEY: dict[str, str] = {}


class _Factorisation(NamedTuple):
    metric: Metric
    sources: list[Tensor]  # copies of the values that it was made from
    is_learning: bool


class _Source(NamedTuple):
    """The user's own S, which is kept only if it requires a gradient."""

    S: Any
    tensors: list[Tensor]
    versions: list[int]  # of those, when they were copied


class _OverlapParameters(TaggedParameters):
    def tag(self, name: str, param: nn.Parameter) -> None:
        param.__dict__["is_part_of_overlap"] = True


class _VersionSlot(dict[str, Any]):
    """Stands in for `_buffers`, since accelerate loads a key only into a parameter or a buffer.

    It holds nothing, because DDP would send a real buffer at every step.
    """

    def __contains__(self, name: object) -> bool:
        return name == "format_version" or super().__contains__(name)

    def __setitem__(self, name: str, value: Any) -> None:
        if name != "format_version":
            super().__setitem__(name, value)
        elif fault := _version_fault(value, "an overlap"):
            raise RuntimeError(fault)


def is_part_of_overlap(param: Tensor) -> bool:
    """Whether this holds an S, which no optimizer may move as if it were a plain parameter."""
    return "is_part_of_overlap" in param.__dict__


class Overlap(nn.Module):
    """An n×n overlap S. A subclass names its tensors, and builds a `Metric` from them.

    They are frozen parameters, not buffers, because DDP sends every buffer at every step.
    """

    kind: ClassVar[str]
    parts: ClassVar[tuple[str, ...]] = ()  # each is stored as f"{kind}_{part}"
    can_stack: ClassVar[bool] = True  # whether `build` takes tensors with a leading dimension
    _family: object = None  # what `copies` have in common
    _source: _Source | None = None

    def __init_subclass__(cls) -> None:
        _KIND_OF_KEY.update({f"{cls.kind}_{part}": cls.kind for part in cls.parts})

    def __init__(self, n: int | None, *tensors: Tensor) -> None:
        super().__init__()
        self.n = n
        self._parameters = _OverlapParameters()
        self._buffers = _VersionSlot()
        for part, tensor in zip(self.parts, tensors, strict=True):
            self._parameters[f"{self.kind}_{part}"] = nn.Parameter(tensor, requires_grad=False)
        self._cache: dict[tuple[torch.dtype, torch.device], _Factorisation] = {}

    def build(self, tensors: list[Tensor], like: Tensor, is_learning: bool) -> Metric:
        """Return S as a map of tensors with the dtype and device of `like`."""
        raise NotImplementedError

    def as_given(self) -> Any:
        """Return a copy of a fixed S, in the form that users give it in."""
        return self

    def multiply(self, S: Any, x: Tensor) -> Tensor:
        """Return Sx by operations that autograd follows, for the S that a user gave."""
        raise NotImplementedError

    def follow(self, S: Any, *parts: Any) -> None:
        """If any of the `parts` of a user's S requires a gradient, keep up with it from now on."""
        tensors = [p for p in parts if isinstance(p, Tensor) and (p.requires_grad or needs_grad(p))]
        if tensors:
            self._source = _Source(S, tensors, [tensor._version for tensor in tensors])

    @property
    def requires_grad(self) -> bool:
        """Whether a derivative by S is being asked for."""
        return self._source is not None and needs_grad(*self._source.tensors)

    def differentiable_metric(self, like: Tensor) -> Metric:
        """Return `metric`, with derivatives by the user's S if it requires them."""
        metric = self.metric(like)
        if self._source is None or not self.requires_grad:
            return metric
        return Live(metric, partial(self.multiply, self._source.S))

    def catch_up(self) -> None:
        """Copy the user's S again if it has been written to, say by an optimizer."""
        source = self._source
        if source and source.versions != [tensor._version for tensor in source.tensors]:
            fresh = type(self)(source.S)
            for own, new in zip(self.tensors, fresh.tensors, strict=True):
                own.data = new.to(own)
            self._source = fresh._source

    def condition(self, like: Tensor) -> float:
        """Return cond(S). Beyond n = 1024, an unstructured S gets a close estimate from below."""
        assert self.n
        return condition_of(self.metric(like), self.n, like)

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for tensor in self._parameters.values() if tensor is not None]

    @property
    def stacking_key(self) -> Hashable:
        """What the overlaps of points must share for those to be stepped as one batch."""
        return self._family or self

    @property
    def format_version(self) -> Tensor:
        """Is saved beside the tensors, and loaders look each key up by its name."""
        return torch.tensor(FORMAT_VERSION, device="cpu")

    def copies(self, count: int) -> list[Overlap]:
        """Return one for each of `count` layers, which can then load or replace theirs alone."""
        copies = [copy.deepcopy(self) if self.tensors else self for _ in range(count)]
        family = object() if self.can_stack and self.tensors else None
        for overlap in copies:
            overlap._family, overlap._source = family, self._source
        return copies

    def metric(self, like: Tensor) -> Metric:
        """Return S at its present values, which are factored again only if they have changed."""
        metric, is_current = self.recall(like)
        if all_hold(is_current):
            return metric
        self.forget()
        return self.recall(like)[0]

    def recall(
        self, like: Tensor, others: Sequence[Overlap] = (), is_learning: bool = False
    ) -> tuple[Metric, list[Flag]]:
        """Return the last metric of this overlap, stacked on `others`, and whether it is current.

        Values are compared, since a write through `.data` leaves no other trace.
        """
        for overlap in (self, *others):
            overlap.catch_up()
        parts = zip(*(overlap.tensors for overlap in (self, *others)), strict=True)
        with for_caching(), torch.no_grad():
            present = [stacked([whole(tensor).detach() for tensor in part]) for part in parts]
            last = self._cache.get((like.dtype, like.device))
            if last and last.is_learning == is_learning and _alike(last.sources, present):
                return last.metric, list(map(same_values, last.sources, present, strict=True))
            if any(is_half(tensor.dtype) for tensor in present):
                raise RuntimeError(
                    "S was rounded to half precision by whatever loaded the model. Load it with no "
                    "dtype, and then cast it with model.to, which leaves S whole."
                )
            if any(tensor.is_complex() for tensor in present) and not like.is_complex():
                raise TypeError(f"S is complex, so points must be complex too, not {like.dtype}")
            sources = [tensor.clone() for tensor in present]
            metric = self.build(sources, like, is_learning)
        self.remember(metric, sources, like, is_learning)
        return metric, []

    def remember(
        self, metric: Metric, sources: list[Tensor], like: Tensor, is_learning: bool
    ) -> None:
        self._cache[like.dtype, like.device] = _Factorisation(metric, sources, is_learning)

    def forget(self) -> None:
        self._cache = {}

    def extra_repr(self) -> str:
        return self.kind.replace("_", " ")

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_cache": {}, "_source": None}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Overlap:
        self.forget()
        nn.Module._apply(self, lambda tensor: self._converted(tensor, fn), recurse)
        return self

    def _converted(self, tensor: Tensor, fn: Callable[[Tensor], Tensor]) -> Tensor:
        """Follow `to` and its kin, as far as that leaves S whole. `to_empty` only moves it."""
        device = fn(torch.empty(0, dtype=torch.float32, device=tensor.device)).device
        if not self._may_go_to(tensor, device):
            return tensor
        moved = fn(tensor)
        dtype = moved.dtype if self._may_become(tensor, moved.dtype) else tensor.dtype
        return moved.to(dtype) if tensor.is_meta else tensor.to(device, dtype)

    def _may_go_to(self, tensor: Tensor, device: torch.device) -> bool:
        # No `reset_parameters` could bring a given S back from the meta device.
        return device.type != "meta" and (has_double(device) or not is_double(tensor.dtype))

    def _may_become(self, tensor: Tensor, dtype: torch.dtype) -> bool:
        return dtype in DTYPES and (dtype.is_complex or not tensor.is_complex())

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        # With nothing stored, a constrained model's state is exactly the plain model's.
        if self.tensors:
            destination[prefix + "format_version"] = self.format_version

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        version = state_dict.pop(prefix + "format_version", FORMAT_VERSION)
        saved_kind = kind_in(state_dict, prefix)
        mismatch = (
            f"{prefix[:-1]}: the checkpoint's overlap is {saved_kind!r}, "
            f"but the model's is {self.kind!r}"
        )
        if fault := _version_fault(version, prefix[:-1]):
            error_msgs.append(fault)
        elif saved_kind not in ("identity", self.kind):
            error_msgs.append(mismatch)
        elif saved_kind == "identity" and self.tensors:
            missing_keys.append(mismatch)  # strict=False may still start from plain weights
        else:
            findings = missing_keys, unexpected_keys, error_msgs
            super()._load_from_state_dict(state_dict, prefix, local_metadata, strict, *findings)


def _version_fault(version: Any, what: str) -> str | None:
    if round(float(version)) <= FORMAT_VERSION:
        return None
    return (
        f"{what} was saved in format version {float(version):g}, and this gen_stiefel reads up to "
        f"{FORMAT_VERSION}: upgrade gen_stiefel"
    )


def kind_in(state_dict: Mapping[str, Any], prefix: str) -> str:
    """Return the kind of the overlap that was saved under `prefix`."""
    saved = (kind for key, kind in _KIND_OF_KEY.items() if prefix + key in state_dict)
    return next(saved, "identity")


def condition_of(metric: Metric, n: int, like: Tensor) -> float:
    return _largest_eigenvalue(metric.apply, n, like) * _largest_eigenvalue(metric.solve, n, like)


def _largest_eigenvalue(hermitian_map: Callable[[Tensor], Tensor], n: int, like: Tensor) -> float:
    if n <= EXACT_CONDITION_UP_TO:
        basis = torch.eye(n, dtype=like.dtype, device=like.device)
    else:
        basis = block = torch.linalg.qr(probes(n, like.dtype, like.device)).Q
        for _ in range(_KRYLOV_BLOCKS - 1):
            basis = torch.linalg.qr(torch.cat([basis, hermitian_map(block)], -1)).Q
            block = basis[:, -block.shape[-1] :]
    return float(torch.linalg.eigvalsh(widen(basis.mH @ hermitian_map(basis)))[-1])


def _alike(these: list[Tensor], those: list[Tensor]) -> bool:
    return all(
        (a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device)
        for a, b in zip(these, those, strict=True)
    )
