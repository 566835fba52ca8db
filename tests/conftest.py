import os

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=25, suppress_health_check=HealthCheck
)
settings.register_profile("thorough", deadline=None, max_examples=1000)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "seeded"))

torch.set_num_threads(1)  # the tensors are small, and the suite runs in several processes


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
