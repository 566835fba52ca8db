"""geoopt's own optimizers and wrappers, unmodified, on our manifolds."""

import pytest
import scipy.linalg
import torch
from torch import nn

import gen_stiefel as gs
from gen_stiefel import testing
from tests.support import (
    STOCK,
    constrained_cnn,
    gram_error,
    loss_at,
    matrix,
    optimizer_for,
    spd,
    train,
)

import geoopt

F64 = torch.float64


def _manifolds():
    s = spd(6)
    return [
        (gs.GeneralizedStiefel(s), (6, 2), s),
        (gs.GeneralizedGrassmann(s), (6, 2), s),
        (gs.Sphere(), (6,), None),
        (gs.Grassmann(), (6,), None),
    ]


def _line_search(x, loss_of, steps, **options):
    optimizer = geoopt.optim.RiemannianLineSearch([x], **options)

    def closure():
        optimizer.zero_grad()
        loss = loss_of(x)
        loss.backward()
        return loss.item()

    for _ in range(steps):
        optimizer.step(closure)
        if optimizer.last_step_size is None:
            break


@pytest.mark.filterwarnings("ignore:.*(line search|step size)")
@pytest.mark.parametrize("which", range(4))
@pytest.mark.parametrize("search", ["armijo", "wolfe"])
@pytest.mark.parametrize("direction", ["steepest", "fr", "pr"])
def test_line_search_finds_the_lowest_eigenvalues(which, search, direction):
    manifold, shape, s = _manifolds()[which]
    a = spd(6)
    x = geoopt.ManifoldParameter(manifold.random(shape, dtype=F64))
    _line_search(
        x, lambda x: (x * (a @ x)).sum(), 120, line_search_method=search, cg_method=direction
    )
    lowest = scipy.linalg.eigh(a, s, eigvals_only=True)[: len(shape)].sum()
    assert (x * (a @ x)).sum().item() == pytest.approx(lowest, rel=1e-7)
    assert gram_error(x.reshape(6, -1), s) < 1e-12


@pytest.mark.parametrize("which", range(4))
def test_scaled(which):
    manifold, shape, s = _manifolds()[which]
    scaled = geoopt.Scaled(manifold, 2.0)
    x = scaled.random(shape, dtype=F64)
    u = scaled.proju(x, torch.randn_like(x)) / 10
    y = scaled.expmap(x=x, u=u)
    torch.testing.assert_close(y, manifold.expmap(x, u / 2))
    torch.testing.assert_close(scaled.logmap(x, y), u)
    torch.testing.assert_close(scaled.dist(x, y), 2 * manifold.dist(x, y))
    point = geoopt.ManifoldParameter(x.detach(), manifold=scaled)
    optimizer = geoopt.optim.RiemannianAdam([point], lr=0.02)
    for _ in range(300):
        optimizer.zero_grad()
        (point - y).square().sum().backward()
        optimizer.step()
    assert manifold.dist(point, y) < 0.02
    assert gram_error(point.reshape(6, -1), s) < 1e-12


@pytest.mark.parametrize("kind", STOCK)
def test_a_product_of_all_four(kind):
    product = geoopt.ProductManifold(*[(manifold, shape) for manifold, shape, _ in _manifolds()])
    testing.check_manifold(product, (3, 36), steps=10)
    x = geoopt.ManifoldParameter(product.projx(torch.randn(36, dtype=F64)), manifold=product)
    target = product.expmap(x, product.proju(x, torch.randn_like(x)) / 20).detach()
    optimizer = kind([x], lr=0.02, stabilize=50)
    for _ in range(200):
        optimizer.zero_grad()
        product.dist2(x, target).backward()
        optimizer.step()
    assert product.dist(x, target) < 0.02
    assert product.check_point_on_manifold(x, atol=1e-12)


@pytest.mark.parametrize("manifold", ["stiefel", "grassmann", "sphere"])
@pytest.mark.parametrize("kind", STOCK)
def test_stock_optimizers_train_kernels(kind, manifold):
    model = constrained_cnn(manifold)
    before = loss_at(model, 0)
    train(model, optimizer_for(model, kind), [0] * 30)
    assert loss_at(model, 0) < before / 4
    testing.assert_feasible(model)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("manifold", ["stiefel", "grassmann"])
@pytest.mark.parametrize(
    ("kind", "options"), [(STOCK[0], {"momentum": 0.9, "nesterov": True}), (STOCK[1], {})]
)
def test_a_kernel_moves_as_its_matrix_does(kind, options, manifold, layout):
    layer = nn.Conv2d(4, 3, 3, bias=False, dtype=F64)  # c_out = h hides a wrong broadcast
    layer.to(memory_format=layout)
    gs.constrain(layer, manifold)
    is_frame = manifold == "stiefel"
    flat = matrix if is_frame else lambda weight: weight.flatten(1)
    space = gs.GeneralizedStiefel() if is_frame else gs.Grassmann()
    twin = geoopt.ManifoldParameter(flat(layer.weight).detach().clone(), manifold=space)
    optimizer = kind([layer.weight, twin], lr=0.1, **options)
    for _ in range(5):
        gradient = torch.randn_like(layer.weight) * torch.tensor([1, 10, 100]).view(3, 1, 1, 1)
        layer.weight.grad, twin.grad = gradient.clone(), flat(gradient).contiguous()
        optimizer.step()
        assert torch.equal(layer.weight.grad, gradient)
    torch.testing.assert_close(flat(layer.weight), twin.detach())


@pytest.mark.parametrize(
    ("manifold", "overlap"),
    [("stiefel", "identity"), ("stiefel", torch.linspace(1, 9, 24)), ("sphere", "identity")],
)
@pytest.mark.parametrize("groups", [1, 2])
def test_methods_give_the_same_values_in_any_memory_format(manifold, overlap, groups):
    layer = nn.Conv2d(4 * groups, 6, (2, 3), groups=groups, dtype=F64)
    gs.constrain(layer, manifold, overlap=overlap)
    space, x = layer.weight.manifold, layer.weight.detach()
    u, v = torch.randn(2, *x.shape, dtype=F64) / 20
    last = x.contiguous(memory_format=torch.channels_last)
    for method in (space.egrad2rgrad, space.retr, space.expmap, space.inner, space.norm):
        torch.testing.assert_close(method(last, u), method(x, u))
    torch.testing.assert_close(space.retr_transp(last, u, v), space.retr_transp(x, u, v))
    torch.testing.assert_close(space.projx(2 * last), x)


@pytest.mark.parametrize("which", range(4))
def test_cdist_is_every_pairs_distance(which):
    manifold, shape, _ = _manifolds()[which]
    centre = manifold.random(shape, dtype=F64)
    x, y = (manifold.retr(centre, torch.randn(k, *shape, dtype=F64) / 20) for k in (2, 3))
    expected = torch.tensor([[manifold.dist(a, b) for b in y] for a in x])
    torch.testing.assert_close(manifold.cdist(x, y), expected)
