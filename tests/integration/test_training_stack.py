"""Compilers, mixed precision, accumulation and Lightning."""

import copy
import shutil

import lightning
import pytest
import torch
from torch import nn

import gen_stiefel as gs
from gen_stiefel import testing
from tests.support import (
    assert_same_state,
    batch,
    constrained_cnn,
    loss_at,
    optimizer_for,
    snapshot,
    train,
)


def _pair(**options):
    model = constrained_cnn(overlap="kronecker", **options)
    return [(m, optimizer_for(m, overlap_lr=1e-3)) for m in (model, copy.deepcopy(model))]


@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
def test_compile():
    (model, optimizer), eager = _pair()
    compiled = torch.compile(model, fullgraph=True)
    train(compiled, optimizer, 1)
    with torch.compiler.set_stance("fail_on_recompile"):
        train(compiled, optimizer, [1, 2])
    train(*eager, 3)
    assert_same_state(model, eager[0], atol=1e-4)
    testing.assert_feasible(compiled)


def test_a_loss_with_the_penalty_compiles():
    model = constrained_cnn("grassmann")

    def loss(images):
        return model(images).sum() + gs.orthogonality_penalty(model)

    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True)
    gradients = [torch.autograd.grad(f(batch(0)[0]), model[3].weight) for f in (loss, compiled)]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    (model, optimizer), _ = _pair()
    train(model, optimizer, 2)
    exported = torch.export.export(model, (batch(0)[0],), strict=strict)
    assert torch.equal(exported.module()(batch(1)[0]), model(batch(1)[0]))
    train(model, optimizer, 1)
    testing.assert_feasible(model)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_with_a_scaler_that_skips_an_overflow(dtype):
    (model, optimizer), _ = _pair()
    scaler = torch.amp.GradScaler("cpu", init_scale=256.0)
    for step in range(6):
        before = snapshot(model)
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype):
            scaler.scale(loss_at(model, step) * (torch.inf if step == 3 else 1)).backward()
            scaler.step(optimizer)
        scaler.update()
        changed = {not torch.equal(before[key], value) for key, value in model.named_parameters()}
        assert changed == {step != 3}
        testing.assert_feasible(model)


def test_gradient_accumulation_equals_one_large_batch():
    (model, optimizer), whole = _pair(dtype=torch.float64)
    for step in range(4):
        optimizer.zero_grad()
        for images, labels in zip(*(t.chunk(2) for t in batch(step, torch.float64)), strict=True):
            (nn.functional.cross_entropy(model(images), labels) / 2).backward()
        optimizer.step()
    train(*whole, 4)
    assert_same_state(model, whole[0], atol=1e-9)


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = constrained_cnn(overlap="dense")

    def training_step(self, step, _):
        return loss_at(self.network, int(step))

    def validation_step(self, *_):
        testing.assert_feasible(self)
        assert len(gs.overlap_condition(self)) == 3

    def configure_optimizers(self):
        optimizer = optimizer_for(self, gs.optim.CayleyAdam, overlap_lr=0.01)
        return [optimizer], [gs.optim.SearchThenTrain(optimizer, 2)]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("pause", [1, 2, 3])
def test_lightning_fits_and_resumes(pause, tmp_path):
    def fit(module, epochs, **options):
        quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_checkpointing"], False)
        trainer = lightning.Trainer(max_epochs=epochs, accelerator="cpu", **quiet)
        trainer.fit(module, torch.arange(3), torch.arange(1), **options)
        return trainer

    whole, resumed = Classifier(), Classifier()
    first, by_hand = copy.deepcopy(whole), copy.deepcopy(whole)
    fit(whole, 4)
    fit(first, pause).save_checkpoint(tmp_path / "pause.ckpt")
    fit(resumed, 4, ckpt_path=tmp_path / "pause.ckpt")
    (optimizer,), (scheduler,) = by_hand.configure_optimizers()
    for _ in range(4):
        train(by_hand.network, optimizer, 3)
        scheduler.step()
    assert_same_state(whole, by_hand)
    assert_same_state(resumed, by_hand)
