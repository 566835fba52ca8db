"""One run of the command, from its settings to its result."""

import platform
from contextlib import suppress
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

import torch

import gen_stiefel as gs
from gen_stiefel.experiments.batches import Batches
from gen_stiefel.experiments.console import console
from gen_stiefel.experiments.data import NAMED_SETS, Dataset, load_dataset
from gen_stiefel.experiments.data.folders import every_reading
from gen_stiefel.experiments.errors import ExperimentError, require_memory, some
from gen_stiefel.experiments.method_learner import MethodLearner
from gen_stiefel.experiments.networks import activation_bytes, build_network
from gen_stiefel.experiments.runs import Record, Run
from gen_stiefel.experiments.settings import Runtime, Settings
from gen_stiefel.experiments.trainer import Trainer, derived_seed, summary
from gen_stiefel.experiments.world import World


def train(
    settings: Settings, out: Path, runtime: Runtime | None = None, *, reuse_images: bool = False
) -> Record:
    """Train in the folder `out`, going on from its checkpoint, and return its `result.json`.

    A run that has already ended is not repeated. Raises `Diverged` if it ended that way, and
    `RunInUse` if another process has the folder. With `reuse_images`, the images that the last
    call read are not read again.
    """
    settings, runtime, run = settings.resolved(), runtime or Runtime(), Run(out)
    world = runtime.join()
    if not reuse_images:
        load_dataset.cache_clear()

    def has_ended() -> bool:
        run.check(asdict(settings))
        if run.result and settings.data not in NAMED_SETS and Path(settings.data).exists():
            run.check_data(_images_of(run, settings, runtime).identity())
        return bool(run.result)

    if world.on_first(has_ended):
        console.print(f"The run in {out} has already ended.")
        result = world.on_first(run.outcome)
    else:
        result = _complete(run, settings, runtime, world)
    where = f"Saved in {out}"
    try:
        run.weights()
    except ExperimentError as error:
        where = str(error)
    console.print(f"Result: {summary(result)}. {where}")
    return result


def _images_of(run: Run, settings: Settings, runtime: Runtime) -> Dataset:
    """Before format 3 a run's folders may have been read by a guess. Its checksums tell which."""
    if settings.image_size and run.exists and run.description["format"] < 3:
        with suppress(ExperimentError):
            if run.has_data((data := settings.images(runtime.data_dir)).identity()):
                return data
        classes = run.description["data"]["classes"]
        splits = settings.train_split, settings.test_split
        for whole in every_reading(Path(settings.data), settings.image_size, classes, *splits):
            with suppress(ExperimentError):
                data = whole.select(settings.train_size, settings.validation_size)
                if run.has_data(data.identity()):
                    return data
    return settings.images(runtime.data_dir)


def _complete(run: Run, settings: Settings, runtime: Runtime, world: World) -> Record:
    """Whatever can be refused is refused before the folder is made."""
    data, device = _images_of(run, settings, runtime), world.device
    batches = Batches(data, settings, world)
    torch.manual_seed(derived_seed(settings.seed))
    _, side, _, channels = data.train.images.shape
    model = build_network(settings, channels, len(data.classes))
    if device.type == "cpu":  # where the system would kill the process without a word
        count = batches.batch_size
        size = activation_bytes(model, (count, channels, side, side))
        size //= 1 if settings.precision == "fp32" else 2
        require_memory(size, f"A step on {count} images (--batch-size) of {side}×{side} pixels")
    parameters = sum(parameter.numel() for parameter in model.parameters())
    learner = MethodLearner(
        model, settings, settings.epochs * batches.steps, world, runtime.compile
    )
    console.print(
        f"{settings.method} on {settings.data_name} ({len(data.train):,} images, "
        f"{len(data.classes)} classes: {some(data.classes)}), "
        f"{settings.network} network ({parameters:,} parameters), {device}"
    )
    packages = ("torch", "torchvision", "geoopt", "numpy", "pillow")
    versions = {"python": platform.python_version(), "gen-stiefel": gs.__version__}
    return Trainer(learner, batches, settings.epochs, settings.seed, runtime.eval_every).complete(
        run,
        asdict(settings),
        batches.description,
        parameters=parameters,
        versions=versions | {package: version(package) for package in packages},
        hardware={
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
            "platform": platform.platform(),
            "threads": torch.get_num_threads(),
            "compiled": runtime.compile,
        },
    )
