"""Fine-tune a pretrained timm model on a folder of images, keeping its Gram matrices.

    python recipes/finetune.py ~/photos --model resnet18.a1_in1k

Every weight matrix but the new classifier may only turn, so the lengths of its neurons and the
angles between them stay as pretraining left them. --method adamw is the unconstrained baseline.
With --out, the same command resumes an interrupted run.
"""

import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

import timm
import torch
import tyro
from torch import nn

import gen_stiefel as gs
from gen_stiefel.experiments.batches import Batches
from gen_stiefel.experiments.cli import run_recipe
from gen_stiefel.experiments.console import console
from gen_stiefel.experiments.data import Fit
from gen_stiefel.experiments.errors import ExperimentError
from gen_stiefel.experiments.learner import Learner
from gen_stiefel.experiments.runs import RunFolder
from gen_stiefel.experiments.settings import Settings
from gen_stiefel.experiments.trainer import Trainer
from gen_stiefel.experiments.world import World

RATES = {"keep": 0.0075, "adamw": 3e-3}
WARM_UP = 0.1  # of the run


@dataclass(frozen=True)
class FineTuning:
    data: tyro.conf.Positional[Path]
    """A folder or archive of images in class folders."""
    model: str = "resnet18.a1_in1k"
    """A timm model, by its name on the Hugging Face hub."""
    method: Literal["keep", "adamw"] = "keep"
    lr: float | None = None
    """Rate of the kept weights (0.0075); with adamw, of everything (3e-3)."""
    euclidean_lr: float = 3e-3
    """With keep, the rate of the classifier, biases and normalisation."""
    weight_decay: float = 0.01
    """AdamW's, on unconstrained weights."""
    epochs: int = 3
    batch_size: int = 64
    image_size: int | None = None
    """Side of the model's input. None is the one it was trained at."""
    stored_size: int | None = None
    """Hold small images at this side, and enlarge each batch. None is --image-size."""
    fit: Fit = "crop"
    """How images become square: crop keeps the centre, and pad keeps everything."""
    train_split: str | None = None
    """The folder whose subfolders are the classes, where that is unclear."""
    test_split: str | None = None
    """The folder that holds those classes' test images, likewise."""
    train_size: int | None = None
    """Train on this many images only."""
    validation_size: int | None = None
    """Hold this many training images out, and evaluate on them in place of the test set."""
    bf16: bool = False
    """Use mixed precision."""
    seed: int = 0
    device: str = "auto"
    out: Path | None = None
    """Holds the checkpoint, result.json and model.pt, a plain state dict. None saves nothing."""


def load_pretrained(name: str) -> Any:
    try:
        return timm.create_model(name, pretrained=True)
    except (OSError, RuntimeError) as error:
        raise ExperimentError(f"Cannot load the model {name}: {error}") from error


def build_optimizer(model: Any, run: FineTuning) -> torch.optim.Optimizer:
    lr = RATES[run.method] if run.lr is None else run.lr
    if run.method == "adamw":
        return torch.optim.AdamW(
            gs.param_groups(model, lr, weight_decay=run.weight_decay), weight_decay=0
        )
    classifier = set(model.get_classifier().parameters())
    report = gs.constrain(model, weights=lambda _, weight: weight not in classifier, init="keep")
    console.print(str(report).splitlines()[0])
    groups = gs.param_groups(
        model, lr, euclidean_lr=run.euclidean_lr, weight_decay=run.weight_decay
    )
    return gs.optim.CayleyMuon(groups)


def warm_up_then_cosine(share: float) -> float:
    return min(1.0, share / WARM_UP) * (1 + math.cos(math.pi * share)) / 2


def main(run: FineTuning) -> dict[str, Any]:
    """Fine-tune, and print the accuracy on the held-out images."""
    world = World.join(run.device)
    torch.manual_seed(run.seed)
    model = load_pretrained(run.model)
    inputs = timm.data.resolve_model_data_config(model)  # type: ignore[attr-defined,no-untyped-call]
    side = run.image_size or inputs["input_size"][-1]
    shared = "epochs batch_size seed fit train_split test_split train_size validation_size"
    settings = Settings(
        str(run.data),
        image_size=run.stored_size or side,
        **{name: getattr(run, name) for name in shared.split()},
    ).resolved()
    data = settings.images()
    batches = Batches(data, settings, world, (inputs["mean"], inputs["std"]))
    model.reset_classifier(len(data.classes))
    model.to(world.device, memory_format=torch.channels_last)
    if settings.image_size != side:
        model.register_forward_pre_hook(
            lambda _, images: nn.functional.interpolate(images[0], side, mode="bilinear")
        )

    optimizer, steps = build_optimizer(model, run), run.epochs * batches.steps
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: warm_up_then_cosine((step + 0.5) / steps)
    )
    learner = Learner(model, [optimizer], [scheduler], world, "bf16" if run.bf16 else "fp32")
    trainer = Trainer(learner, batches, run.epochs, run.seed, eval_every=0, title="Fine-tuning")
    if folder := run.out and RunFolder(run.out):
        choices = {k: v for k, v in asdict(run).items() if k not in ("data", "device", "out")}
        result = trainer.complete(folder, choices, batches.description)
    else:
        result = trainer.run()

    scores = {f"{data.held_out_name}_accuracy": 1 - result[f"{data.held_out_name}_error"]}
    if run.method == "keep":
        scores["gram_error"] = result["constraint_error"]
    console.print(
        ", ".join(f"{name.replace('_', ' ')} {value:.4g}" for name, value in scores.items())
    )
    result |= {**scores, "classes": data.classes, "settings": asdict(run)}
    if folder:
        world.on_first(lambda: folder.write_json("result.json", result))
    return result


if __name__ == "__main__":
    run_recipe(main)
