"""Small models, problems and measurements that several test files share."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import scipy.sparse
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import gen_stiefel as gs

import geoopt

OURS = [gs.optim.CayleySGD, gs.optim.CayleyAdam, gs.optim.GrassmannSGD, gs.optim.GrassmannAdam]
OURS += [gs.optim.CayleyMuon, gs.optim.GrassmannMuon]
STOCK = [geoopt.optim.RiemannianSGD, geoopt.optim.RiemannianAdam]
LEARNABLE = ["diagonal", "kronecker", "dense"]
FORMS = ["identity", "diagonal", "dense", "kronecker", "sparse", "operator"]
LIMIT = {torch.float32: 1e-5, torch.float64: 1e-12, torch.complex64: 1e-5, torch.complex128: 1e-12}


def manifold_for(optimizer):
    return "grassmann" if optimizer.__name__.startswith("Grassmann") else "stiefel"


def spd(n, condition=10.0, dtype=torch.float64):
    wide = torch.promote_types(dtype, torch.float64)
    basis = torch.linalg.qr(torch.randn(n, n, dtype=wide)).Q
    s = (basis * torch.tensor(np.geomspace(1, condition, n))) @ basis.mH
    return ((s + s.mH) / 2).to(dtype)


def overlap(form, n, condition=10.0, dtype=torch.float64):
    """Return an S in this form. A Kronecker product needs n to be a multiple of 3."""
    if form == "identity":
        return None
    if form == "diagonal":
        return torch.tensor(np.geomspace(1, condition, n)).to(dtype.to_real())
    if form == "kronecker":
        return gs.Kronecker(spd(n // 3, condition**0.5, dtype), spd(3, condition**0.5, dtype))
    s = spd(n, condition, dtype)
    if form == "operator":
        return gs.Operator(n, lambda x: s @ x, lambda x: torch.linalg.solve(s, x))
    return scipy.sparse.csr_array(s.numpy()) if form == "sparse" else s


def dense(s, n, dtype=torch.float64):
    """Write any S out as a double-precision matrix, without the code under test."""
    if s is None:
        s = torch.eye(n)
    elif isinstance(s, gs.Kronecker):
        s = torch.kron(dense(s.A, 0, dtype), dense(s.B, 0, dtype))
    elif isinstance(s, gs.Operator):
        s = s.apply(torch.eye(n, dtype=dtype))
    elif scipy.sparse.issparse(s):
        s = torch.tensor(s.toarray())
    s = s.to_dense().to(torch.promote_types(dtype, torch.float64))
    return s.diag() if s.dim() == 1 else s.contiguous()


def gram_error(x, s=None):
    x = x.detach().to(torch.promote_types(x.dtype, torch.float64))
    gram = x.mH @ (x if s is None else s @ x)
    return float((gram - torch.eye(x.shape[-1])).abs().max())


def matrix(weight):
    return weight.reshape(len(weight), -1).T


def factor_of(layer):
    """Read a learned R from the state dict, as a dense double-precision matrix."""
    stored = {key.rpartition(".")[2]: value for key, value in layer.state_dict().items()}
    stored = {k: v.to(torch.promote_types(v.dtype, torch.float64)) for k, v in stored.items()}
    if "kronecker_space" in stored:
        return torch.kron(stored["kronecker_channels"], stored["kronecker_space"])
    return stored["dense_factor"] if "dense_factor" in stored else stored["diagonal_factor"].diag()


def cnn(dtype=torch.float32):
    """Three convolutions that can be constrained, the last two of one shape."""
    return nn.Sequential(
        nn.Conv2d(3, 4, 3, padding=1),
        nn.GroupNorm(2, 4),
        nn.Tanh(),
        nn.Conv2d(4, 4, 3, padding=1),
        nn.Tanh(),
        nn.Conv2d(4, 4, 3),
        nn.Flatten(),
        nn.Linear(36, 3),
    ).to(dtype)


def constrained_cnn(manifold="stiefel", dtype=torch.float32, **options):
    model = cnn(dtype)
    gs.constrain(model, manifold, **options)
    return model


def batch(step, dtype=torch.float32):
    generator = torch.Generator().manual_seed(step)
    images = torch.randn(8, 3, 5, 5, generator=generator, dtype=torch.float64)
    return images.to(dtype), torch.randint(3, (8,), generator=generator)


def loss_at(model, step):
    images, labels = batch(step, next(model.parameters()).dtype)
    return nn.functional.cross_entropy(model(images), labels)


def optimizer_for(model, kind=gs.optim.CayleySGD, overlap_lr=None):
    groups = gs.param_groups(model, 0.1, euclidean_lr=0.02, overlap_lr=overlap_lr)
    return kind(groups, lr=0.1, **({"momentum": 0.9} if "SGD" in kind.__name__ else {}))


def train(model, optimizer, steps, scheduler=None):
    for step in range(steps) if isinstance(steps, int) else steps:
        optimizer.zero_grad()
        loss_at(model, step).backward()
        optimizer.step()
        if scheduler:
            scheduler.step()


def snapshot(model):
    return {key: value.clone() for key, value in model.state_dict().items()}


def assert_same_state(model, expected, atol=0.0):
    expected = expected.state_dict() if isinstance(expected, nn.Module) else expected
    torch.testing.assert_close(dict(model.state_dict()), dict(expected), atol=atol, rtol=0)


class Operations(TorchDispatchMode):
    """Records the name of each torch operation, and the size of the largest result."""

    def __init__(self):
        super().__init__()
        self.names, self.largest = [], 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.names.append(str(func))
        sizes = [t.numel() for t in tree_leaves(result) if isinstance(t, torch.Tensor)]
        self.largest = max([self.largest, *sizes])
        return result


def run_on_two_ranks(module, folder):
    """Run a module in two processes that meet over loopback, and return what each saved."""
    command = [sys.executable, "-m", module, str(folder)]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    root = Path(__file__).parents[1]
    processes = [subprocess.Popen([*command, rank], cwd=root, env=environment) for rank in "01"]
    try:
        assert [process.wait(300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return [torch.load(folder / f"{rank}.pt") for rank in "01"]
