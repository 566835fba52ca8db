from functools import partial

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


@pytest.fixture
def graphs(monkeypatch):
    """What `torch.compile` traces. Its default backend takes far longer, and a C++ compiler."""
    traced = []

    def backend(graph, inputs):
        traced.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    return traced
