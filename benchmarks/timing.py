"""Timing contenders side by side: one process, taking turns, reporting medians."""

import os
import platform
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler announces each start and stop

_SHORTEST_SAMPLE = 0.05  # seconds; quicker calls are repeated within a turn
_SLOW = 2.0  # seconds; slower calls get three turns
_VERY_SLOW = 10.0  # and these get one


@dataclass
class Contender:
    run: Callable[[], object]
    error: Callable[[], float] | None = None
    unsettle: Callable[[], object] | None = None  # called, untimed, before a turn of many calls


@dataclass
class Case:
    name: str
    contenders: dict[str, Contender]
    # Each of ours, and the contenders whose fastest it is compared with.
    rivals: dict[str, list[str]] = field(default_factory=dict)


def captured(contender: Contender) -> Contender:
    """Replay a contender as a CUDA graph."""
    contender.run()  # which builds its state
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        contender.run()
    # A graph holds addresses, and does not keep the contender's tensors alive.
    return Contender(lambda _=contender: graph.replay(), contender.error)


def describe_machine(device: torch.device, peers: Sequence[str] = ("geoopt", "pogo-torch")) -> str:
    if device.type == "cuda":
        hardware = torch.cuda.get_device_name(device)
    else:
        capability = torch.backends.cpu.get_cpu_capability()
        hardware = f"{platform.machine()} CPU ({capability}), {torch.get_num_threads()} threads"
    return "; ".join([hardware, *(f"{name} {version(name)}" for name in ("torch", *peers))])


def measure(contenders: dict[str, Contender], device: torch.device, turns: int) -> dict[str, Any]:
    """Return each contender's median seconds, peak temporary bytes and constraint error."""
    calls, samples = {}, {name: [] for name in contenders}
    for name, contender in contenders.items():
        warm = _seconds(contender.run, 1, device)  # state and compilation
        if warm < _SLOW:
            warm = _seconds(contender.run, 1, device)
        calls[name] = max(1, int(_SHORTEST_SAMPLE / warm))
    for turn in range(turns):
        for name, contender in contenders.items():
            if contender.unsettle and calls[name] > 1:
                contender.unsettle()
            least = min(samples[name], default=0.0)
            if least < _SLOW or (turn < 3 and least < _VERY_SLOW):
                samples[name].append(_seconds(contender.run, calls[name], device))
    return {
        name: {
            "seconds": statistics.median(samples[name]),
            "peak_bytes": _peak_bytes(contender.run, device),
            "error": contender.error and contender.error(),
        }
        for name, contender in contenders.items()
    }


def _seconds(run: Callable[[], object], calls: int, device: torch.device) -> float:
    _wait(device)
    start = time.perf_counter()
    for _ in range(calls):
        run()
    _wait(device)
    return (time.perf_counter() - start) / calls


def _wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _peak_bytes(run: Callable[[], object], device: torch.device) -> int:
    """Return the most that one call allocates through torch, beyond what it began with."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        run()
        return torch.cuda.max_memory_allocated(device) - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        run()
    events = [e for e in recording.profiler.kineto_results.events() if e.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak
