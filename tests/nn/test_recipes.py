"""The recipes of the three jobs, at sizes that take a second or two."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.cross_decomposition import CCA
from sklearn.datasets import load_digits
from torch import nn

import gen_stiefel as gs
from gen_stiefel.experiments.errors import ExperimentError
from recipes import cca, certified, recurrent
from tests.experiments.support import write_tree

pytestmark = pytest.mark.filterwarnings("error")


def test_the_certified_network_is_saved_plain_and_its_figures_can_be_checked(tmp_path, capsys):
    digits = load_digits(n_class=3)
    images, labels = (15 * digits.images).astype("uint8"), digits.target
    splits = ["train" if i < 200 else "test" for i in range(260)]
    files = {f"{split}/{labels[i]}/{i}.png": images[i] for i, split in enumerate(splits)}
    run = certified.Certification(
        write_tree(tmp_path / "images", files),
        radius=0.7,
        width=8,
        epochs=4,
        batch_size=20,
        image_size=8,
        device="cpu",
        out=tmp_path / "run",
    )
    result = certified.main(run)
    assert 0.1 < result["certified_accuracy"] < result["clean_accuracy"] - 0.05
    assert result["clean_accuracy"] > 0.8
    assert f"{result['certified_accuracy']:.2%} certified" in capsys.readouterr().out
    with Image.open(run.out / "certified.png") as picture:
        assert picture.width > 100
    assert json.loads((run.out / "result.json").read_text()) == result == certified.main(run)

    state = torch.load(run.out / "model.pt")
    channels = state["0.weight"].shape[1]
    plain = certified.network(channels, 8, 3, 8, convolution=nn.Conv2d, linear=nn.Linear)
    plain.load_state_dict(state)
    x = torch.tensor(images[200:260] / 255).float()[:, None].expand(-1, channels, -1, -1)
    assert gs.lipschitz_bound(plain, x[:1]) == pytest.approx(1, abs=1e-4)
    scores, classes = plain(x - images[:200].mean() / 255).topk(2)
    is_right = classes[:, 0] == torch.tensor(labels[200:260])
    proven = is_right & (scores[:, 0] - scores[:, 1] > 2**0.5 * run.radius)
    assert result["certified_accuracy"] == pytest.approx(float(proven.float().mean()))


@pytest.mark.parametrize("side", [8, 15, 32, 64])
def test_the_certified_network_takes_any_side(side):
    model, x = certified.network(3, side, 5, width=4, depth=2), torch.zeros(1, 3, side, side)
    assert model(x).shape == (1, 5)
    assert gs.lipschitz_bound(model, x) < 1 + 1e-4


def test_deep_cca_beats_linear_cca_with_batches_smaller_than_its_features():
    run = cca.DeepCCA("digits", components=4, width=64, epochs=6, batch_size=32, device="cpu")
    batches = run.batches()
    model = cca.deep_cca(batches, run)
    total = cca.held_out_correlation(model, batches)
    streams = batches.training(0), batches.evaluation()
    training, held_out = (torch.cat([x for x, _ in stream]) for stream in streams)

    def by_scikit_learn(views):
        seen, unseen = (
            [v.detach().flatten(1).double() for v in views(x)] for x in (training, held_out)
        )
        pairs = CCA(4, scale=False, max_iter=5000).fit(*seen).transform(*unseen)
        return np.corrcoef(*pairs, rowvar=False).diagonal(4).sum()

    assert total == pytest.approx(by_scikit_learn(model), rel=0.01)
    assert total > by_scikit_learn(cca.halves) + 0.3


def test_a_diverged_copy_task_says_so():
    with pytest.raises(ExperimentError, match="diverged"):
        recurrent.main(recurrent.CopyTask(delay=5, euclidean_lr=1e30, steps=5, device="cpu"))


def test_the_copy_task_is_learned():
    run = recurrent.CopyTask(steps=100, batch_size=32, device="cpu")
    model = recurrent.train(run)
    assert run.delay >= 200
    assert recurrent.recall(model, run.delay, count=200) > 0.95
    assert gs.constraint_error(model) < 1e-5
    assert recurrent.main(replace(run, delay=10, steps=60, method="cayley", lr=1e-3)) > 0.8


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: certified.Certification(Path(), width=3), "--width must be even"),
        (lambda: certified.Certification(Path(), radius=-1), "--radius must be positive"),
        (lambda: cca.DeepCCA(components=300), "--components"),
        (lambda: recurrent.CopyTask(delay=0), "--delay"),
    ],
)
def test_a_bad_setting_is_named(make, cause):
    with pytest.raises(ExperimentError, match=cause):
        make()
