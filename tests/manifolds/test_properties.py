"""Properties of all four manifolds, over shapes, dtypes, forms of S, steps and batches."""

from dataclasses import dataclass

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import gen_stiefel as gs
from gen_stiefel import testing
from tests.manifolds.methods import method_calls
from tests.support import LIMIT, dense, gram_error

FRAMES = [gs.GeneralizedStiefel, gs.GeneralizedGrassmann]
every_manifold = pytest.mark.parametrize("kind", [*FRAMES, gs.Sphere, gs.Grassmann])
DOUBLE = [torch.float64, torch.complex128]


@dataclass
class Case:
    manifold: object
    x: torch.Tensor
    s: torch.Tensor | None  # written out independently

    def error(self, y):
        return gram_error(y.unsqueeze(-1)) if self.s is None else gram_error(y, self.s)

    def assert_close(self, actual, expected):
        tolerance = 10 * LIMIT[self.x.dtype]
        torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


@st.composite
def cases(draw, kind, dtypes=tuple(LIMIT), max_n=12, max_batch_dims=2):
    shape = draw(testing.shapes(max_n, max_batch_dims))
    torch.manual_seed(draw(st.integers(2**32, 2**32 + 1000)))
    if kind not in FRAMES:
        dtype = draw(st.sampled_from([d for d in dtypes if not d.is_complex]))
        return Case(kind(), draw(testing.points(kind(), shape[:-1], dtype=dtype)), None)
    dtype = draw(st.sampled_from(dtypes))
    s = draw(testing.overlaps(shape[-2], dtype=dtype))
    manifold = kind(s, retraction=draw(st.sampled_from(["cayley", "polar", "qr"])))
    x = draw(testing.points(manifold, shape, dtype=dtype))
    return Case(manifold, x, dense(s, shape[-2], dtype))


@every_manifold
@given(st.data())
def test_the_public_axioms_hold(kind, data):
    case = data.draw(cases(kind))
    testing.check_manifold(case.manifold, case.x.shape, dtype=case.x.dtype, steps=20)


@every_manifold
@given(st.data(), st.sampled_from([0, 1e-8, 1e-3, 0.3, 3, 30]))
def test_every_move_keeps_the_constraint(kind, data, step):
    case = data.draw(cases(kind))
    manifold, x = case.manifold, case.x
    u = step * torch.randn_like(x)  # not tangent
    reached = [x, manifold.projx(x + u), manifold.retr(x, u), manifold.expmap(x, u)]
    reached += [manifold.retr_transp(x, u, u)[0], manifold.origin(x.shape, dtype=x.dtype)]
    assert max(map(case.error, reached)) < LIMIT[x.dtype]


@every_manifold
@given(st.data(), st.booleans())
def test_a_zero_step_changes_no_bit(kind, data, with_grad):
    case = data.draw(cases(kind))
    x = case.manifold.retr(case.x, torch.zeros_like(case.x)).requires_grad_(with_grad)
    assert torch.equal(case.manifold.retr(x, torch.zeros_like(x)), x)


@every_manifold
@given(st.data())
def test_projections_are_idempotent(kind, data):
    case = data.draw(cases(kind))
    y = case.manifold.projx(torch.randn_like(case.x))
    u = case.manifold.proju(y, torch.randn_like(y))
    case.assert_close(case.manifold.projx(y), y)
    case.assert_close(case.manifold.proju(y, u), u)


@every_manifold
@given(st.data())
def test_the_retraction_is_first_order(kind, data):
    case = data.draw(cases(kind, DOUBLE))
    u = data.draw(testing.tangents(case.manifold, case.x))
    for t in (1e-2, 1e-3, 1e-4):
        gap = case.manifold.retr(case.x, t * u) - (case.x + t * u)
        assert case.manifold.norm(case.x, gap).max() <= t**2


@every_manifold
@given(st.data())
def test_the_gradient_represents_the_differential(kind, data):
    case = data.draw(cases(kind, DOUBLE))
    u = data.draw(testing.tangents(case.manifold, case.x))
    weights = torch.randn_like(case.x)

    def f(x):
        return (weights * x).real.sin().sum()

    x = case.x.clone().requires_grad_()
    gradient = case.manifold.egrad2rgrad(case.x, *torch.autograd.grad(f(x), x))
    slope = (f(case.x + 1e-6 * u) - f(case.x - 1e-6 * u)) / 2e-6
    assert case.manifold.inner(case.x, gradient, u).sum() == pytest.approx(slope.item(), abs=1e-7)


@pytest.mark.parametrize("kind", [gs.Sphere, gs.Grassmann, gs.GeneralizedGrassmann])
@given(st.data())
def test_parallel_transport_is_an_isometry(kind, data):
    case = data.draw(cases(kind))
    manifold, x = case.manifold, case.x
    u = data.draw(testing.tangents(manifold, x, max_norm=5))
    v, w = (data.draw(testing.tangents(manifold, x)) for _ in range(2))
    far = data.draw(testing.points(manifold, x.shape, dtype=x.dtype))
    for carry in (
        lambda t: manifold.retr_transp(x, u, t),
        lambda t: manifold.expmap_transp(x, u, t),
        lambda t: (far, manifold.transp(x, far, t)),
    ):
        (y, carried_v), (_, carried_w) = carry(v), carry(w)
        case.assert_close(manifold.proju(y, carried_v), carried_v)
        case.assert_close(manifold.inner(y, carried_v, carried_w), manifold.inner(x, v, w))


@every_manifold
@given(st.data())
def test_logmap_inverts_expmap(kind, data):
    case = data.draw(cases(kind))
    u = data.draw(testing.tangents(case.manifold, case.x, max_norm=1.4))
    y = case.manifold.expmap(case.x, u)
    case.assert_close(case.manifold.logmap(case.x, y), u)
    case.assert_close(case.manifold.dist(case.x, y), case.manifold.norm(case.x, u))


@every_manifold
@settings(max_examples=8)
@given(st.data(), st.sampled_from([0.0, 0.5]))
def test_gradcheck(kind, data, length):
    case = data.draw(cases(kind, DOUBLE, max_n=5, max_batch_dims=1))
    u = length * data.draw(testing.tangents(case.manifold, case.x))
    inputs = [t.clone().requires_grad_() for t in (case.x, u, torch.randn_like(u))]
    for call in method_calls(case.manifold).values():
        assert torch.autograd.gradcheck(call, inputs, fast_mode=True)


@every_manifold
@given(st.data())
def test_values_and_gradients_are_finite_at_a_zero_step(kind, data):
    case = data.draw(cases(kind))
    manifold = case.manifold
    x, zero = case.x.clone().requires_grad_(), torch.zeros_like(case.x, requires_grad=True)
    distance = manifold.dist(x, x)
    assert distance.max() < 10 * LIMIT[x.dtype]
    results = [call(x, zero, zero) for call in method_calls(manifold).values()]
    total = sum(t.real.sum() for t in [*results, distance, manifold.norm(x, zero)])
    assert all(t.isfinite().all() for t in (total, *torch.autograd.grad(total, (x, zero))))


@every_manifold
@given(st.data())
def test_methods_broadcast_and_return_fresh_contiguous_tensors(kind, data):
    case = data.draw(cases(kind, DOUBLE, max_batch_dims=1))
    x = case.x
    u, v = (torch.randn(2, *x.shape, dtype=x.dtype) / 100 for _ in range(2))
    before = [t.clone() for t in (x, u, v)]
    for name, call in method_calls(case.manifold).items():
        result = call(x, u, v)
        case.assert_close(result[1], call(x, u[1], v[1]))
        assert result.is_contiguous(), name
        result.zero_()
    case.manifold.projx(x).zero_()
    assert all(map(torch.equal, before, (x, u, v), strict=True))
