"""What every one of our optimizers promises."""

import copy

import pytest
import torch
from torch import nn

import gen_stiefel as gs
from gen_stiefel import testing
from tests.support import (
    OURS,
    Operations,
    assert_same_state,
    cnn,
    constrained_cnn,
    loss_at,
    manifold_for,
    optimizer_for,
    snapshot,
    train,
)

import geoopt

pytestmark = [
    pytest.mark.usefixtures("either_switch"),
    pytest.mark.filterwarnings("ignore:.*holds no constrained"),
]
every_optimizer = pytest.mark.parametrize("kind", OURS)


@every_optimizer
@pytest.mark.parametrize("weight_decay", [0, 0.01])
@pytest.mark.parametrize("nesterov", [False, True])
def test_plain_parameters_move_exactly_as_in_torch(kind, weight_decay, nesterov):
    ours = cnn()
    theirs, options = copy.deepcopy(ours), {"lr": 0.05, "weight_decay": weight_decay}
    if "SGD" in kind.__name__:
        peer, options = torch.optim.SGD, {**options, "momentum": 0.9, "nesterov": nesterov}
    else:
        peer = torch.optim.AdamW if "Muon" in kind.__name__ else torch.optim.Adam
        options = {**options, "betas": (0.9, 0.99)}
    rate = {} if peer is torch.optim.SGD else {"euclidean_lr": 0.05}
    with Operations() as operations:
        train(ours, kind(ours.parameters(), **options, **rate), 5)
    train(theirs, peer(theirs.parameters(), **options, foreach=False), 5)
    assert_same_state(ours, theirs)
    assert all(
        map(torch.equal, *([p.grad for p in m.parameters()] for m in (ours, theirs)), strict=True)
    )
    assert any("_foreach_" in name for name in operations.names)


@every_optimizer
def test_a_path_does_not_depend_on_the_rest_of_the_group(kind):
    together = constrained_cnn(manifold_for(kind), torch.float64)
    apart = copy.deepcopy(together)
    optimizers = [kind(together.parameters()), *(kind([p]) for p in apart.parameters())]
    for step in range(6):
        for index, pair in enumerate(zip(together.parameters(), apart.parameters(), strict=True)):
            gradient = torch.randn_like(pair[0]) * 10.0 ** (index - 6)
            for param in pair:  # now and then one sits a step out
                param.grad = None if (index + step) % 5 == 0 else gradient
        for optimizer in optimizers:
            optimizer.step()
    assert_same_state(together, apart, atol=1e-13)


@every_optimizer
@pytest.mark.parametrize("learns", [False, True])
def test_a_step_leaves_gradients_strides_storage_and_the_generator(kind, learns):
    learns = learns and manifold_for(kind) == "stiefel"
    model = constrained_cnn(manifold_for(kind), overlap="kronecker" if learns else "identity")
    model.to(memory_format=torch.channels_last)
    optimizer = optimizer_for(model, kind, 1e-2 if learns else None)
    train(model, optimizer, 1)
    params = [p for p in model.parameters() if p.requires_grad]
    layouts, gradients = (
        [(p.stride(), p.data_ptr()) for p in params],
        [p.grad.clone() for p in params],
    )
    generator = torch.get_rng_state()
    optimizer.step()
    assert layouts == [(p.stride(), p.data_ptr()) for p in params]
    assert all(torch.equal(p.grad, g) for p, g in zip(params, gradients, strict=True))
    assert torch.equal(generator, torch.get_rng_state())


@every_optimizer
def test_the_closure_is_called_once_with_grad(kind):
    model = constrained_cnn(manifold_for(kind))
    optimizer, before, losses = kind(model.parameters()), model[0].weight.clone(), []

    def closure():
        losses.append(loss_at(model, 0))
        losses[-1].backward()
        return losses[-1]

    with torch.no_grad():
        assert [optimizer.step(closure)] == losses
    assert not torch.equal(before, model[0].weight)


@every_optimizer
def test_a_rate_of_zero_skips_the_points(kind):
    model = constrained_cnn(manifold_for(kind))
    optimizer, before = kind(gs.param_groups(model, 0.0, euclidean_lr=0.1)), snapshot(model)
    train(model, optimizer, 2)
    assert torch.equal(model[0].weight, before["0.weight"])
    assert not torch.equal(model[0].bias, before["0.bias"])
    state = optimizer.state[model[0].weight]
    assert not any(torch.as_tensor(value).any() for value in state.values())


@every_optimizer
def test_a_zero_gradient_moves_nothing(kind):
    model = constrained_cnn(manifold_for(kind))
    before = snapshot(model)
    for param in model.parameters():
        param.grad = torch.zeros_like(param)
    kind(model.parameters()).step()
    assert_same_state(model, before, atol=2e-7)


@every_optimizer
def test_the_state_is_one_tensor_the_size_of_the_weight_and_nothing_is_square(kind):
    layer = nn.Conv2d(256, 8, 3, bias=False)
    gs.constrain(layer, manifold_for(kind))
    optimizer, layer.weight.grad = kind(layer.parameters()), torch.randn_like(layer.weight)
    with Operations() as operations:
        optimizer.step()
    assert operations.largest == layer.weight.numel()
    state = [t.numel() for key, t in optimizer.state[layer.weight].items() if key != "step"]
    assert layer.weight.numel() <= sum(state) <= layer.weight.numel() + 8


@every_optimizer
def test_temporaries_do_not_grow_with_the_number_of_layers(kind, monkeypatch):
    monkeypatch.setattr("gen_stiefel.backend.batching._ACCELERATOR_ENTRIES", 2**19)
    largest = []
    for count in (20, 60):
        model = nn.Sequential(*(nn.Conv2d(64, 64, 3, bias=False) for _ in range(count)))
        gs.constrain(model, manifold_for(kind))
        for param in model.parameters():
            param.grad = torch.ones_like(param)
        with torch.compiler.set_stance("force_eager"), Operations() as operations:
            kind(model.parameters()).step()
        largest.append(operations.largest)
    assert largest[0] == largest[1]


@every_optimizer
def test_autocast_does_not_reach_the_step(kind):
    layer = nn.Conv2d(64, 128, 3, bias=False)
    gs.constrain(layer, manifold_for(kind))
    twin, gradient = copy.deepcopy(layer), torch.randn_like(layer.weight)
    layer.weight.grad = twin.weight.grad = gradient
    kind(twin.parameters()).step()
    with torch.autocast("cpu", torch.bfloat16):
        kind(layer.parameters()).step()
        testing.assert_feasible(layer)
    assert_same_state(layer, twin)


@every_optimizer
def test_another_manifold_is_refused(kind):
    optimizer = kind([geoopt.ManifoldParameter(torch.ones(3))])  # Euclidean counts as plain
    for manifold in (geoopt.Stiefel(), geoopt.Sphere()):
        with pytest.raises(TypeError, match="cannot move"):
            optimizer.add_param_group({"params": [geoopt.ManifoldParameter(manifold.random(4, 2))]})
    assert len(optimizer.param_groups) == 1


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *[(kind, {"lr": lr}) for kind in OURS for lr in (-0.1, float("nan"))],
        (OURS[0], {"momentum": 1.0}),
        (OURS[0], {"q": 0}),
        (OURS[0], {"iterations": 1.5}),
        (OURS[0], {"gradient": "natural"}),
        (OURS[0], {"nesterov": True, "momentum": 0}),
        (OURS[1], {"betas": (0.9, 1.0)}),
        (OURS[1], {"eps": -1}),
        (OURS[2], {"clip": -1}),
        (OURS[4], {"momentum": -1}),
        (OURS[3], {"weight_decay": -1}),
    ],
)
def test_a_bad_option_is_named(kind, options):
    params = [nn.Parameter(torch.ones(2))]
    with pytest.raises(ValueError, match=next(iter(options))):
        kind(params, **options)
    with pytest.raises(ValueError, match=next(iter(options))):
        kind([{"params": params, **options}])


@every_optimizer
def test_momentum_from_before_constrain_is_dropped(kind):
    model = cnn()
    optimizer = kind(model[3].parameters())
    train(model, optimizer, 3)
    gs.constrain(model, manifold_for(kind))
    twin = copy.deepcopy(model)
    train(model, optimizer, 1)
    train(twin, kind(twin[3].parameters()), 1)
    assert torch.equal(model[3].weight, twin[3].weight)


@every_optimizer
def test_an_empty_batch_of_points(kind):
    manifold = gs.GeneralizedStiefel() if manifold_for(kind) == "stiefel" else gs.Sphere()
    x = geoopt.ManifoldParameter(manifold.random(0, 5, 2))
    x.grad = torch.zeros_like(x)
    assert kind([x]).step(lambda: 1.0) == 1.0
