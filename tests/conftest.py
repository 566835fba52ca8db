import os
from contextlib import nullcontext

import pytest
import torch
from hypothesis import HealthCheck, settings
from threadpoolctl import threadpool_limits

from gen_stiefel.backend.device import as_accelerator

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=25, suppress_health_check=HealthCheck
)
settings.register_profile("thorough", deadline=None, max_examples=1000)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "seeded"))

# The tensors are small, and the suite runs in several processes, whose idle threads would spin.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
threadpool_limits(1)


def pytest_addoption(parser):
    parser.addoption("--device", default="cuda", help="where test_cuda.py runs")
    parser.addoption("--steps", default=1000, type=int, help="the length of its long runs")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["asking", "as a GPU"])
def either_switch(request):
    """Run a test under both settings of the one switch between devices."""
    with nullcontext() if request.param == "asking" else as_accelerator():
        yield
