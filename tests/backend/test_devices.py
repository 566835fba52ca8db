"""What a step asks of an accelerator, seen without one."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

import gen_stiefel as gs
from benchmarks.workloads import trainable, workloads
from gen_stiefel.backend import precision, products
from gen_stiefel.backend.device import as_accelerator
from gen_stiefel.backend.precision import full_precision
from tests.devices import Launches, LoweredPrecision, SinglePrecisionDevice
from tests.support import (
    FORMS,
    LEARNABLE,
    OURS,
    STOCK,
    assert_same_state,
    cnn,
    constrained_cnn,
    dense,
    gram_error,
    manifold_for,
    matrix,
    optimizer_for,
    overlap,
    snapshot,
)

JOINT = {"overlap_lr": 3e-3, "overlap_penalty": 1e-4}


def _launches(model, kind, rates=None, **options):
    """Return what a step after the first launches."""
    model.to("meta", memory_format=torch.channels_last)
    for param in trainable(model):
        param.grad = torch.empty_like(param)
    optimizer = kind(gs.param_groups(model, 0.1, **rates or {}), **options)
    with torch.compiler.set_stance("force_eager"):
        for _ in range(2):
            with Launches() as launches:
                optimizer.step()
    return launches


def _unprojected(model, *arguments, **options):
    with pytest.MonkeyPatch.context() as patch:  # values do not matter here, and take seconds
        for manifold in (gs.GeneralizedStiefel, gs.Sphere):
            patch.setattr(manifold, "projx", lambda self, x: x)
        gs.constrain(model, *arguments, **options)
    return model


@pytest.mark.parametrize(
    ("kind", "form", "most", "reads"),
    [
        (gs.optim.CayleySGD, "identity", 460, 0),
        (gs.optim.CayleySGD, "kronecker", 1450, 1),
        (gs.optim.GrassmannSGD, "identity", 290, 0),
    ],
)
def test_operations_a_step_on_wrn_28_10(kind, form, most, reads):
    model = workloads()["WRN-28-10"].plain_model("cpu")
    _unprojected(model, manifold_for(kind), overlap=form)
    launches = _launches(model, kind, JOINT if reads else None)
    assert 100 < len(launches.names) <= most
    assert launches.reads == reads


@pytest.mark.parametrize(
    ("kind", "form"), [*[(k, "identity") for k in OURS], *[(OURS[0], f) for f in LEARNABLE]]
)
def test_operations_follow_the_shapes_and_not_the_layers(kind, form):
    counts = []
    for depth in (2, 20):
        model = nn.Sequential(*(nn.Conv2d(8, 8, 3, bias=False) for _ in range(depth)))
        gs.constrain(model, manifold_for(kind), overlap=form)
        launches = _launches(model, kind, None if form == "identity" else JOINT)
        counts.append(len(launches.names))
        assert launches.reads == (form != "identity")
    assert counts[0] == counts[1]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *[(kind, {}) for kind in OURS if manifold_for(kind) == "stiefel"],
        *[(OURS[0], options) for options in ({"q": 0.01}, {"q": 0.7})],
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128])
@pytest.mark.filterwarnings("ignore:Complex modules")
def test_a_capped_step_neither_factors_nor_reads(kind, options, dtype, monkeypatch):
    model = constrained_cnn(dtype=dtype)
    monkeypatch.setattr(torch.Tensor, "is_meta", False)  # so that every question is a read
    monkeypatch.setattr("gen_stiefel.optim.bucket.largest", lambda _: 0)  # but the first step's
    launches = _launches(model, kind, **options)
    assert {name for name in launches.names if "linalg" in name} == {"linalg_vector_norm"}
    assert launches.reads == 0


@pytest.fixture
def device(monkeypatch):
    """A device with values, that the library cannot tell from a real one without float64."""
    monkeypatch.setattr(torch.Tensor, "is_meta", False)
    caches = precision.has_double, products.probes
    for cache in caches:
        cache.cache_clear()
    with SinglePrecisionDevice():
        yield torch.device("meta")
    for cache in caches:
        cache.cache_clear()


@pytest.mark.parametrize(
    ("kind", "form"),
    [
        *[(kind, "identity") for kind in [*OURS, STOCK[1]]],
        *[(OURS[0], form) for form in LEARNABLE],
        *[(OURS[0], f"given {form}") for form in FORMS[1:-1]],
    ],
)
def test_a_device_without_float64_follows_the_cpu(kind, form, device):
    s = overlap(form.split()[1], 36) if " " in form else form
    here = cnn()[3:6]
    there = copy.deepcopy(here).to(device)
    gradients = torch.randn(3, *here[0].weight.shape)
    for model in (here, there):
        gs.constrain(model, manifold_for(kind), overlap=s)
        optimizer = optimizer_for(model, kind, 0.01 if form in LEARNABLE else None)
        for gradient in gradients:
            model[0].weight.grad = gradient.to(model[0].weight.device)
            model[2].weight.grad = -model[0].weight.grad
            optimizer.step()
        assert 0 < gs.constraint_error(model) < 1e-5
    assert gs.overlap_condition(there) == pytest.approx(gs.overlap_condition(here), rel=1e-3)
    torch.testing.assert_close(there[2].weight.cpu(), here[2].weight, atol=1e-5, rtol=0)
    if " " in form:
        assert gram_error(matrix(there[2].weight.cpu()), dense(s, 36)) < 1e-5


@pytest.mark.parametrize("kind", [gs.GeneralizedStiefel, gs.GeneralizedGrassmann])
def test_the_manifolds_need_no_float64(kind, device):
    s = overlap("dense", 6)
    here, there = kind(s), kind(s).to(device)
    x = here.random(6, 2, dtype=torch.float32).detach()
    u = here.proju(x, torch.randn(6, 2)) / 10
    for name, arguments in {
        "projx": [x + u],
        "expmap": [x, u],
        "logmap": [x, here.retr(x, u)],
    }.items():
        result = getattr(there, name)(*(tensor.to(device) for tensor in arguments))
        torch.testing.assert_close(result.cpu(), getattr(here, name)(*arguments))
    for point in (there.random(6, 2, device=device), there.projx(torch.ones(6, 2, device=device))):
        assert gram_error(point.cpu(), s) < 1e-5


@pytest.mark.parametrize("kind", OURS)
def test_a_capture_is_refused_unless_the_optimizer_is_capturable(kind, monkeypatch):
    model = constrained_cnn(manifold_for(kind))
    optimizer, before = optimizer_for(model, kind), snapshot(model)
    for param in model.parameters():
        param.grad = torch.ones_like(param)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(RuntimeError, match="CUDA graph capture"):
        optimizer.step()
    assert_same_state(model, before)


def _flags():
    backends = torch.backends
    return [backend.fp32_precision for backend in (backends.cuda.matmul, backends.mkldnn.matmul)]


@pytest.mark.parametrize(
    "lower",
    [
        partial(torch.set_float32_matmul_precision, "high"),
        partial(torch.set_float32_matmul_precision, "medium"),
        partial(setattr, torch.backends.cuda.matmul, "allow_tf32", True),
        partial(setattr, torch.backends.cuda.matmul, "fp32_precision", "tf32"),
        partial(setattr, torch.backends, "fp32_precision", "tf32"),
    ],
)
def test_the_old_and_new_tf32_flags_agree_during_a_step(lower):
    try:
        lower()
        before = _flags()
        with full_precision(torch.device("cpu")):
            # This getter raises if they differ, and TunableOp calls it for every product.
            assert not torch.backends.cuda.matmul.allow_tf32
            assert _flags() == ["ieee", "ieee"]
        assert _flags() == before
    finally:
        torch.set_float32_matmul_precision("highest")
        for flags in (torch.backends, torch.backends.cuda.matmul, torch.backends.mkldnn.matmul):
            flags.fp32_precision = "none"


@pytest.mark.parametrize("kind", [gs.optim.CayleySGD, STOCK[0]])
def test_the_constraint_holds_under_the_tf32_of_intel_gpus(kind, monkeypatch):
    gs.constrain(layer := nn.Linear(96, 48, bias=False), weights="*")
    optimizer, x = kind(layer.parameters(), lr=0.1), matrix(layer.weight).float()
    monkeypatch.setattr(type(torch.backends.mkldnn), "allow_tf32", True)
    with as_accelerator(), LoweredPrecision("highest", 13):
        assert (x.T @ x - torch.eye(48)).abs().max() > 1e-5
        for layer.weight.grad in torch.randn(5, 48, 96):
            optimizer.step()
    assert gram_error(matrix(layer.weight)) < 1e-5
    assert torch.backends.mkldnn.allow_tf32


@pytest.mark.parametrize("operator", [None, type("Changed", (), {"default": lambda a, *_: a})])
def test_a_missing_or_changed_onednn_operator_costs_only_speed(operator, monkeypatch):
    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", operator, raising=False)
    monkeypatch.setattr(products, "_onednn_linear", products._onednn_linear.__wrapped__)
    a, b = torch.randn(2, 300, 300)
    torch.testing.assert_close(products.matmul(a, b), a @ b)


def test_a_thread_that_leaves_does_not_lower_the_precision_of_another():
    try:
        torch.set_float32_matmul_precision("high")
        first, second = (full_precision(torch.device("cpu")) for _ in range(2))
        first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
        assert _flags() == ["ieee", "ieee"]
        second.__exit__(None, None, None)
        assert torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")


def test_a_missing_private_switch_costs_only_speed(monkeypatch):
    s, x = overlap("dense", 50), torch.randn(50, 40, dtype=torch.float64)
    manifold = gs.GeneralizedStiefel(s)
    monkeypatch.setattr(precision.torch, "_C", _Without(torch._C, "_DisableFuncTorch"))
    gradient = torch.func.grad(lambda u: manifold.inner(x, u))(x)
    torch.testing.assert_close(gradient, 2 * s @ x)
    assert gram_error(manifold.projx(x), s) < 1e-12


class _Without:
    def __init__(self, module, name):
        self.__dict__.update({key: value for key, value in vars(module).items() if key != name})
