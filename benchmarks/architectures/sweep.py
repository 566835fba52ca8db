"""Constrain each architecture, and judge the result: python -m benchmarks.architectures.sweep"""

import statistics
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import safetensors.torch
import torch
import transformers
import tyro
from torch import Tensor, nn

import gen_stiefel as gs
from benchmarks.architectures.catalogue import ARCHITECTURES, Architecture
from benchmarks.architectures.dataflow import Use, watch
from gen_stiefel.layers.fused import LAYOUTS, fused_views

_CHOICE: dict[str, Any] = {"weights": "*", "init": "keep", "overlap": "diagonal"}


@dataclass
class Verdict:
    share: float = 0.0  # of the hidden matrices' entries that are constrained
    cut: int = 0  # weights that are cut into their projections
    error: float = 0.0
    entries: set[str] = field(default_factory=set)  # of the table of fused layers
    faults: list[str] = field(default_factory=list)


def judge(architecture: Architecture) -> Verdict:
    torch.manual_seed(0)
    model, verdict = architecture.build().eval(), Verdict()
    for param in model.parameters():  # as if trained: no zeros, and no two weights alike
        param.data += 0.02 * torch.randn_like(param)
    uses, last = watch(model, lambda: architecture.outputs(model))
    before = architecture.outputs(model)
    verdict.entries = {entry for entry, _, _ in fused_views(model)}

    taken = {name: model.get_parameter(name) for name in gs.constrain(model, **_CHOICE).constrained}
    if not torch.equal(architecture.outputs(model), before):
        verdict.faults.append("the outputs changed")
    hidden = uses.keys() - ({last} if architecture.has_head else set())
    sizes = {name: len(uses[name].filter) for name in hidden}
    verdict.share = sum(sizes.get(name, 0) for name in taken) / sum(sizes.values())
    for name, weight in taken.items():
        if name in uses:
            _judge_cut(name, weight, uses[name], verdict)
        else:
            verdict.faults.append(f"{name} is not used as a linear map")

    verdict.error = _error_after_training(model, architecture, taken)
    if not verdict.error < 1e-5:
        verdict.faults.append(f"training left an error of {verdict.error:.1e}")
    saved, loaded = model.state_dict(), _reloaded(model, architecture).state_dict()
    if saved.keys() != loaded.keys() or not all(saved[key].equal(loaded[key]) for key in saved):
        verdict.faults.append("saving and reloading is not exact")
    return verdict


def _judge_cut(name: str, weight: Any, use: Use, verdict: Verdict) -> None:
    """Our filters must be the pass's, and our blocks its matrices or their projections."""
    numbers = torch.arange(weight.numel()).view(weight.shape)
    block, row = torch.empty(2, weight.numel(), dtype=torch.int64)
    for view, part in weight.manifold.parts:
        matrices = part.to_points(view(numbers))
        rows = matrices if part.layout.transposed else matrices.mT
        row[rows], block[rows] = rows.amin(-1, keepdim=True), rows.amin((-2, -1), keepdim=True)

    def agree(these: Tensor, those: Tensor) -> bool:
        these, those = (t[use.filter >= 0].unique(return_inverse=True)[1] for t in (these, those))
        return bool(len((these * len(those) + those).unique()) - 1 == these.max() == those.max())

    if not agree(row, use.filter):
        verdict.faults.append(f"{name} has its filters on the wrong side")
    elif agree(block, use.matrix):
        return
    elif agree(block, use.projection):
        verdict.cut += 1
    else:
        verdict.faults.append(f"{name} is cut wrongly")


def _error_after_training(model: nn.Module, architecture: Architecture, taken: Any) -> float:
    gs.constraint_error(model)
    start = {name: weight.detach().clone() for name, weight in taken.items()}
    optimizer = gs.optim.CayleyMuon(gs.param_groups(model, 0.01, overlap_lr=0.01))
    for _ in range(3):
        optimizer.zero_grad()
        architecture.outputs(model).square().mean().backward()
        optimizer.step()
    if 2 * sum(weight.equal(start[name]) for name, weight in taken.items()) > len(taken):
        return torch.nan  # a constraint that holds because nothing moved proves nothing
    return gs.constraint_error(model)


def _reloaded(model: Any, architecture: Architecture) -> nn.Module:
    with tempfile.TemporaryDirectory() as folder:
        if isinstance(model, transformers.PreTrainedModel):
            model.save_pretrained(folder)
            again = type(model).from_pretrained(folder)
            gs.constrain(again, **_CHOICE)
        else:
            safetensors.torch.save_model(model, file := f"{folder}/model.safetensors")
            again = architecture.build()
            safetensors.torch.load_model(again, file, strict=False)
            gs.constrain(again, **_CHOICE, checkpoint=file)
    return again


def main(only: tuple[str, ...] = ()) -> None:
    """Print a row for each architecture, and a summary. The exit status is 1 after any fault."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    verdicts = {}
    for name in only or ARCHITECTURES:
        verdicts[name] = v = judge(ARCHITECTURES[name])
        print(
            f"{name:22}{v.share:7.1%}{v.cut:3} cut  {v.error:.0e}", *v.faults, sep="  ", flush=True
        )
    shares = sorted((v.share, name) for name, v in verdicts.items())
    faults = [fault for v in verdicts.values() for fault in v.faults]
    if not only:
        seen = set().union(*(v.entries for v in verdicts.values()))
        faults += [f"no architecture checks {entry}" for entry in LAYOUTS.keys() - seen]
    families = Counter(ARCHITECTURES[name].family for name in verdicts)
    print(
        f"{len(verdicts)} architectures: {dict(families)}",
        f"hidden entries constrained: median {statistics.median(s for s, _ in shares):.1%}, "
        f"lowest {shares[0][0]:.1%} ({shares[0][1]}), "
        f"{sum(share >= 0.95 for share, _ in shares)} at 95% or more",
        f"{sum(v.cut for v in verdicts.values())} weights cut into their projections",
        f"largest error after training: {max(v.error for v in verdicts.values()):.1e}",
        f"{len(faults)} faults",
        *faults,
        sep="\n",
    )
    sys.exit(bool(faults))


if __name__ == "__main__":
    tyro.cli(main)
