"""The layer types that fuse several projections in one weight, and where each cuts its outputs.

Nothing in a weight's name or shape tells this. `benchmarks.architectures` checks every entry
against the layer's forward pass.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from operator import attrgetter
from typing import Any

from torch import Tensor, nn

from gen_stiefel.layers.views import View

_LIBRARIES = ("transformers", "timm", "torchvision")


def _runs(count: int, *sizes: int) -> View:
    """`count` runs of outputs, in each of which the projections have these sizes."""
    return View([count * size for size in sizes], interleaved=count)


def _grouped_queries(queries: int, keys: int, size: int, runs: int = 1) -> View:
    return View([queries * size, keys * size, keys * size], interleaved=runs)


def _falcon(m: Any) -> View:
    runs = m.num_kv_heads if m.new_decoder_architecture or not m.multi_query else 1
    return _grouped_queries(m.num_heads, m.num_kv_heads, m.head_dim, runs)


def _delta_net(m: Any) -> View:
    return View([m.key_dim, m.key_dim, m.value_dim, m.value_dim], interleaved=m.num_k_heads)


# Each entry is file.Class.attribute, and its function is given that class's instance.
LAYOUTS: dict[str, Callable[[Any], View]] = {
    entry: layout
    for layout, entries in {
        (lambda m: View(2)): """
            glm.GlmMLP.gate_up_proj  glm4.Glm4MLP.gate_up_proj  phi3.Phi3MLP.gate_up_proj
            granitemoeshared.GraniteMoeSharedMLP.input_linear  modernbert.ModernBertMLP.Wi
            mamba.MambaMixer.in_proj  falcon_mamba.FalconMambaMixer.in_proj
            jamba.JambaMambaMixer.in_proj  mlp.GluMlp.fc1  pvt_v2.Attention.kv
            twins.GlobalSubSampleAttn.kv""",
        (lambda m: View(3)): """
            attention.Attention.qkv  beit.Attention.qkv  cait.TalkingHeadAttn.qkv
            davit.ChannelAttention.qkv  davit.WindowAttention.qkv  eva.EvaAttention.qkv
            hiera.MaskUnitAttention.qkv  metaformer.Attention.qkv  xcit.XCA.qkv
            swin_transformer.WindowAttention.qkv  swin_transformer_v2.WindowAttention.qkv
            swin_transformer.ShiftedWindowAttention.qkv  twins.LocallyGroupedAttn.qkv
            blip.BlipAttention.qkv  lfm2.Lfm2ShortConv.in_proj  mpt.MptAttention.Wqkv
            modernbert.ModernBertAttention.Wqkv  openai.Attention.c_attn
            edgenext.CrossCovarianceAttn.qkv  qwen2_vl.VisionAttention.qkv
            qwen2_5_vl.Qwen2_5_VLVisionAttention.qkv  qwen3_vl.Qwen3VLVisionAttention.qkv""",
        (lambda m: View(2 if m.is_cross_attention else 3)): "gpt2.GPT2Attention.c_attn",
        (lambda m: View(3, interleaved=m.config.num_attention_heads)): """
            gpt_neox.GPTNeoXAttention.query_key_value
            persimmon.PersimmonAttention.query_key_value""",
        (lambda m: View(3, interleaved=m.num_attention_heads)): """
            deberta.DisentangledSelfAttention.in_proj
            minimax.MiniMaxLightningAttention.qkv_proj""",
        (lambda m: View(3, interleaved=m.num_heads)): "bloom.BloomAttention.query_key_value",
        (lambda m: View(3, interleaved=m.mp_num)): "codegen.CodeGenAttention.qkv_proj",
        (lambda m: View(3, interleaved=m.num_heads if m.head_first else 1)): """
            maxxvit.Attention2d.qkv  maxxvit.AttentionCl.qkv""",
        (lambda m: _runs(m.num_heads, m.key_dim, m.key_dim, m.val_dim)): """
            tiny_vit.Attention.qkv  levit.Attention.qkv.linear""",
        (lambda m: _runs(m.num_heads, m.qk_nope_head_dim, m.v_head_dim)): """
            deepseek_v2.DeepseekV2Attention.kv_b_proj
            deepseek_v3.DeepseekV3Attention.kv_b_proj""",
        (
            lambda m: _grouped_queries(
                m.config.num_attention_heads, m.num_key_value_heads, m.head_dim
            )
        ): "phi3.Phi3Attention.qkv_proj  dbrx.DbrxAttention.Wqkv",
        (
            lambda m: _grouped_queries(m.num_heads, m.kv_heads, m.head_dim, m.kv_heads)
        ): "gpt_bigcode.GPTBigCodeAttention.c_attn",
        _falcon: "falcon.FalconAttention.query_key_value",
        _delta_net: "qwen3_next.Qwen3NextGatedDeltaNet.in_proj_qkvz",
        (lambda m: View([m.intermediate_size, m.conv_dim, m.num_heads])): """
            mamba2.Mamba2Mixer.in_proj  bamba.BambaMixer.in_proj""",
        # Stacks of experts that lack the attributes by which the others describe themselves.
        (lambda m: View(2, filter_dim=2, stacked=True)): "llama4.Llama4TextExperts.gate_up_proj",
        (lambda m: View(filter_dim=2)): "llama4.Llama4TextExperts.down_proj",
        (lambda m: View(filter_dim=1)): "jetmoe.JetMoeParallelExperts.weight",
        (lambda m: View(m.moe_num_experts)): "dbrx.DbrxExpertGLU.w1  dbrx.DbrxExpertGLU.v1",
        (lambda m: View(m.moe_num_experts, block_dim=0, filter_dim=1)): "dbrx.DbrxExpertGLU.w2",
    }.items()
    for entry in entries.split()
}


def fused_views(model: nn.Module) -> Iterator[tuple[str, Tensor, View]]:
    """Yield each entry that applies in `model`, with its weight and its view."""
    for module in model.modules():
        # A subclass with a forward pass of its own may cut elsewhere.
        author = next(kind for kind in type(module).__mro__ if "forward" in vars(kind))
        if not author.__module__.startswith(tuple(f"{name}." for name in _LIBRARIES)):
            continue
        file = author.__module__.rpartition(".")[2].removeprefix("modeling_")
        prefix = f"{file}.{author.__name__}."
        for entry in (entry for entry in LAYOUTS if entry.startswith(prefix)):
            with suppress(AttributeError):  # this instance keeps its projections apart
                holder = attrgetter(entry.removeprefix(prefix))(module)
                yield entry, getattr(holder, "weight", holder), LAYOUTS[entry](module)
