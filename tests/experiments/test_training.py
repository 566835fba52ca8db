import json
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from gen_stiefel.experiments.errors import Diverged, ExperimentError, RunInUse
from gen_stiefel.experiments.learner import Learner
from gen_stiefel.experiments.methods import METHODS
from gen_stiefel.experiments.runs import Run
from gen_stiefel.experiments.settings import Runtime, Settings
from gen_stiefel.experiments.training import train
from tests.experiments.support import (
    BLUE,
    CPU,
    FORMATS,
    RED,
    assert_same_run,
    folders,
    read_json,
    score_export,
    tiny,
    write_tree,
    write_zip,
)

OUT = Path("run")


def sabotage(patch, at_step, action):
    """Call `action(learner)` just before a given step of the next run."""
    step, count = Learner.step, iter(range(10**6))

    def sabotaged(self, images, labels):
        if next(count) == at_step:
            action(self)
        return step(self, images, labels)

    patch.setattr(Learner, "step", sabotaged)


def interrupted(settings, at_step):
    def interrupt(learner):
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch:
        sabotage(patch, at_step, interrupt)
        with pytest.raises(KeyboardInterrupt):
            train(settings, OUT, CPU)


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("method", METHODS)
def test_every_method_learns_and_keeps_its_constraint(method):
    settings = tiny(
        method=method, width=8, epochs=4, train_size=512, batch_size=32, schedule="cosine"
    )
    result = train(settings, OUT, CPU)
    assert result["test_error"] < 0.45  # chance is 0.9
    error = result["constraint_error"]
    assert error is None if method in ("sgd", "muon") else error < 1e-5
    assert ("penalty" in result) == method.endswith("-g")
    assert (result.get("condition", 1) > 1) == method.endswith(("search", "joint"))


@pytest.mark.parametrize(
    "changes",
    [
        {"method": "sgd", "precision": "fp16"},
        {"method": "cayley-sgd-search", "search_fraction": 0.2, "overlap_lr": 1e-3},
        {"method": "cayley-adam-search", "search_fraction": 0.5, "schedule": "cosine"},
        {"method": "cayley-adam-joint", "precision": "bf16"},
        {"method": "adam-g"},
        {"method": "muon"},
        {"method": "cayley-muon-joint"},
        {"method": "geoopt-sgd"},
        {"method": "geoopt-adam-g"},
    ],
    ids=lambda changes: changes["method"],
)
def test_an_interrupted_run_resumes_to_the_same_result(changes):
    settings = tiny(epochs=3, dropout=0.2, augment="crop-flip", **changes)
    train(settings, Path("straight"), CPU)
    interrupted(settings, at_step=6)
    assert len(Run(OUT).metrics) == 1
    train(settings, OUT, CPU)
    assert_same_run(OUT, Path("straight"))


def test_a_crash_while_saving_leaves_the_last_checkpoint_whole(monkeypatch):
    def half_save(state, file):
        file.write(b"half")
        raise OSError("No space left on device")

    sabotage(monkeypatch, 6, lambda _: monkeypatch.setattr(torch, "save", half_save))
    with pytest.raises(ExperimentError, match=r"Cannot write .*checkpoint\.pt: No space"):
        train(tiny(), OUT, CPU)
    assert len(torch.load(OUT / "checkpoint.pt")["metrics"]) == 1
    assert not list(OUT.glob("*.partial"))


def test_a_checkpoint_with_a_zeroed_tensor_is_refused():
    interrupted(tiny(), at_step=6)
    path = OUT / "checkpoint.pt"
    head = next(v for v in torch.load(path)["state"]["model"].values() if v.shape == (10, 16))
    path.write_bytes(path.read_bytes().replace(head.numpy().tobytes(), bytes(head.nbytes)))
    with pytest.raises(ExperimentError, match=r"checkpoint\.pt is damaged: its checksum"):
        train(tiny(), OUT, CPU)


def test_a_lost_model_is_not_called_saved_and_can_be_exported_again(capsys):
    for out in (OUT, Path("whole")):
        train(tiny(), out, CPU)
    (OUT / "model.pt").unlink()
    capsys.readouterr()
    train(tiny(), OUT, CPU)
    assert "is lost or damaged. To export it again, delete result.json" in capsys.readouterr().out
    (OUT / "result.json").unlink()
    train(tiny(), OUT, CPU)
    assert_same_run(OUT, Path("whole"))


def test_a_run_of_ten_steps_is_scored_and_exported_with_sound_statistics():
    result = train(Settings(train_size=128, epochs=10), OUT, CPU)
    assert result["test_error"] < 0.4  # the running statistics give 0.9
    assert score_export(OUT)[1] == pytest.approx(result["test_error"])


def test_fresh_statistics_are_those_of_unaugmented_images():
    settings = tiny(augment="crop-flip", standardize=False)
    train(settings, OUT, CPU)
    state = torch.load(OUT / "model.pt")
    kernel, mean = (
        next(value for key, value in state.items() if key.endswith(end))
        for end in ("weight", "running_mean")
    )
    images = settings.resolved().images().train.images.permute(0, 3, 1, 2) / 255
    pooled = torch.max_pool2d(torch.conv2d(images, kernel, padding=1), 2)
    torch.testing.assert_close(mean, pooled.mean((0, 2, 3)))


def test_how_often_a_short_run_is_scored_leaves_no_trace_in_it(monkeypatch):
    monkeypatch.setattr("gen_stiefel.experiments.trainer._SETTLED", 1)  # reached in epoch 3
    for every in (0, 1):
        train(tiny(epochs=3), Path(str(every)), replace(CPU, eval_every=every))
    torch.testing.assert_close(torch.load("0/model.pt"), torch.load("1/model.pt"), rtol=0, atol=0)


def test_a_step_too_large_for_memory_is_refused_before_it_is_taken(monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=10**8))
    with pytest.raises(ExperimentError, match=r"A step on 1024 images \(--batch-size\)"):
        train(Settings(batch_size=1024), OUT, CPU)
    assert not OUT.exists()


def test_the_exported_model_is_plain_and_has_the_reported_error():
    settings = tiny(method="cayley-sgd-joint", train_size=256)
    result = train(settings, OUT, CPU)
    assert (result["test_loss"], result["test_error"]) == pytest.approx(score_export(OUT), rel=1e-5)


def test_the_folder_holds_settings_versions_metrics_and_events():
    train(tiny(epochs=5, validation_size=50), OUT, replace(CPU, eval_every=2))
    description, metrics = read_json(OUT / "run.json"), read_json(OUT / "metrics.json")
    assert (description["format"], description["settings"]["epochs"]) == (3, 5)
    assert description["versions"]["torch"] in torch.__version__
    assert [m["epoch"] for m in metrics if m.get("validation_images") == 50] == [2, 4, 5]
    assert "test" not in json.dumps([metrics, read_json(OUT / "result.json")])
    events = EventAccumulator(str(OUT / "tensorboard")).Reload().Scalars("train_loss")
    assert [event.value for event in events] == pytest.approx([m["train_loss"] for m in metrics])


def test_a_finished_run_is_shown_and_other_settings_never_touch_it(capsys):
    result = train(tiny(), OUT, CPU)
    before = snapshot(OUT)
    assert train(tiny(), OUT, CPU) == result
    assert "has already ended" in capsys.readouterr().out
    with pytest.raises(ExperimentError, match="--seed is 0 there, not 1"):
        train(tiny(seed=1), OUT, CPU)
    assert snapshot(OUT) == before


def test_someone_elses_files_are_never_overwritten():
    write_tree(OUT, {"model.pt": b"precious"})
    with pytest.raises(ExperimentError, match=r"already has a model\.pt"):
        train(tiny(), OUT, CPU)


def test_a_run_in_use_is_left_alone():
    with Run(OUT).lock(), pytest.raises(RunInUse):
        train(tiny(), OUT, CPU)


@pytest.mark.parametrize("has_ended", [False, True])
@pytest.mark.parametrize("renames", [False, True])
def test_a_run_is_not_taken_for_one_on_other_images(has_ended, renames):
    write_tree("set", {f"{kind}/{i}.png": RED for kind in "ab" for i in range(4)})
    settings = tiny(data="set", train_size=None, image_size=8)
    train(settings, OUT, CPU) if has_ended else interrupted(settings, at_step=1)
    Path("set/b").rename("set/c") if renames else write_tree("set", {"a/0.png": BLUE})
    with pytest.raises(ExperimentError, match="data have changed"):
        train(settings, OUT, CPU)


@pytest.mark.parametrize(
    "method", ["sgd", "cayley-sgd", "cayley-adam-joint", "sgd-g", "geoopt-sgd"]
)
def test_a_diverged_run_stops_and_keeps_its_last_good_checkpoint(monkeypatch, method):
    sabotage(monkeypatch, 5, lambda learner: learner.model[-1].bias.data.fill_(torch.inf))
    for _ in range(2):
        with pytest.raises(Diverged, match=r"diverged in epoch 2.* holds epoch 1"):
            train(tiny(method=method, epochs=3), OUT, CPU)
    weights = torch.load(OUT / "checkpoint.pt")["state"]["model"]
    assert all(value.isfinite().all() for value in weights.values())
    assert not (OUT / "model.pt").exists()


@pytest.mark.parametrize("fixture", FORMATS, ids=lambda folder: folder.name)
def test_a_folder_of_each_format_resumes(fixture):
    shutil.copytree(fixture / "interrupted", OUT)
    expected = read_json(fixture / "finished" / "result.json")
    result = train(Run(OUT).settings, OUT, CPU)
    assert Run(OUT).metrics[0] == read_json(fixture / "interrupted" / "metrics.json")[0]
    assert result["train_loss"] == pytest.approx(expected["train_loss"], rel=1e-3)


def make_format_2(folder):
    description = read_json(folder / "run.json")
    del description["settings"]["fit"]
    description["settings"] |= {"train_split": None, "test_split": None}
    Run(folder).write_json("run.json", description | {"format": 2})


@pytest.mark.parametrize(
    ("names", "train_split", "test_split"),
    [
        ("training_set/a training_set/b test_set/a test_set/b", "training_set", "test_set"),
        ("train/a train/b holdout/a holdout/b", "train", "holdout"),
        ("a/siamese a/persian b/pug b/husky", ".", "."),
    ],
)
def test_a_run_whose_layout_was_guessed_resumes_by_the_same_command(names, train_split, test_split):
    settings = tiny(data=str(folders(Path("set"), names)), train_size=None, image_size=8)
    named = replace(settings, train_split=train_split, test_split=test_split)
    train(named, Path("straight"), CPU)
    interrupted(named, at_step=1)
    make_format_2(OUT)
    for _ in range(2):
        train(settings, OUT, CPU)
    assert_same_run(OUT, Path("straight"))
    write_tree("set", {f"{names.split()[0]}/0.png": BLUE})
    with pytest.raises(ExperimentError, match="unclear"):
        train(settings, OUT, CPU)


def test_a_run_on_misspelt_zip_names_resumes():
    source = folders(Path("set"), "猫 é")
    settings = tiny(data="set.zip", train_size=None, image_size=8)
    write_zip("set.zip", source, lambda name: name.encode().decode("cp437").encode(), marked=True)
    interrupted(settings, at_step=1)
    make_format_2(OUT)
    write_zip("set.zip", source, str.encode)
    assert train(settings, OUT, CPU)["epoch"] == 2


def test_folder_names_are_those_of_earlier_releases():
    assert Settings().folder_name() == "digits_small_cayley-muon_seed0_fb70973e"
    assert len({Settings(".", fit=fit).folder_name() for fit in ("crop", "pad")}) == 2


def test_a_run_of_the_former_default_method_says_how_to_resume_it():
    shutil.copytree(FORMATS[0] / "interrupted", OUT)
    with pytest.raises(ExperimentError, match="pass --method cayley-sgd-joint"):
        train(Settings(), OUT, CPU)


def test_a_folder_from_a_later_release_is_refused():
    write_tree(OUT, {"run.json": b'{"format": 4, "settings": {}}'})
    with pytest.raises(ExperimentError, match="newer gen-stiefel"):
        train(tiny(), OUT, CPU)


def test_fp32_switches_cudnns_tf32_off_for_the_run_alone(tmp_path, monkeypatch):
    seen, step = set(), Learner.step

    def watched(self, *batch):
        seen.add(torch.backends.cudnn.allow_tf32)
        return step(self, *batch)

    monkeypatch.setattr(Learner, "step", watched)
    train(Settings(epochs=1, width=4, train_size=64), tmp_path)
    assert seen == {False}
    assert torch.backends.cudnn.allow_tf32


def test_several_processes_are_not_put_on_one_gpu(tmp_path, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    with pytest.raises(ExperimentError, match="every process on one GPU"):
        train(Settings(), tmp_path, Runtime(device="cuda:1"))
