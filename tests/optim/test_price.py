"""What a step's products would cost a GPU, and that the rough ones leave the point exact."""

import pytest
import torch

import gen_stiefel as gs
from benchmarks.price import flops, price
from tests.devices import LoweredPrecision
from tests.support import gram_error

import geoopt

every_shape = pytest.mark.parametrize("shape", [(256, 256), (256, 1024), (300, 330), (576, 64)])


@every_shape
def test_the_price_of_a_step(shape):
    assert price("CayleyMuon", shape) <= 3 * price("torch Muon", shape)
    assert price("GrassmannMuon", shape) <= 1.05 * price("torch Muon", shape)
    assert price("CayleySGD", shape) <= 75


@every_shape
def test_a_kept_gram_matrix_adds_one_exact_product(shape):
    added = flops("CayleyMuon, kept", shape)["float32"] - flops("CayleyMuon", shape)["float32"]
    assert added == pytest.approx(2)


@pytest.mark.parametrize("lr", [0.06, 0.1, 0.3, 0.8, 3.0])
@pytest.mark.parametrize("shape", [(128, 128), (300, 60), (8192, 2)])
@pytest.mark.parametrize("gradient", ["dense", "rank one", "one entry"])
def test_bfloat16_products_at_any_rate(lr, shape, gradient, either_switch, monkeypatch):
    monkeypatch.setattr("gen_stiefel.backend.precision.has_fast_bfloat16", lambda device: True)
    x = geoopt.ManifoldParameter(gs.GeneralizedStiefel().origin(*shape))
    optimizer = gs.optim.CayleyMuon([x], lr, momentum=0.5)
    for step in range(8):  # nothing averages the rounding of a sparse step
        x.grad = torch.randn(shape)
        if gradient == "rank one":
            x.grad = x.grad[:, :1] * x.grad[:1]
        if gradient == "one entry":
            x.grad.zero_()[2 + step % 2, step % 2] = 1
        optimizer.step()
        assert gram_error(x) < 1e-5


@pytest.mark.parametrize(("setting", "bits"), [("high", 13), ("medium", 16)])
@pytest.mark.parametrize("kind", [gs.optim.CayleySGD, gs.optim.CayleyAdam, gs.optim.CayleyMuon])
@pytest.mark.parametrize("shape", [(40, 40), (60, 3), (2, 2)])
@pytest.mark.parametrize("normal", [0, 1e4])
def test_lowered_precision_at_the_longest_steps(setting, bits, kind, shape, normal, either_switch):
    x = geoopt.ManifoldParameter(gs.GeneralizedStiefel().random(shape))
    optimizer = kind([x], lr=0.7)
    with LoweredPrecision(setting, bits) as products:
        for _ in range(15):
            x.grad = 10 * torch.randn(shape[0], 1) * torch.randn(shape[1]) + normal * x.detach()
            optimizer.step()
            assert gram_error(x) < 1e-5
    assert products.rounded
