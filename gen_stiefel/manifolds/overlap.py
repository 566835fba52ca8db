"""How users give an overlap S, and how a manifold stores it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn

from gen_stiefel.geometry.factors import (
    Dense,
    Diagonal,
    KroneckerProduct,
    Learnable,
    Triangular,
    cholesky_factor,
)
from gen_stiefel.geometry.overlap import IDENTITY, Implicit, LinearMap, Overlap
from gen_stiefel.geometry.precision import DTYPES, widen
from gen_stiefel.geometry.sparse import Sparse
from gen_stiefel.manifolds import validation

FORMAT_VERSION = 1

# The tensors of each kind, stored as f"{kind}_{part}". The first three are learnable factors R.
_PARTS = {
    "diagonal": ("factor",),
    "dense": ("factor",),
    "kronecker": ("channels", "space"),
    "fixed_diagonal": ("entries",),
    "fixed_dense": ("matrix",),
    "fixed_kronecker": ("left", "right"),
    "fixed_sparse": ("values", "columns", "row_starts"),
    "identity": (),
    "operator": (),
}
LEARNABLE: dict[str, Callable[..., Learnable]] = {
    "diagonal": Diagonal,
    "dense": Dense,
    "kronecker": KroneckerProduct,
}


@dataclass(frozen=True, eq=False)
class Kronecker:
    """S = A ⊗ B, as `torch.kron` would form it. For a kernel, A is c_in×c_in and B is hw×hw."""

    A: Any
    B: Any


@dataclass(frozen=True, eq=False)
class Operator:
    """An n×n overlap known by its action: `apply` gives SX and `solve` gives S⁻¹X.

    Both receive (n, k) tensors, may return tensors or arrays, and need not support autograd.
    """

    n: int
    apply: LinearMap
    solve: LinearMap

    def __post_init__(self) -> None:
        if not isinstance(self.n, Integral) or self.n < 1:
            raise ValueError(f"an operator's size n must be a positive integer, not {self.n!r}")
        if not (callable(self.apply) and callable(self.solve)):
            raise TypeError("an operator's apply and solve must be callable")


class StoredOverlap(nn.Module):
    """The tensors of an overlap, and the cached factorisation of their present values.

    They are frozen parameters, not buffers, because DDP sends every buffer at every step.
    """

    format_version = FORMAT_VERSION  # torch.distributed.checkpoint looks each key up by name

    def __init__(
        self, kind: str, n: int | None, *tensors: Tensor, operator: Operator | None = None
    ) -> None:
        super().__init__()
        self.kind, self.n, self.operator = kind, n, operator
        for part, tensor in zip(_PARTS[kind], tensors, strict=True):
            self.register_parameter(f"{kind}_{part}", nn.Parameter(tensor, requires_grad=False))
        self._is_learning = False
        self._forms: dict[tuple[torch.dtype, torch.device], Overlap] = {}
        self._stamp: object = None

    @classmethod
    def fixed(cls, S: Any) -> "StoredOverlap":
        """Check and copy any of the forms in which users give S."""
        if isinstance(S, StoredOverlap):
            return S
        if S is None:
            return cls("identity", None)
        if isinstance(S, Operator):
            return cls("operator", int(S.n), operator=S)
        if isinstance(S, Kronecker):
            a, b = (
                part.diag() if part.dim() == 1 else part
                for part in (
                    validation.checked_dense(S.A, "Kronecker's A"),
                    validation.checked_dense(S.B, "Kronecker's B"),
                )
            )
            return cls("fixed_kronecker", len(a) * len(b), a, b)
        if validation.is_sparse(S):
            values, *indices = validation.checked_sparse(S)
            # Integer parameters would break requires_grad_ and weight averaging.
            return cls("fixed_sparse", S.shape[0], values, *(index.double() for index in indices))
        s = validation.checked_dense(S)
        return cls("fixed_diagonal" if s.dim() == 1 else "fixed_dense", len(s), s)

    @classmethod
    def learnable(cls, kind: str, weight: Tensor) -> "StoredOverlap":
        """Start at S = I, for a layer with this weight."""
        stored = cls(kind, weight[0].numel(), *map(weight.new_empty, factor_shapes(kind, weight)))
        stored.reset_parameters()
        return stored

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for tensor in self._parameters.values() if tensor is not None]

    @property
    def factors(self) -> list[Tensor]:
        """The tensors that an "overlap" group can learn."""
        return self.tensors if self.kind in LEARNABLE else []

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Put a learnable overlap back at S = I."""
        for factor in self.factors:
            (factor.zero_().diagonal() if factor.dim() == 2 else factor).fill_(1)

    def form(self, like: Tensor) -> Overlap:
        """Return S as a linear map for tensors of this dtype and device, factored once."""
        if self.kind == "identity":
            return IDENTITY
        if (stamp := self._take_stamp()) != self._stamp:
            self._forms, self._stamp = {}, stamp
        key = (like.dtype, like.device)
        if key not in self._forms:
            with torch.inference_mode(False), torch.no_grad():
                self._forms[key] = self._build_form(like)
        return self._forms[key]

    def set_learning(self, is_learning: bool) -> None:
        """Say whether R changes at every step, which decides how it is factored."""
        if is_learning != self._is_learning:
            self._is_learning, self._forms = is_learning, {}

    def adopt(self, form: Learnable) -> None:
        """Store the factors of `form`, and keep its factorisation for the next step."""
        for factor, value in zip(self.factors, form.factors, strict=True):
            factor.copy_(value)
        like = self.factors[0]
        form.hold(*(factor.detach() for factor in self.factors))
        self._forms, self._stamp = {(like.dtype, like.device): form}, self._take_stamp()

    def _take_stamp(self) -> object:
        # Writes through .data leave no version behind. On the CPU, a sum finds them cheaply.
        return [
            (t.data_ptr(), t.is_inference() or t._version, t.is_cpu and t.detach().sum().item())
            for t in self.tensors
        ]

    def _build_form(self, like: Tensor) -> Overlap:
        tensors = [tensor.detach() for tensor in self.tensors]
        if any(tensor.is_complex() for tensor in tensors) and not like.is_complex():
            raise TypeError(f"S is complex, so points must be complex too, not {like.dtype}")
        if self.operator is not None:
            operator = Implicit(self.operator.apply, self.operator.solve)
            validation.check_operator(operator, self.operator.n, like)
            return operator
        if self.kind == "fixed_sparse":
            return Sparse(tensors[0], *(index.round().long() for index in tensors[1:]))
        if self.kind in LEARNABLE:
            form = LEARNABLE[self.kind](*(tensor.to(like) for tensor in tensors))
            return form.while_learning() if self._is_learning else form
        if self.kind == "fixed_diagonal":
            return Diagonal(widen(tensors[0]).sqrt().to(like))
        roots = [cholesky_factor(t.to(like.device), like.dtype) for t in tensors]
        return Triangular(*roots) if len(roots) == 1 else KroneckerProduct(*roots)

    def extra_repr(self) -> str:
        return self.kind.replace("_", " ")

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_forms": {}, "_stamp": None}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "StoredOverlap":
        def move_without_rounding(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            loses = moved.dtype not in DTYPES or (tensor.is_complex() and not moved.is_complex())
            is_index = any(tensor is index for index in indices)
            return (
                tensor.to(moved.device)
                if loses or (is_index and moved.dtype != tensor.dtype)
                else moved
            )

        indices = self.tensors[1:] if self.kind == "fixed_sparse" else []
        self._forms = {}
        nn.Module._apply(self, move_without_rounding, recurse)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        # With nothing stored, a constrained model's state is exactly the plain model's.
        if self.tensors:
            destination[prefix + "format_version"] = torch.tensor(FORMAT_VERSION)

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
        version = float(state_dict.pop(prefix + "format_version", FORMAT_VERSION))
        saved_kind = _kind_in(state_dict, prefix)
        mismatch = (
            f"{prefix[:-1]}: the checkpoint's overlap is {saved_kind!r}, "
            f"but the model's is {self.kind!r}"
        )
        if round(version) > FORMAT_VERSION:
            error_msgs.append(
                f"{prefix[:-1]} was saved in format version {version:g}, and this gen_stiefel "
                f"reads up to {FORMAT_VERSION}: upgrade gen_stiefel"
            )
        elif saved_kind not in ("identity", self.kind):
            error_msgs.append(mismatch)
        elif saved_kind == "identity" and self.tensors:
            missing_keys.append(mismatch)  # strict=False may still start from plain weights
        else:
            super()._load_from_state_dict(
                state_dict,
                prefix,
                local_metadata,
                strict,
                missing_keys,
                unexpected_keys,
                error_msgs,
            )


def factor_shapes(kind: str, weight: Tensor) -> list[tuple[int, ...]]:
    """Return the shapes of a learnable overlap's factors, for a layer with this weight."""
    n, channels = weight[0].numel(), weight.shape[1]
    shapes: dict[str, list[tuple[int, ...]]] = {
        "diagonal": [(n,)],
        "dense": [(n, n)],
        "kronecker": [(channels, channels), (n // channels, n // channels)],
    }
    return shapes[kind]


def _kind_in(state_dict: Mapping[str, Any], prefix: str) -> str:
    saved = (
        kind
        for kind, parts in _PARTS.items()
        if any(f"{prefix}{kind}_{part}" in state_dict for part in parts)
    )
    return next(saved, "identity")
