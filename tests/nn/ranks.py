"""One of two processes that train our layers, under DDP and then FSDP2."""

import sys

import torch
import torch.distributed as dist
from torch import nn

import gen_stiefel as gs


def trained(wrap, share):
    """Return what a network computes after some steps on this share of each batch."""
    torch.manual_seed(0)
    model = nn.Sequential(
        gs.nn.OrthogonalConv2d(2, 4, 3), nn.Tanh(), nn.Flatten(), gs.nn.WhiteningLinear(16, 3)
    )
    model = wrap(model.double())
    optimizer = gs.optim.CayleySGD(model.parameters(), lr=0.05)
    batches = torch.randn(4, 24, 2, 2, 2, dtype=torch.float64)
    for batch in batches:
        optimizer.zero_grad()
        model(batch[share]).sin().pow(3).mean().backward()
        optimizer.step()
    with torch.no_grad():
        return model.eval()(batches[0])


if __name__ == "__main__":
    from torch.distributed.fsdp import fully_shard

    folder, rank = sys.argv[1], int(sys.argv[2])
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    mesh = dist.init_device_mesh("cpu", (2,))
    wraps = nn.parallel.DistributedDataParallel, lambda model: fully_shard(model, mesh=mesh)
    torch.save([trained(wrap, slice(rank, None, 2)) for wrap in wraps], f"{folder}/{rank}.pt")
    dist.destroy_process_group()
