"""The benchmarks run. Nothing here depends on how long they take."""

import csv
import json

import pytest

from benchmarks import gpu_check, peers, solvers
from benchmarks.__main__ import main
from benchmarks.workloads import workloads


@pytest.mark.filterwarnings("ignore")
def test_each_part_of_the_gpu_check_runs_alone_into_one_file(tmp_path):
    out = tmp_path / "check.json"
    for part in gpu_check.PARTS:
        gpu_check.main((part,), "cpu", small=True, out=out)
    report = json.loads(out.read_text())
    assert " passed" in report["tests"]["output"][-1]
    (steps,) = (case for case in report["steps"].values() if "CayleySGD" in str(case))
    assert {"POGO", "geoopt QR", "torch Muon"} <= steps.keys()
    assert steps["CayleySGD"]["error"] < 1e-5
    assert report["training"]["training, small"]["CayleySGD"]["time over that of torch SGD"] > 0
    assert report["training"]["beside_muon, small"]["GrassmannMuon, gains"]["error"] < 1e-5


def test_a_failed_part_is_recorded_and_fails_the_check(tmp_path, monkeypatch):
    monkeypatch.setitem(gpu_check.PARTS, "steps", lambda *_: 1 / 0)
    with pytest.raises(SystemExit, match="Failed: steps"):
        gpu_check.main(("steps",), "cpu", out=tmp_path / "check.json")
    assert "ZeroDivisionError" in (tmp_path / "check.json").read_text()


@pytest.mark.filterwarnings("ignore")
def test_the_suites_write_one_data_file_and_a_chart(tmp_path):
    for suite in ("stiefel", "grassmann", "stiefel"):
        main((suite,), "one 144", turns=1, out=tmp_path)
    rows = list(csv.DictReader((tmp_path / "results.csv").read_text("utf-8").splitlines()))
    (ours,) = (row for row in rows if row["contender"] == "CayleySGD")
    assert "POGO" in ours["speed-up over"]
    assert {row["suite"] for row in rows} == {"stiefel", "grassmann"}
    assert (tmp_path / "chart.png").exists()


def test_the_solvers_write_to_the_same_file(tmp_path):
    solvers.main("beam", out=tmp_path)
    solvers.main(solvers.solver_problems.smooth_problems()[0].name, limit=0.05, out=tmp_path)
    rows = list(csv.DictReader((tmp_path / "results.csv").read_text("utf-8").splitlines()))
    notes = {row["contender"]: row["note"] for row in rows}
    assert float(notes["recipe"].split()[-1]) < 1e-7
    assert "not converged" not in notes["minimize"]


@pytest.mark.parametrize("peer", [peers.spel, peers.manifold_muon])
def test_the_published_spectral_steps_keep_their_constraint(peer):
    contender = peer(workloads()["one 144×16 layer"].model("cpu"))
    for _ in range(5):
        contender.run()
    assert contender.error() < 1e-5
