"""Fusing an update of rows into one kernel, where torch.compile can."""

import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import fx

FUSE_FROM_ENTRIES = 2**21  # compiling takes seconds, which only this many weights earn back
_OPTIONS: dict[str, Any] = {
    "cpp.dynamic_threads": True,  # or the first layer decides, and a small one gets one thread
    # Arithmetic is cheaper than a temporary of the weights' size.
    "realize_reads_threshold": 99,
    "realize_cpu_acc_reads_threshold": 99,
    "realize_opcount_threshold": 999,
}
_can_fuse = True


def run_fused(update_: Callable[..., object], *arguments: Any) -> None:
    global _can_fuse
    if _can_fuse:
        try:
            _compiled(update_)(*arguments)
            return
        except Exception as error:  # raised while compiling, before anything is written
            _can_fuse = False
            message = f"torch.compile failed, so steps will be slower: {error!r:.200}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
    update_(*arguments)


@cache
def _compiled(update_: Callable[..., object]) -> Callable[..., object]:
    compiled: Callable[..., object] = torch.compile(update_, dynamic=True, backend=_by_rows)
    return compiled


def _by_rows(graph: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
    """Inductor, with each row's coefficients as outputs, or it would find them for each entry."""

    def width(node: fx.Node) -> Any:
        shape: Any = getattr(node.meta.get("example_value"), "shape", ())
        return shape[-1] if len(shape) == 2 else None

    coefficients = [
        node
        for node in graph.graph.nodes
        if node.op != "placeholder"
        and type(width(node)) is int  # a row's length is symbolic
        and any(isinstance(width(user), torch.SymInt) for user in node.users)
    ]
    output = graph.graph.output_node()
    results: Any = output.args[0]
    output.args = ((*results, *coefficients),)
    graph.recompile()
    compiled: Any = torch._inductor.compile(graph, inputs, _OPTIONS)
    return lambda *arguments: compiled(*arguments)[: len(results)]
