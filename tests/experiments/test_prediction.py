import csv
import math
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from gen_stiefel.experiments import cli, prediction
from gen_stiefel.experiments.data import load_dataset
from gen_stiefel.experiments.errors import ExperimentError, UnreadableImage
from gen_stiefel.experiments.prediction import predict
from gen_stiefel.experiments.runs import Run
from gen_stiefel.experiments.training import train
from tests.experiments.support import BLUE, CPU, FORMATS, RED, image_bytes, tiny, write_tree

RUN = FORMATS[0] / "finished"


def test_a_fresh_process_gives_the_predictions_that_the_run_scored():
    random = np.random.default_rng(0)
    files = {
        f"{split}/{kind}/{i}.jpg": image_bytes(random.integers(top, size=(30, 20, 3), dtype="u1"))
        for split in ("train", "test")
        for kind, top in (("=dark", 225), ("light", 255))
        for i in range(25)
    }
    write_tree("set", files)
    settings = tiny(data="set", train_size=None, image_size=12, precision="bf16", dropout=0.2)
    result = train(settings, Path("run"), CPU)
    command = [sys.executable, "-m", "gen_stiefel", "predict", "run", "set/test", "--device", "cpu"]
    rows = list(csv.DictReader(subprocess.check_output(command, text=True).splitlines()))

    assert {row["class"] for row in rows} == {"'=dark", "light"}
    right = [row["class"].lstrip("'") == Path(row["path"]).parent.name for row in rows]
    assert 0 < right.count(False) / 50 == result["test_error"]
    chances = [float(row["probability"]) for row in rows]
    losses = [-math.log(p if hit else 1 - p) for p, hit in zip(chances, right, strict=True)]
    assert sum(losses) / 50 == pytest.approx(result["test_loss"], rel=1e-4)


@pytest.mark.parametrize(("fit", "error"), [("crop", 0.5), ("pad", 0.0)])
def test_a_run_that_pads_sees_the_ends_of_wide_images_and_so_do_its_predictions(fit, error):
    for name, colour in {"red": RED, "blue": BLUE}.items():
        wide = np.zeros((12, 36, 3), np.uint8)
        wide[:, :9] = colour
        write_tree("set", {f"{name}/{i}.png": image_bytes(wide) for i in range(20)})
    settings = tiny(data="set", train_size=None, image_size=12, epochs=10, augment="none", fit=fit)
    settings = replace(settings, method="cayley-muon")  # on two distinct images SGD is erratic
    assert train(settings, Path("run"), CPU)["test_error"] == error
    wrong = [p.label != Path(p.path).parent.name for p in predict("run", "set")]
    assert sum(wrong) / 40 == error


@pytest.mark.parametrize("fixture", FORMATS, ids=lambda folder: folder.name)
def test_a_folder_of_each_format_predicts_what_it_scored(fixture):
    test = load_dataset("digits", Path()).held_out
    pairs = enumerate(zip(test.images.numpy(), test.labels.tolist(), strict=True))
    write_tree("set", {f"{label}/{i}.png": image_bytes(x[..., 0]) for i, (x, label) in pairs})
    wrong = [p.label != Path(p.path).parent.name for p in predict(fixture / "finished", "set")]
    assert sum(wrong) / len(test) == Run(fixture / "finished").result["test_error"]


def test_images_folders_and_archives_give_the_same_answers():
    write_tree("set", {"a.png": RED, "deep/b.PNG": (9, 9, 9), "notes.txt": b"", "._a.png": b""})
    archives = [Path(shutil.make_archive("set", form, "set")).name for form in ("zip", "gztar")]
    state = torch.get_rng_state()
    found = {p.path: p[1:] for p in predict(RUN, "set/a.png", "set/deep/b.PNG", *archives)}
    assert torch.equal(state, torch.get_rng_state())
    assert len(found) == 6
    for path, label, probability in predict(RUN, "set"):
        for source in ("set", *archives):
            assert found[source + path.removeprefix("set")] == (label, pytest.approx(probability))


def test_one_batch_is_read_at_a_time(monkeypatch):
    write_tree("set", {f"{i}.png": RED for i in range(100)})
    read, names = prediction.read_image, []
    monkeypatch.setattr(prediction, "read_image", lambda *a: names.append(a[1]) or read(*a))
    for count, _ in enumerate(predict(RUN, "set")):
        assert len(names) <= count + Run(RUN).settings.batch_size
    assert len(names) == 100


def test_an_unreadable_image_is_named_and_costs_no_other(capsys):
    write_tree("set", {"a.png": RED, "b.png": b"junk", "c.png": RED})
    Path("empty").mkdir()
    with pytest.raises(SystemExit, match=r"2 path\(s\) not classified: set.b\.png, empty"):
        cli.main(["predict", str(RUN), "set", "empty"])
    out, err = capsys.readouterr()
    assert [Path(row[0]).name for row in csv.reader(out.splitlines())] == ["path", "a.png", "c.png"]
    assert "b.png is corrupt" in err
    assert "no images in empty" in err
    with pytest.raises(UnreadableImage):
        list(predict(RUN, "set/b.png"))


def test_what_cannot_be_predicted_is_named():
    write_tree("set", {"notes.txt": b""})
    with pytest.raises(ExperimentError, match="has not finished"):
        predict(FORMATS[0] / "interrupted", "set")
    shutil.copytree(RUN, "run")
    Path("run/model.pt").write_bytes((RUN / "model.pt").read_bytes()[:-100])
    with pytest.raises(ExperimentError, match=r"model\.pt in run is lost or damaged"):
        predict("run", "set")
    shutil.copy(FORMATS[0] / "interrupted/checkpoint.pt", "run/model.pt")
    with pytest.raises(ExperimentError, match=r"Cannot restore run.model\.pt"):
        predict("run", "set")


def test_only_a_reports_own_plots_are_left_out():
    page = b"# Report of gen-stiefel runs"
    write_tree("set", {"report.md": page, "errors-1.png": RED, "cat.png": RED})
    assert [Path(p.path).name for p in predict(RUN, "set")] == ["cat.png"]
