import pytest
import torch

from gen_stiefel.experiments.data import load_dataset


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    """One thread, a scratch working folder, and no data set left over from another test."""
    monkeypatch.chdir(tmp_path)
    load_dataset.cache_clear()
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
