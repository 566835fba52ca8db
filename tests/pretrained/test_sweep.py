"""A quick part of benchmarks.architectures, whose judge watches the forward pass."""

import pytest

import gen_stiefel as gs
from benchmarks.architectures.catalogue import ARCHITECTURES
from benchmarks.architectures.sweep import judge
from gen_stiefel.layers.fused import LAYOUTS

FUSED = ["phi3", "codegen", "falcon, grouped", "gpt_oss", "llama4_text", "mamba", "tiny_vit"]


@pytest.mark.parametrize("name", [*FUSED, "cohere"])
def test_an_architecture_is_read_as_its_forward_pass_uses_it(name):
    verdict = judge(ARCHITECTURES[name])
    assert verdict.faults == []
    assert verdict.share > 0.95
    assert bool(verdict.cut) == (name in FUSED)


@pytest.mark.parametrize(
    ("view", "fault"), [(gs.View(3), "cut wrongly"), (gs.View(filter_dim=1), "wrong side")]
)
def test_the_judge_sees_a_wrong_view(view, fault, monkeypatch):
    monkeypatch.setitem(LAYOUTS, "codegen.CodeGenAttention.qkv_proj", lambda layer: view)
    assert fault in judge(ARCHITECTURES["codegen"]).faults[0]


def test_the_judge_sees_a_table(monkeypatch):
    monkeypatch.setattr("gen_stiefel.layers.selection.not_hidden", lambda *_, **__: {})
    assert any("A_log is not used as a linear" in f for f in judge(ARCHITECTURES["mamba"]).faults)
