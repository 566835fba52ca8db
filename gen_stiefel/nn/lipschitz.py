"""Bounding a model's Lipschitz constant, by following its input through torch's operations."""

import math
import traceback
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from gen_stiefel.nn.isometries import max_min
from gen_stiefel.nn.lipschitz_rules import RULES, NoBound, Varying, aten


def lipschitz_bound(model: nn.Module, example: Tensor) -> float:
    """Return an L with ‖model(x) − model(y)‖₂ ≤ L·‖x − y‖₂, for all x and y shaped like `example`.

    It is computed from the weights as they are, in double precision, and trusts no constraint. The
    layers' norms multiply, and the branches of a sum add. The model's own rounding is not counted.

    Args:
        model: in evaluation mode, if it has batch normalisation or dropout.
        example: a batch of one input. Its values do not matter.

    Raises:
        ValueError: names an operation with no known bound, and the layer that called it.

    Example:
        >>> model = nn.Sequential(nn.Linear(2, 2), nn.ReLU())
        >>> model[0].weight.data = torch.tensor([[3.0, 0.0], [0.0, -4.0]])
        >>> round(lipschitz_bound(model, torch.zeros(1, 2)), 6)
        4.0
    """
    if not isinstance(example, Tensor) or not example.is_floating_point() or not example.numel():
        raise TypeError("example must be a batch of one input, as a floating-point tensor")
    tracer = _Tracer()
    try:
        # In inference mode an operation such as `pad` arrives whole, and not in its parts.
        with torch.inference_mode():
            x = tracer.follow(example.clone(), 1.0)
            with _Shortcuts(tracer), tracer:
                outputs = tree_leaves(model(x))
            if not (traced := [y for y in outputs if isinstance(y, _Traced)]):
                raise ValueError("the model returned no tensor that depends on its input")
            return math.hypot(*(tracer.read(y).bound for y in traced))
    except NoBound as error:
        names = {id(layer): name for name, layer in model.named_modules() if name}
        callers = [
            frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)
        ]
        places = [f" in {names[id(c)]!r} ({type(c).__name__})" for c in callers if id(c) in names]
        operation = tracer.operation or "the output"
        raise ValueError(f"cannot bound {operation}{''.join(places[-1:])}: {error}") from None


def certified_radius(logits: Tensor, labels: Tensor, bound: float) -> Tensor:
    """Return, for each input, a 2-norm within which no change makes the classifier wrong.

    It is the label's margin over √2·`bound` (Tsuzuku, Sato and Sugiyama, 2018), and 0 for an input
    that is misclassified. So the certified accuracy at a radius r is the share above r.

    Args:
        logits: (..., classes).
        labels: (...).
        bound: the classifier's `lipschitz_bound`.
    """
    if logits.shape[:-1] != labels.shape:
        raise ValueError(f"logits {tuple(logits.shape)} do not fit labels {tuple(labels.shape)}")
    own = labels.unsqueeze(-1)
    margins = logits.gather(-1, own).squeeze(-1) - logits.scatter(-1, own, -math.inf).amax(-1)
    return torch.where(margins > 0, margins / (math.sqrt(2) * bound), 0)


class _Traced(Tensor):
    """A tensor that depends on the input. It has no data, so nothing can read it unseen."""

    example: Tensor
    varying: Varying
    writes: int  # to its memory, when `varying` was found

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        raise RuntimeError("this tensor was made by lipschitz_bound, and has no use outside it")


class _Tracer(TorchDispatchMode):
    """Runs each operation on the example, and applies its rule."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.operation = ""  # the outermost that is running
        self._writes: Counter[int] = Counter()

    def follow(self, example: Tensor, bound: float, wrapped: Varying | None = None) -> _Traced:
        traced: _Traced = Tensor._make_wrapper_subclass(
            _Traced, example.shape, example.stride(), dtype=example.dtype, device=example.device
        )
        traced.example, traced.varying = example, Varying(example.shape, bound, wrapped)
        traced.writes = self._writes[_memory(example)]
        return traced

    def read(self, x: _Traced) -> Varying:
        if x.writes != self._writes[_memory(x.example)]:
            raise NoBound("a tensor was changed in place, through another view of it")
        if not x.is_floating_point():
            raise NoBound(f"a tensor of {x.dtype} depends on the input")
        return x.varying

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        varies = any(isinstance(leaf, _Traced) for leaf in tree_leaves((args, kwargs)))
        is_random = torch.Tag.nondeterministic_seeded in op.tags
        if not varies and not is_random:
            return op(*args, **kwargs)
        outer, self.operation = self.operation, self.operation or op.overloadpacket.__name__
        if op in RULES:
            result = self._apply(op, args, kwargs)
        elif (twin := _out_of_place(op)) in RULES and isinstance(args[0], _Traced):
            result = self._overwrite(args[0], self._apply(twin, args, kwargs))
        else:
            with self:
                result = op.decompose(*args, **kwargs)
            if result is NotImplemented:
                raise NoBound(
                    "it is random. Call model.eval() first"
                    if is_random
                    else "no Lipschitz constant is known for it"
                )
        self.operation = outer
        return result

    def _apply(self, op: Any, args: Any, kwargs: Any) -> Any:
        for leaf in tree_leaves((args, kwargs)):
            is_weight = isinstance(leaf, Tensor) and not isinstance(leaf, _Traced)
            if is_weight and not leaf.isfinite().all():
                raise NoBound("its weights are not finite")
        examples, options = tree_map_only(_Traced, lambda x: x.example, (args, kwargs))
        results = op(*examples, **options)
        arguments, options = tree_map_only(_Traced, self.read, (args, kwargs))
        bound = RULES[op](*arguments, **options)
        wrapped = arguments[0] if op is aten.pad.default and "circular" in args[2:3] else None
        return tree_map_only(Tensor, lambda result: self.follow(result, bound, wrapped), results)

    def _overwrite(self, target: _Traced, result: _Traced) -> _Traced:
        self._writes[_memory(target.example)] += 1
        target.varying, target.writes = result.varying, self._writes[_memory(target.example)]
        return target


class _Shortcuts(TorchFunctionMode):
    """Sees what happens above torch's own operations."""

    def __init__(self, tracer: _Tracer) -> None:
        self._tracer = tracer

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function.__name__ == "__set__" and any(isinstance(x, _Traced) for x in args):
            self._tracer.operation = "an assignment to .data"
            raise NoBound("it replaces a tensor unseen")
        result = function(*args, **(kwargs or {}))
        if function is max_min and isinstance(result, _Traced):
            result.varying = Varying(result.shape, args[0].varying.bound)
        return result


def _memory(example: Tensor) -> int:
    return example.untyped_storage().data_ptr()


def _out_of_place(op: Any) -> Any:
    """Return the twin of an operation that overwrites the values of its first argument."""
    name, _, overload = op.__name__.partition(".")
    if not name.endswith("_") or torch.Tag.inplace_view in op.tags or op.namespace != "aten":
        return None
    return getattr(getattr(aten, name[:-1], None), overload, None)
