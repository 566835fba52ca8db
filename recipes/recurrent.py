"""Long memory from an orthogonal recurrent weight: python recipes/recurrent.py

In the copy task (Arjovsky, Shah and Bengio, 2016) a network reads ten symbols, waits, and must
repeat them on cue. An orthogonal weight neither shrinks nor stretches the state while it waits.
"""

import math
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations

import gen_stiefel as gs
from gen_stiefel.experiments.cli import run_recipe
from gen_stiefel.experiments.console import progress_bar
from gen_stiefel.experiments.errors import Diverged, ExperimentError
from gen_stiefel.experiments.settings import flag
from gen_stiefel.experiments.world import take_device

LENGTH, ALPHABET = 10, 8
BLANK, CUE = 0, ALPHABET + 1


@dataclass(frozen=True)
class CopyTask:
    delay: int = 200
    """Steps between the last symbol and its cue."""
    hidden: int = 64
    method: Literal["muon", "matrix_exp", "cayley", "householder"] = "muon"
    """muon is CayleyMuon. The others are the maps of torch's `orthogonal`, with Adam."""
    lr: float | None = None
    """Rate of the recurrent weight: 0.5/delay, or with Adam 0.04/delay."""
    bias_lr: float | None = None
    """Rate of modReLU's bias: 0.1/delay."""
    euclidean_lr: float = 0.1
    """Rate of the input and output layers."""
    steps: int = 200
    batch_size: int = 32
    seed: int = 0
    device: str = "auto"

    def __post_init__(self) -> None:
        for name in ("delay", "hidden", "lr", "bias_lr", "euclidean_lr", "steps", "batch_size"):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise ExperimentError(f"{flag(name)} must be positive and finite, not {value}.")


class OrthogonalRNN(nn.Module):
    """h ← modReLU(Wh + Ux), where modReLU shifts each entry's magnitude and keeps its sign."""

    def __init__(self, hidden: int) -> None:
        super().__init__()
        # A blank adds nothing: any input would pile up while the network waits.
        self.read = nn.Embedding(ALPHABET + 2, hidden, padding_idx=BLANK)
        self.recurrent = nn.Linear(hidden, hidden, bias=False)
        self.bias = nn.Parameter(torch.zeros(hidden))
        self.write = nn.Linear(hidden, ALPHABET + 1)
        nn.init.normal_(self.read.weight, std=0.5)
        nn.init.zeros_(self.read.weight[BLANK])
        nn.init.orthogonal_(self.recurrent.weight)

    def forward(self, symbols: Tensor) -> Tensor:
        """Map (time, batch) symbols to (time, batch, classes) scores."""
        inputs, weight = self.read(symbols), self.recurrent.weight.T
        states = [torch.zeros_like(inputs[0])]
        for x in inputs:
            z = torch.addmm(x, states[-1], weight)
            states.append(z.sign() * (z.abs() + self.bias).relu())
        scores: Tensor = self.write(torch.stack(states[1:]))
        return scores


def sequences(count: int, delay: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return inputs and targets, shaped (time, count)."""
    inputs, targets = torch.full((2, delay + 2 * LENGTH, count), BLANK, device=device)
    inputs[:LENGTH] = targets[-LENGTH:] = torch.randint_like(inputs[:LENGTH], 1, CUE)
    inputs[-LENGTH - 1] = CUE
    return inputs, targets


def build_optimizer(model: OrthogonalRNN, run: CopyTask) -> torch.optim.Optimizer:
    if run.method == "muon":
        gs.constrain(model.recurrent, init="project")
    else:
        parametrizations.orthogonal(model.recurrent, orthogonal_map=run.method)
    # What acts at every time step needs a rate that falls with their number.
    lr = run.lr or (0.5 if run.method == "muon" else 0.04) / run.delay
    groups: list[Any] = [
        {"params": model.recurrent.parameters(), "lr": lr},
        {"params": [model.bias], "lr": run.bias_lr or 0.1 / run.delay},
        {"params": [*model.read.parameters(), *model.write.parameters()], "lr": run.euclidean_lr},
    ]
    return gs.optim.CayleyMuon(groups) if run.method == "muon" else torch.optim.Adam(groups)


def train(run: CopyTask) -> OrthogonalRNN:
    device = take_device(run.device)
    torch.manual_seed(run.seed)
    model = OrthogonalRNN(run.hidden).to(device)
    optimizer = build_optimizer(model, run)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, run.steps)
    with progress_bar() as bar:
        for _ in bar.track(range(run.steps), description="Copying"):
            inputs, targets = sequences(run.batch_size, run.delay, device)
            optimizer.zero_grad()
            loss = F.cross_entropy(model(inputs).flatten(0, 1), targets.flatten())
            if not loss.isfinite():
                raise Diverged(f"The run diverged: the loss is {loss.item()}. Try lower rates.")
            loss.backward()
            optimizer.step()
            scheduler.step()
    return model


@torch.no_grad()
def recall(model: OrthogonalRNN, delay: int, count: int = 1000) -> float:
    """Return the share of the symbols of new sequences that the model repeats rightly."""
    inputs, targets = sequences(count, delay, model.bias.device)
    return float((model(inputs).argmax(-1) == targets)[-LENGTH:].float().mean())


def main(run: CopyTask) -> float:
    """Train on the copy task, and print the recall."""
    share = recall(train(run), run.delay)
    print(f"Recall after {run.delay} steps: {share:.1%} (chance is {1 / ALPHABET:.1%})")
    return share


if __name__ == "__main__":
    run_recipe(main)
