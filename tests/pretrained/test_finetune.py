"""recipes/finetune.py, on a small model whose "pretrained" weights are known."""

from dataclasses import replace
from unittest.mock import Mock

import finetune
import numpy as np
import pytest
import timm
import torch

from gen_stiefel.experiments.errors import ExperimentError
from tests.experiments.support import BLUE, RED, write_tree


@pytest.fixture
def photos(tmp_path):
    noise = np.random.default_rng(0).integers(0, 50, (20, 16, 16, 3))
    files = {
        f"{name}/{k}.png": (0.7 * np.array(colour) + noise[k]).astype(np.uint8)
        for name, colour in {"red": RED, "blue": BLUE}.items()
        for k in range(20)
    }
    return write_tree(tmp_path / "photos", files)


@pytest.mark.parametrize("method", ["keep", "adamw"])
def test_it_learns_and_only_keep_keeps_the_singular_values(method, photos, tmp_path, monkeypatch):
    model = timm.create_model("test_resnet")
    before = model.conv1[3].weight.detach().clone()
    monkeypatch.setattr(finetune, "load_pretrained", lambda name: model)
    options = {"epochs": 10, "batch_size": 8, "image_size": 32, "stored_size": 16, "device": "cpu"}
    run = finetune.FineTuning(photos, method=method, out=tmp_path / "out", **options)
    assert finetune.main(run)["test_accuracy"] == 1
    plain = timm.create_model("test_resnet", num_classes=2)
    plain.load_state_dict(torch.load(tmp_path / "out" / "model.pt"))
    after = plain.conv1[3].weight.detach()
    assert (after - before).norm() > before.norm() / 100
    values = [torch.linalg.svdvals(weight.flatten(1)) for weight in (before, after)]
    assert torch.allclose(*values, rtol=1e-5) == (method == "keep")


@pytest.fixture
def short(photos, tmp_path, monkeypatch):
    """Four steps, of a model whose batch statistics come from very different images."""

    def pretrained(name):
        model = timm.create_model("test_resnet")
        model.bn1.running_mean.fill_(100)
        return model

    monkeypatch.setattr(finetune, "load_pretrained", pretrained)
    options = {"epochs": 2, "batch_size": 16, "image_size": 16, "device": "cpu"}
    return finetune.FineTuning(photos, out=tmp_path / "out", **options)


def test_a_short_run_saves_statistics_of_the_users_images(short):
    finetune.main(short)
    assert torch.load(short.out / "model.pt")["bn1.running_mean"].abs().max() < 10


def test_an_interrupted_run_resumes_and_other_settings_are_refused(short, monkeypatch):
    straight = replace(short, out=short.out.with_name("straight"))
    finetune.main(straight)
    with monkeypatch.context() as patch:
        patch.setattr(finetune.Learner, "evaluate", Mock(side_effect=KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            finetune.main(short)
    assert finetune.main(short) == finetune.main(short)
    weights = (torch.load(run.out / "model.pt") for run in (short, straight))
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    with pytest.raises(ExperimentError, match="--epochs is 2 there, not 3"):
        finetune.main(replace(short, epochs=3))


def test_an_unknown_model_is_named(photos):
    with pytest.raises(ExperimentError, match="Cannot load the model no_such_net"):
        finetune.main(finetune.FineTuning(photos, "no_such_net"))
