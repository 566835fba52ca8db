import copy
import math

import pytest
import torch
from torch.nn.functional import cross_entropy

from gen_stiefel.experiments.method_learner import MethodLearner
from gen_stiefel.experiments.networks import build_network
from gen_stiefel.experiments.world import World
from tests.experiments.support import tiny

IMAGES = torch.randn(8, 1, 8, 8, generator=torch.Generator().manual_seed(0))
LABELS = torch.arange(8)


def learner(steps=20, compile=False, **changes):
    torch.manual_seed(0)
    settings = tiny(**changes).resolved()
    model = build_network(settings, 1, 10)
    return MethodLearner(model, settings, steps, World(torch.device("cpu")), compile)


def weights_after_steps(**changes):
    subject = learner(**changes)
    for _ in range(4):
        subject.step(IMAGES, LABELS)
    return torch.cat([parameter.detach().flatten() for parameter in subject.model.parameters()])


SCHEDULES = {
    "step": [1] * 12 + [0.2] * 12 + [0.04] * 8 + [0.008] * 8,
    "step-svhn": [1] * 15 + [0.1] * 15 + [0.01] * 10,
    "cosine": [(1 + math.cos(math.pi * step / 40)) / 2 for step in range(40)],
}


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("search", [0, 4, 20])
def test_rates_follow_the_schedule_and_the_search(schedule, search):
    rates = {"lr": 0.3, "euclidean_lr": 0.02, "overlap_lr": 1e-3, "search_fraction": search / 40}
    subject = learner(40, method="cayley-sgd-search", schedule=schedule, **rates)
    for step, factor in enumerate(SCHEDULES[schedule]):
        groups = {g["name"]: g["lr"] for each in subject.optimizers for g in each.param_groups}
        assert groups == pytest.approx(
            {
                "manifold": 0.3 * factor * (step >= search),
                "overlap": 1e-3 * factor * (step < search),
                "decay": 0.02 * factor,
                "no_decay": 0.02 * factor,
            }
        )
        subject.step(IMAGES, LABELS)


def test_plain_sgd_is_nesterov_with_decay_on_everything():
    subject = learner(method="sgd", lr=0.05)
    model = copy.deepcopy(subject.model)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.9, weight_decay=5e-4, nesterov=True)
    for _ in range(3):
        subject.step(IMAGES, LABELS)
        optimizer.zero_grad()
        cross_entropy(model(IMAGES), LABELS).backward()
        optimizer.step()
    torch.testing.assert_close(subject.model.state_dict(), model.state_dict())


@pytest.mark.parametrize(
    ("method", "change"),
    [
        ("cayley-sgd", {"iterations": 1}),
        ("cayley-sgd", {"manifold_momentum": 0.0}),
        ("cayley-sgd", {"momentum": 0.0}),
        ("cayley-sgd", {"weight_decay": 0.0}),
        ("cayley-sgd", {"precision": "bf16"}),
        ("cayley-sgd", {"dropout": 0.5}),
        ("cayley-adam", {"manifold_momentum": 0.5}),
        ("cayley-sgd-joint", {"gradient": "euclidean"}),
        ("cayley-sgd-joint", {"overlap_penalty": 100.0}),
        ("sgd-g", {"orthogonality_penalty": 0.0}),
        ("geoopt-adam", {"manifold_momentum": 0.5}),
    ],
)
def test_each_setting_reaches_the_step(method, change):
    baseline = weights_after_steps(method=method)
    assert baseline.equal(weights_after_steps(method=method))
    assert not baseline.equal(weights_after_steps(method=method, **change))


def test_a_compiled_network_takes_the_same_steps(graphs):
    torch.testing.assert_close(weights_after_steps(compile=True), weights_after_steps())
    assert len(graphs) == 1
