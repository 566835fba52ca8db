"""The command as users meet it: its flags and messages, signals, and torchrun."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch

from gen_stiefel import __main__ as entry
from gen_stiefel.experiments import cli
from gen_stiefel.experiments.learner import Learner
from gen_stiefel.experiments.runs import Run
from tests.experiments.support import (
    BLUE,
    RED,
    assert_same_run,
    read_json,
    score_export,
    write_tree,
)

SMALL = "train --device cpu --threads 1 --width 4 --train-size 256 --method cayley-sgd-joint"
OWN = ["train", "--width", "4", "--epochs", "1", "--image-size", "8", "--data"]
PHOTOS = {f"{kind}/{i}.png": hue for kind, hue in (("cat", RED), ("dog", BLUE)) for i in range(5)}


def test_with_no_arguments_it_learns_the_digits_and_can_be_run_again(capsys):
    cli.main(["train"])
    (result,) = map(read_json, Path("runs").glob("*/result.json"))
    assert result["test_error"] <= 0.03
    assert result["constraint_error"] < 1e-5
    capsys.readouterr()
    cli.main(["train"])
    assert f"test error {result['test_error']:.2%}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train --method adam", "Unknown method 'adam'"),
        ("train --network resnet", "Unknown network 'resnet'"),
        ("train --data nowhere", "nowhere. --data takes a path or digits"),
        ("train --lr -1", "--lr must be at least 0"),
        ("train --lr nan", "--lr must be at least 0"),
        ("train --epochs 0", "--epochs must be at least 1"),
        ("train --momentum 1", "--momentum must be at least 0 and below 1"),
        ("train --method sgd --overlap-lr 1", "--overlap-lr does not apply to --method sgd"),
        ("train --network vgg-11 --width 8", "--width does not apply to --network vgg-11"),
        ("train --train-size 5000", "has 1,438 images"),
        ("train --device abacus", "Cannot use --device abacus"),
        ("train --threads 0", "--threads must be at least 1"),
        ("train --train-split a", "--train-split does not apply to --data digits"),
        ("train --fit pad", "--fit does not apply to --data digits"),
        ("predict nowhere .", "nowhere is not a run folder"),
        ("predict run cat.png", "There is no cat.png"),
        ("predict run", "Name at least one image"),
        ("report nowhere", "No run under nowhere"),
    ],
)
def test_bad_input_gets_one_message_and_leaves_nothing_behind(arguments, message):
    with pytest.raises(SystemExit, match=message):
        cli.main(arguments.split())
    assert not list(Path().iterdir())


def test_a_reports_plots_do_not_become_a_class():
    write_tree(".", PHOTOS)
    cli.main([*OWN, "."])
    cli.main(["report", "runs"])
    cli.main([*OWN, ".", "--out", "second"])
    assert Run(Path("second")).description["data"]["classes"] == ["cat", "dog"]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_names_that_are_not_utf_8_pass_through_every_command(capsys):
    name = os.fsdecode(b"caf\xe9")
    write_tree(name, {path.replace("cat", name): colour for path, colour in PHOTOS.items()})
    cli.main([*OWN, name, "--out", f"runs/{name}"])
    cli.main(["report", "runs"])
    cli.main(["predict", f"runs/{name}", name])
    assert r"caf\udce9/caf\udce9/0.png," in capsys.readouterr().out
    assert r"caf\udce9" in Path("runs/report/runs.csv").read_text("utf-8")


@pytest.mark.parametrize("library", [torch, np])
def test_running_out_of_memory_gets_one_line(monkeypatch, library):
    monkeypatch.setattr(Learner, "step", lambda *_: library.empty(2**57))
    with pytest.raises(SystemExit, match="Memory ran out"):
        cli.main(SMALL.split())


def test_a_full_disk_gets_one_line():
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, limits[1]))
    try:
        with pytest.raises(SystemExit, match=r"Cannot write .*checkpoint\.pt: .*File too large"):
            cli.main(SMALL.split())
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_without_the_extra_it_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "tyro", None)
    with pytest.raises(SystemExit, match=r'(?s)missing: tyro.*pip install "\.\[recipes\]"'):
        entry.main()


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
def test_after_ctrl_c_and_kill_9_the_same_command_reaches_the_same_result():
    arguments = f"{SMALL} --epochs 16 --batch-size 32 --dropout 0.1 --out".split()
    run = Run(Path("stopped"))
    for stop, status in ((signal.SIGINT, 130), (signal.SIGKILL, -9)):
        done, deadline = len(run.metrics), time.monotonic() + 120
        with subprocess.Popen(
            [sys.executable, "-m", "gen_stiefel", *arguments, "stopped"],
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # shells may ignore it
        ) as process:
            while (
                len(run.metrics) <= done and process.poll() is None and time.monotonic() < deadline
            ):
                time.sleep(0.005)
            process.send_signal(stop)
            assert "Traceback" not in process.communicate()[1]
        assert (process.returncode, run.result) == (status, None)
    cli.main([*arguments, "stopped"])
    cli.main([*arguments, "straight"])
    assert_same_run(run.folder, Path("straight"))


def test_two_processes_under_torchrun_count_each_test_image_once():
    torchrun = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    command = f"{torchrun} -m gen_stiefel {SMALL} --epochs 4 --batch-size 32 --out run"
    finished = subprocess.run(
        [sys.executable, *command.split()], capture_output=True, text=True, timeout=300
    )
    assert finished.returncode == 0, finished.stderr
    assert finished.stdout.count("Result:") == 1

    run = Run(Path("run"))
    assert (run.description["processes"], run.result["test_images"]) == (2, 359)
    assert (run.result["test_loss"], run.result["test_error"]) == pytest.approx(
        score_export(run.folder), rel=1e-5
    )
    assert run.result["constraint_error"] < 1e-5

    (run.folder / "result.json").unlink()
    with pytest.raises(SystemExit, match="begun with 2 process"):
        cli.main(command.split("gen_stiefel ")[1].split())
