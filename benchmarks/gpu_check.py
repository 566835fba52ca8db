"""Check the library on a GPU, in minutes and with no network: python -m benchmarks.gpu_check"""

import json
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import torch
import tyro

from benchmarks import suites
from benchmarks.timing import Case, describe_machine, measure
from benchmarks.training import beside_muon, training
from benchmarks.workloads import workloads

Part = Literal["tests", "steps", "training"]
ROOT = Path(__file__).parents[1]
TEST_SECONDS = 240  # the other parts take a few dozen steps each
TURNS = 5
LARGE_AND_SMALL = [suites.WRN, "ResNet-50", "transformer", suites.CNN]


def run_tests(device: torch.device, small: bool) -> dict[str, Any]:
    command = [sys.executable, "-m", "pytest", "-q", "tests/integration/test_cuda.py"]
    command += [f"--device={device}", f"--steps={5 if small else 300}"]
    finished = subprocess.run(
        command, cwd=ROOT, capture_output=True, text=True, timeout=TEST_SECONDS
    )
    output = (finished.stdout + finished.stderr).splitlines()
    return {"passed": finished.returncode == 0, "output": output}


def time_steps(device: torch.device, small: bool) -> dict[str, Any]:
    names = ["one 144×16 layer"] if small else LARGE_AND_SMALL
    return {name: _timed(suites.steps(workloads()[name], device), device) for name in names}


def time_training(device: torch.device, small: bool) -> dict[str, Any]:
    network, batch = ("small", 4) if small else ("wrn-28-10", 128)
    cases = [(training, network), (beside_muon, network), *[(beside_muon, "gpt2")] * (not small)]
    return {
        f"{suite.__name__}, {name}": _timed(suite(name, device, batch), device)
        for suite, name in cases
    }


def _timed(case: Case, device: torch.device) -> dict[str, Any]:
    results = measure(case.contenders, device, TURNS)
    for ours, rivals in case.rivals.items():
        for rival in rivals:
            ratio = results[ours]["seconds"] / results[rival]["seconds"]
            results[ours][f"time over that of {rival}"] = round(ratio, 3)
    return results


PARTS: dict[Part, Callable[[torch.device, bool], dict[str, Any]]] = {
    "tests": run_tests,
    "steps": time_steps,
    "training": time_training,
}


def main(
    only: tuple[Part, ...] = tuple(PARTS),
    device: str = "cuda",
    small: bool = False,
    out: Path = Path("runs/gpu-check.json"),
) -> None:
    """Run the CUDA tests, time our steps beside the peers, and time whole training steps.

    Args:
        only: the parts to run. What `out` holds of the others is kept.
        small: take tiny inputs, to try the check itself.
    """
    target = torch.device(device)
    if target.type == "cuda" and not torch.cuda.is_available():
        sys.exit("torch sees no CUDA GPU. To try the check itself, pass --device cpu --small.")
    report = json.loads(out.read_text()) if out.exists() else {}
    out.parent.mkdir(parents=True, exist_ok=True)
    for part in only:
        try:
            results = PARTS[part](target, small)
        except Exception as error:  # on a borrowed GPU, the other parts are still worth having
            results = {"passed": False, "error": repr(error)}
        report[part] = {"passed": True, "machine": describe_machine(target), **results}
        out.write_text(json.dumps(report, indent=1))
        print(part, json.dumps(report[part], indent=1, ensure_ascii=False), flush=True)
    failed = [part for part in only if not report[part]["passed"]]
    print(f"Wrote {out}")
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    tyro.cli(main)
