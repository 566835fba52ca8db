"""Built on the meta device, constrained, sharded and then filled: two processes on gloo."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import torch

from tests.pretrained.sharded import CHOICES, RUNS

pytestmark = pytest.mark.xdist_group("sharded")


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    command = [sys.executable, "-m", "tests.pretrained.sharded", str(folder)]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    root = Path(__file__).parents[2]
    process = subprocess.Popen(command, cwd=root, env=environment, process_group=0)
    try:
        assert process.wait(300) == 0
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    return [torch.load(folder / f"{rank}.pt") for rank in "01"]


@pytest.mark.parametrize(("way", "choice"), [(way.__name__, choice) for way, choice in RUNS])
def test_a_sharded_run_equals_one_process(ranks, way, choice):
    for rank in ranks:
        result, alone = rank[f"{way} {choice}"], rank[f"alone {choice}"]
        assert result["is sharded"]
        assert not alone["is sharded"]
        torch.testing.assert_close(result["state"], alone["state"], atol=1e-6, rtol=0)
        assert result["error"] < 1e-5


@pytest.mark.parametrize("choice", CHOICES)
def test_shards_can_be_initialised_in_place(ranks, choice):
    for rank in ranks:
        result = rank[f"initialised {choice}"]
        assert result["error"] < 1e-5
        assert all(value.isfinite().all() for value in result["state"].values())


def test_processes_that_took_different_weights_all_stop(ranks):
    for rank in ranks:
        assert "different weights in different processes" in rank["disagreement"]
