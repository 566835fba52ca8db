"""Every optimizer follows its dense transcription, step for step."""

import shutil

import numpy as np
import pytest
import torch
import torch._inductor.config
from torch import nn
from torch._inductor.utils import run_and_get_code

import gen_stiefel as gs
from gen_stiefel.backend import fusion
from tests import reference
from tests.support import FORMS, dense, matrix, overlap

import geoopt

pytestmark = pytest.mark.usefixtures("either_switch")
CAYLEY = [(gs.optim.CayleySGD, reference.cayley_sgd), (gs.optim.CayleyAdam, reference.cayley_adam)]
GRASSMANN = [(gs.optim.GrassmannSGD, reference.sgd_g), (gs.optim.GrassmannAdam, reference.adam_g)]
F64 = torch.float64


def _follow(params, points_of, optimizer, make_oracle, steps=30, atol=1e-9):
    """Step both with one gradient, which depends on the point and is now large, now small."""
    wide = torch.promote_types(params[0].dtype, F64)

    def arrays(tensors):
        return [p.numpy().copy() for t in tensors for p in points_of(t.detach().to(wide))]

    oracles = [make_oracle(point) for point in arrays(params)]
    for oracle in oracles:
        next(oracle)
    for step in range(steps):
        for param in params:
            param.grad = 10.0 ** (step % 4 - 3) * (torch.randn_like(param) + param.detach())
        gradients = arrays([param.grad for param in params])
        expected = [oracle.send(g) for oracle, g in zip(oracles, gradients, strict=True)]
        optimizer.step()
        np.testing.assert_allclose(arrays(params), expected, atol=atol, rtol=0)


def _matrices(tensor):
    return tensor.reshape(-1, *tensor.shape[-2:])


@pytest.mark.parametrize(("kind", "rule"), [*CAYLEY, (gs.optim.CayleyMuon, reference.cayley_muon)])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("shape", [(9, 1), (9, 9), (2, 9, 4)])
@pytest.mark.parametrize("dtype", [F64, torch.complex128])
def test_cayley_on_matrices(kind, rule, form, shape, dtype):
    s = overlap(form, 9, dtype=dtype)
    manifold, s = gs.GeneralizedStiefel(s), dense(s, 9, dtype).numpy()
    params = [geoopt.ManifoldParameter(manifold.random(shape, dtype=dtype)) for _ in range(2)]
    _follow(params, _matrices, kind(params, lr=0.3), lambda x: rule(x, s, 0.3), steps=12)


@pytest.mark.parametrize(("kind", "rule"), CAYLEY)
@pytest.mark.parametrize(
    "options", [{"q": None}, {"q": 0.01}, {"q": 3.0}, {"gradient": "euclidean"}, {"iterations": 40}]
)
@pytest.mark.parametrize("form", ["identity", "dense", "sparse"])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_cayley_on_kernels(kind, rule, options, form, layout):
    s = overlap(form, 18)
    layer = nn.Conv2d(2, 5, 3, dtype=F64).to(memory_format=layout)
    gs.constrain(layer, overlap=s)
    _follow(
        [layer.weight],
        lambda weight: [matrix(weight)],
        kind([layer.weight], lr=0.2, **options),
        lambda x: rule(x, dense(s, 18).numpy(), 0.2, **options),
    )


@pytest.mark.parametrize(("kind", "rule"), CAYLEY)
@pytest.mark.parametrize("iterations", [0, 1, 2, 5])
def test_a_few_iterations_give_the_papers_iterate(kind, rule, iterations):
    s = overlap("dense", 9)
    x = geoopt.ManifoldParameter(gs.GeneralizedStiefel(s).random(9, 4))
    oracle = rule(x.detach().numpy().copy(), s.numpy(), 0.5, iterations=iterations)
    next(oracle)
    x.grad = torch.randn_like(x)
    kind([x], lr=0.5, iterations=iterations).step()
    np.testing.assert_allclose(x.detach(), oracle.send(x.grad.numpy()), atol=1e-13, rtol=0)


@pytest.mark.parametrize("dtype", [F64, torch.complex128])
@pytest.mark.parametrize("q", [0.5, 1.0, 7.0])
@pytest.mark.parametrize("shape", [(1, 1), (2, 2), (3, 2), (9, 1)])
def test_the_series_is_long_enough_for_any_capped_step(dtype, q, shape):
    x = geoopt.ManifoldParameter(gs.GeneralizedStiefel().random(shape, dtype=dtype))
    oracle = lambda x: reference.cayley_sgd(x, np.eye(len(x)), 1e3, q=q)  # noqa: E731
    _follow([x], _matrices, gs.optim.CayleySGD([x], lr=1e3, q=q), oracle, steps=4)


@pytest.mark.parametrize(("dtype", "atol"), [(F64, 1e-9), (torch.float32, 1e-6)])
@pytest.mark.parametrize("as_kernel", [True, False])
def test_cayley_at_a_size_that_takes_the_fast_paths(dtype, atol, as_kernel):
    layer = nn.Conv2d(40, 260, 3, dtype=dtype)
    gs.constrain(layer)
    x, points_of = layer.weight, lambda weight: [matrix(weight)]
    if not as_kernel:
        x = geoopt.ManifoldParameter(gs.GeneralizedStiefel().random(360, 260, dtype=dtype))
        points_of = _matrices
    oracle = lambda x: reference.cayley_sgd(x, np.eye(360), 0.3)  # noqa: E731
    _follow([x], points_of, gs.optim.CayleySGD([x], lr=0.3), oracle, steps=4, atol=atol)


@pytest.mark.parametrize(("kind", "rule"), CAYLEY)
@pytest.mark.parametrize("shape", [(5, 20, 3), (5, 20, 16), (5, 2, 20, 3)])
def test_cayley_on_a_batch(kind, rule, shape):
    x = geoopt.ManifoldParameter(gs.GeneralizedStiefel().random(shape, dtype=F64))
    _follow([x], _matrices, kind([x], lr=0.3), lambda x: rule(x, np.eye(20), 0.3), steps=8)


@pytest.mark.parametrize("kind", [kind for kind, _ in CAYLEY])
@pytest.mark.parametrize("shape", [(9, 3), (2, 9, 3)])
def test_the_cap_holds_when_a_scheduler_turns_the_rate_negative(kind, shape):
    start = gs.GeneralizedStiefel().random(shape, dtype=F64)
    x = geoopt.ManifoldParameter(start.clone(), manifold=start.manifold)
    x.grad = torch.randn_like(x)
    optimizer = kind([x], q=0.01)
    optimizer.param_groups[0]["lr"] = -10.0
    optimizer.step()
    assert torch.linalg.matrix_norm(x - start).max() <= 0.02


@pytest.mark.parametrize("lr", [0.05, 3.0])
@pytest.mark.parametrize("shape", [(2, 5, 3), (40, 260, 3)])
def test_cayley_muon_on_kernels(lr, shape):
    layer = nn.Conv2d(*shape, dtype=F64).to(memory_format=torch.channels_last)
    gs.constrain(layer)
    oracle = lambda x: reference.cayley_muon(x, np.eye(len(x)), lr)  # noqa: E731
    optimizer = gs.optim.CayleyMuon([layer.weight], lr)
    _follow([layer.weight], lambda weight: [matrix(weight)], optimizer, oracle, steps=3)


@pytest.mark.parametrize("shape", [(4, 5, 3), (1, 12, 3), (4, 1, 3)])
@pytest.mark.parametrize("count", [1, 2])
def test_grassmann_muon(shape, count):
    model = nn.Sequential(*(nn.Conv2d(*shape, bias=False, dtype=F64) for _ in range(count)))
    gs.constrain(model.to(memory_format=torch.channels_last), "grassmann", weights="*")
    params = list(model.parameters())
    oracle = lambda filters: reference.grassmann_muon(filters, 0.1)  # noqa: E731
    optimizer = gs.optim.GrassmannMuon(params, 0.1)
    _follow(params, lambda t: [t.flatten(1)], optimizer, oracle, steps=12)


def _filters(tensor):
    return tensor.flatten(1)


@pytest.mark.parametrize(("kind", "rule"), GRASSMANN)
@pytest.mark.parametrize("manifold", ["grassmann", "sphere"])
@pytest.mark.parametrize("options", [{}, {"clip": None}, {"clip": 1e-3}])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("count", [1, 2])
def test_grassmann_on_kernels(kind, rule, manifold, options, layout, count):
    model = nn.Sequential(*(nn.Conv2d(4, 3, 3, bias=False, dtype=F64) for _ in range(count)))
    gs.constrain(model.to(memory_format=layout), manifold)
    params = list(model.parameters())
    _follow(params, _filters, kind(params, lr=0.2, **options), lambda y: rule(y, 0.2, **options))


@pytest.mark.parametrize(("kind", "rule"), GRASSMANN)
@pytest.mark.parametrize("shape", [(5,), (2, 3, 5)])
def test_grassmann_on_vectors(kind, rule, shape):
    y = geoopt.ManifoldParameter(gs.Grassmann().random(shape, dtype=F64))
    _follow([y], lambda t: t.reshape(-1, 5), kind([y], lr=0.1), lambda y: rule(y, 0.1))


@pytest.mark.parametrize(("kind", "rule"), GRASSMANN)
@pytest.mark.parametrize("has_compiler", [True, False])
def test_grassmann_fused(kind, rule, has_compiler, monkeypatch, recwarn):
    if has_compiler and not shutil.which("g++"):
        pytest.skip("torch.compile needs a C++ compiler")
    monkeypatch.setattr(fusion, "FUSE_FROM_ENTRIES", 0)
    monkeypatch.setattr(fusion, "_can_fuse", True)
    torch.compiler.reset()
    fusion._compiled.cache_clear()
    y = geoopt.ManifoldParameter(gs.Grassmann().random(8, 50))
    missing = {"cpp.cxx": ("no-such-compiler",), "force_disable_caches": True}
    with torch._inductor.config.patch({} if has_compiler else missing):
        _follow([y], _filters, kind([y], lr=0.1), lambda y: rule(y, 0.1), atol=1e-5)
    assert any("compile failed" in str(w.message) for w in recwarn) != has_compiler


@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
def test_a_small_first_layer_leaves_the_fused_step_parallel(monkeypatch):
    kind = gs.optim.GrassmannSGD
    monkeypatch.setattr(fusion, "FUSE_FROM_ENTRIES", 0)
    monkeypatch.setattr(fusion, "_can_fuse", True)
    torch.compiler.reset()
    fusion._compiled.cache_clear()
    y = geoopt.ManifoldParameter(gs.Grassmann().random(16, 27))
    step = lambda: _follow([y], _filters, kind([y]), lambda y: reference.sgd_g(y, 0.2), atol=1e-5)  # noqa: E731
    _, (code,) = run_and_get_code(step)
    assert "omp parallel" in code
