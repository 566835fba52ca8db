"""Deep CCA with `WhiteningLinear`, beside cca-zoo's losses on the same networks.

    python -m benchmarks.cca_peers --data ~/cifar10 --image-size 16 --batch-size 32

The peer comes with the extra `peers`.
"""

import time
from dataclasses import replace

import torch
import tyro
from torch import nn

from gen_stiefel.experiments.batches import Batches
from recipes import cca


def correlation(name: str, batches: Batches, run: cca.DeepCCA) -> float:
    """Train `name`, which is a method and its settings, and return its held-out correlation."""
    method, *numbers = name.split(",")
    hidden_lr, *own = map(float, numbers)
    if method == "ours":
        chosen = replace(run, euclidean_lr=hidden_lr, lr=own[0])
        return cca.held_out_correlation(cca.deep_cca(batches, chosen), batches)

    from cca_zoo.deep import DCCAEY, objectives

    torch.manual_seed(run.seed)
    model = cca.Halves(batches, run.width, lambda: nn.Linear(run.width, run.components))
    if method == "trace-norm":
        loss = objectives.CCALoss(reg_covar=own[0])
    else:
        peer = DCCAEY(run.components, [nn.Identity(), nn.Identity()])

        def loss(views: list[torch.Tensor]) -> torch.Tensor:
            return peer.loss({"views": views})["objective"]

    cca.train(model, loss, torch.optim.Adam(model.parameters(), hidden_lr), batches, run)
    return cca.held_out_correlation(model, batches)


def main(run: cca.DeepCCA, methods: tuple[str, ...], seeds: tuple[int, ...] = (0,)) -> None:
    """Print each method's total held-out correlation, and its CPU time.

    Args:
        methods: each is ours,RATE,WHITENING_RATE or trace-norm,RATE,RIDGE or
            eckart-young,RATE.
    """
    batches = run.batches()
    for name in methods:
        for seed in seeds:
            start = time.process_time()
            try:
                total = f"{correlation(name, batches, replace(run, seed=seed)):.2f}"
            except torch.linalg.LinAlgError:
                total = "failed in a decomposition"
            seconds = time.process_time() - start
            print(f"{name:<28} batch {run.batch_size}, seed {seed}: {total} in {seconds:.1f} s")


if __name__ == "__main__":
    tyro.cli(main, config=(tyro.conf.OmitArgPrefixes,))
