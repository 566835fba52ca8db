import shutil
from dataclasses import asdict, replace
from pathlib import Path

import pytest

from gen_stiefel.experiments import cli, papers
from gen_stiefel.experiments.report import plots
from gen_stiefel.experiments.report.groups import group_runs, stiefel_entries
from gen_stiefel.experiments.runs import Run
from tests.experiments.support import tiny, write_tree


def fabricate(settings, errors, processes=1):
    """Run folders with given test errors, in %. None is a diverged run. Search epochs take 9 s."""
    runs = []
    for seed, error in enumerate(errors):
        seeded = replace(settings, seed=seed).resolved()
        run = Run(Path("runs", f"{seeded.folder_name()}-{processes}"))
        run.folder.mkdir(parents=True)
        run.write_json(
            "run.json", {"format": 1, "settings": asdict(seeded), "processes": processes}
        )
        metrics = [
            {"epoch": epoch, "lr": 0.1, "train_loss": (1 + seed) / epoch, "penalty": 1.0}
            | {"searching": searching, "seconds": 9 if searching else 3}
            | {"test_error": (error or 0) / 100}
            for epoch, searching in ((1, "search" in settings.method), (2, False))
        ]
        run.write_json("metrics.json", metrics)
        finished = {"status": "finished", **metrics[-1], "seconds": 7200}
        run.write_json("result.json", {"status": "diverged"} if error is None else finished)
        runs.append(run)
    return runs


def report():
    cli.main(["report", "runs"])
    return Path("runs/report/report.md").read_text(encoding="utf-8")


@pytest.fixture
def _no_drawing(monkeypatch):
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda self, path: None)


@pytest.mark.usefixtures("_no_drawing")
def test_the_stiefel_tables_give_mean_and_deviation_beside_the_papers():
    fabricate(papers.stiefel_protocol("svhn", "vgg-16", "cayley-adam-search"), [1, 2, 6])
    text = report()
    assert "| vgg-16 | cayley-adam-search | 3.00 ± 2.65 (n=3); paper: 3.41 ± 0.04 |" in text
    assert "| 3; paper: 131 | 9; paper: 286 | 2; paper: 8.14 |" in text


@pytest.mark.usefixtures("_no_drawing")
def test_the_batch_norm_tables_give_the_median_and_the_best_run():
    fabricate(papers.batch_norm_protocol("svhn-extra", "wrn-22-8", "adam-g"), [1, 2, 6, None])
    fabricate(papers.batch_norm_protocol("cifar100", "wrn-40-10", "sgd"), [20], processes=2)
    text = report()
    assert "| wrn-22-8 | 2.00 (n=3, 1 diverged); paper: 1.55 |" in text
    assert "| adam-g | 1.00 (n=3, 1 diverged); paper: 1.49 |" in text
    assert "| wrn-40-10 | 20.00 (n=1); paper: 18.39 |" in text


@pytest.mark.usefixtures("_no_drawing")
@pytest.mark.parametrize(
    "change",
    [
        {"epochs": 199},
        {"lr": 0.2},
        {"gradient": "riemannian"},
        {"precision": "bf16"},
        {"train_size": 100},
        {"data": "my/cifar10"},
        {"network": "vgg-16-cho"},
    ],
    ids=lambda change: next(iter(change)),
)
def test_no_published_value_stands_beside_other_settings(change):
    protocol = papers.stiefel_protocol("cifar10", "vgg-16", "cayley-sgd-search")
    fabricate(replace(protocol, **change), [5])
    text = report()
    assert "5.00" in text
    assert "paper:" not in text


def test_a_curve_is_the_mean_over_seeds():
    runs = fabricate(papers.stiefel_protocol("svhn", "wrn-28-10", "cayley-sgd-search"), [10, 30])
    figures = dict(plots.stiefel_figures(stiefel_entries(group_runs(runs))))
    loss, accuracy = (figure.axes[0].lines[0].get_xydata() for figure in figures.values())
    assert loss.tolist() == [[1, 1.5], [2, 0.75]]
    assert accuracy.ravel() == pytest.approx([9 / 60, 80, 12 / 60, 80])


def test_a_users_names_stay_text(capsys):
    fabricate(tiny(data=r"[red]a|b $\nope$ :smile:"), [5])
    assert r"\[red\]a\|b \$\\nope\$ :smile:" in report()
    assert r"[red]a|b $\nope$ :smile:" in capsys.readouterr().out
    assert Path("runs/report/curves-1.png").read_bytes().startswith(b"\x89PNG")


def test_folders_of_format_1_are_reported():
    shutil.copytree(Path(__file__).parent / "format-1", "runs")
    error = Run(Path("runs/finished")).result["test_error"]
    text = report()
    assert f"| 1 | {100 * error:.2f} |" in text
    assert "1 unfinished" in text


def test_someone_elses_report_is_never_overwritten():
    fabricate(tiny(), [5])
    write_tree("runs/report", {"report.md": b"My notes"})
    with pytest.raises(SystemExit, match="not one of these reports"):
        report()
