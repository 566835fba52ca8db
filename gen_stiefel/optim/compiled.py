"""Letting `torch.compile` take a step whole, though a step begins and ends on the host.

Buckets are built while the graph is traced. What must happen at every step (new rates, and
noticing writes) happens in two operators that the compiler cannot see into. So no rate is ever a
constant of the graph, and no scheduler makes it compile again.
"""

import weakref
from typing import Any

import torch
from torch import Tensor

# An operator takes no objects, so each optimizer goes by a name.
_OPTIMIZERS: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
_ON_HOST = [torch.Tag.cudagraph_unsafe]


def register(optimizer: Any) -> str:
    _OPTIMIZERS[handle := hex(id(optimizer))] = optimizer
    return handle


def step(optimizer: Any) -> None:
    # Read as an attribute, the groups would make every rate a constant of the graph.
    handle, groups = optimizer._handle, optimizer.__dict__["param_groups"]
    # Looking at each S here makes a new one compile the step again.
    if (
        not _mark_static(handle)
        or not _assemble(handle, tuple([p.grad is not None for g in groups for p in g["params"]]))
        or _has_overlap(optimizer._assembly)
    ):
        torch.compiler.disable(optimizer._eager_step)()
        return
    assembly = optimizer._assembly
    _prepare(handle, _tensors(assembly))
    for index, bucket in enumerate(assembly.buckets):
        if (errors := bucket.step_()) is not None:
            _send_errors(handle, index, errors, bucket.like)
    for plain in assembly.plain:
        plain.step_()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _mark_static(handle: str) -> bool:
    """As for torch's own optimizers. Only then can the gradient of a geoopt parameter be traced."""
    if not (mark := getattr(torch._dynamo, "mark_static_address", None)):  # which is private
        return False
    for group in _OPTIMIZERS[handle].param_groups:
        for param in group["params"]:
            mark(param, guard=True)
    return True


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _assemble(handle: str, have_gradients: tuple[bool, ...]) -> bool:
    """Build the buckets, and say whether a graph can hold their step."""
    optimizer = _OPTIMIZERS[handle]
    with torch.no_grad():
        assembly = optimizer._assembled(have_gradients, for_graph=True)
        reads = any(bucket.plan.corrections is None for bucket in assembly.buckets)
        if reads or assembly.owners or _has_overlap(assembly):
            return False
        optimizer._prepare(assembly, for_graph=True)
    return True


@torch.library.custom_op("gen_stiefel::prepare_step", mutates_args=["tensors"], tags=_ON_HOST)
def _prepare(handle: str, tensors: list[Tensor]) -> None:
    optimizer = _OPTIMIZERS[handle]
    optimizer._prepare(optimizer._assembly, for_graph=True)
    # A compiler may hand over copies, and go on from those.
    for given, own in zip(tensors, _tensors(optimizer._assembly), strict=True):
        if given.data_ptr() != own.data_ptr():
            given.copy_(own)


@torch.library.custom_op("gen_stiefel::send_errors", mutates_args=["anchor"], tags=_ON_HOST)
def _send_errors(handle: str, index: int, errors: Tensor, anchor: Tensor) -> None:
    """The graph would drop an operator that changed nothing, so it claims to change `anchor`."""
    _OPTIMIZERS[handle]._assembly.buckets[index].send_errors(errors.clone())


def _tensors(assembly: Any) -> list[Tensor]:
    return [tensor for bucket in assembly.buckets + assembly.plain for tensor in bucket.tensors()]


def _has_overlap(assembly: Any) -> bool:
    return any(part.has_overlap for bucket in assembly.buckets for part in bucket.parts)
