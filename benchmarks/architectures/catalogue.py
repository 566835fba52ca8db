"""Small random instances of the architectures in transformers, timm and torchvision."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from typing import Any

import timm
import torch
import torchvision
import transformers
from torch import Tensor, nn


@dataclass(frozen=True)
class Architecture:
    family: str
    build: Callable[[], nn.Module]
    outputs: Callable[[nn.Module], Tensor]
    has_head: bool = True


_TOKENS = torch.randint(3, 96, (4, 16), generator=torch.Generator().manual_seed(0))
_IMAGES = torch.randn(2, 3, 64, 64, generator=torch.Generator().manual_seed(0))
# A configuration takes those of these that it has.
_SMALL = {
    "vocab_size": 96, "hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8,
    "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "use_cache": False,
    "num_local_experts": 4, "num_experts": 4, "n_routed_experts": 4, "num_experts_per_tok": 2,
    "moe_intermediate_size": 24, "shared_expert_intermediate_size": 24,
    "first_k_dense_replace": 1, "kv_lora_rank": 12, "q_lora_rank": 16, "qk_rope_head_dim": 4,
    "qk_nope_head_dim": 8, "v_head_dim": 6, "rotary_dim": 4, "state_size": 4, "mamba_d_state": 4,
    "encoder_layers": 1, "decoder_layers": 1, "decoder_attention_heads": 4, "encoder_ffn_dim": 40,
    "decoder_ffn_dim": 40, "ffn_dim": 40, "d_ff": 40, "d_kv": 8, "embedding_size": 16,
    "image_size": 64, "patch_size": 16, "max_position_embeddings": 64,
    "n_group": 1, "topk_group": 1,
}  # fmt: skip


def _transformers(auto: Any, kind: str, **options: Any) -> nn.Module:
    config_class = transformers.CONFIG_MAPPING[kind]
    known = config_class().to_dict().keys() | config_class.attribute_map.keys()
    sizes = {config_class.attribute_map.get(k, k): v for k, v in _SMALL.items() if k in known}
    config = config_class(**sizes | options)
    return auto.from_config(config, experts_implementation="eager")


def _language(family: str, kind: str, auto: str = "CausalLM", **options: Any) -> Architecture:
    inputs = {"decoder_input_ids": _TOKENS} if auto == "Seq2SeqLM" else {}
    build = partial(_transformers, getattr(transformers, f"AutoModelFor{auto}"), kind, **options)
    return Architecture(family, build, lambda model: model(_TOKENS, **inputs).logits)


def _vision(kind: str, **options: Any) -> Architecture:
    auto = transformers.AutoModelForImageClassification
    build = partial(_transformers, auto, kind, **options)
    return Architecture("vision transformer", build, lambda model: model(_IMAGES).logits)


def _on_images(model: nn.Module) -> Tensor:
    return model(_IMAGES)


def _timm(family: str, name: str, **options: Any) -> Architecture:
    build = partial(timm.create_model, name, num_classes=10, **options)
    return Architecture(family, build, _on_images)


def _maxvit(name: str) -> nn.Module:
    config = timm.models.maxxvit.model_cfgs[name]
    config = replace(config, embed_dim=(32, 64, 64, 64), depths=(1, 1, 1, 1), stem_width=(16, 16))
    return timm.models.MaxxVit(replace(config, head_hidden_size=None), img_size=64, num_classes=10)


def _caformer() -> nn.Module:
    parts = timm.models.metaformer
    mixers = [parts.SepConv] * 2 + [parts.Attention] * 2
    norms = [parts.LayerNorm2dNoBias] * 2 + [parts.LayerNormNoBias] * 2
    layers = {"token_mixers": mixers, "norm_layers": norms}
    return parts.MetaFormer(num_classes=10, **_STAGES, dims=_WIDTHS, **layers)


def _mixer() -> nn.Module:
    return timm.models.MlpMixer(num_classes=10, img_size=64, embed_dim=32, num_blocks=2)


def _vision_tower(kind: str, name: str, **options: Any) -> Architecture:
    """The half of a Qwen-VL model that fuses its projections."""

    def build() -> nn.Module:
        tower = getattr(import_module(f"transformers.models.{kind}.modeling_{kind}"), name)
        sizes = {"depth": 1, "hidden_size": 32, "num_heads": 4, "patch_size": 4}
        return tower(
            transformers.CONFIG_MAPPING[kind].sub_configs["vision_config"](**sizes | options)
        )

    patches, grid = _IMAGES.view(-1, 96)[:16], torch.tensor([[1, 4, 4]])
    return Architecture(
        "vision transformer", build, lambda m: m(patches, grid).pooler_output, False
    )


def _blip() -> nn.Module:
    sizes = {"hidden_size": 32, "intermediate_size": 40, "num_attention_heads": 4, "image_size": 64}
    return transformers.BlipVisionModel(transformers.BlipVisionConfig(**sizes, num_hidden_layers=1))


def _torchvision_swin() -> nn.Module:
    sizes = [4, 4], 16, [1, 1], [2, 4], [4, 4]
    return torchvision.models.SwinTransformer(*sizes, num_classes=10)


_dense = partial(_language, "decoder")
_grouped = partial(_language, "grouped-query attention")
_experts = partial(_language, "mixture of experts")
_state_space = partial(_language, "state-space or linear attention")
_encoder = partial(_language, "encoder, or encoder and decoder")
_vit = partial(_timm, "vision transformer")
_hybrid = partial(_timm, "hybrid CNN")
_cnn = partial(_timm, "CNN or MLP")
_FLAT = {"img_size": 64, "embed_dim": 32, "depth": 2, "num_heads": 4}
_STAGES = {"depths": (1, 1, 1, 1)}
_WIDTHS = (16, 32, 32, 64)
_SWIN = {"img_size": 64, "embed_dim": 16, "depths": (2, 1), "num_heads": (2, 4), "window_size": 4}
_TOWER = {"intermediate_size": 40, "out_hidden_size": 32}
_LATENT = {"num_key_value_heads": 4, "head_dim": 4}

ARCHITECTURES: dict[str, Architecture] = {
    **{
        kind: _dense(kind)
        for kind in ("gpt2", "openai-gpt", "gpt_neox", "gptj", "codegen", "bloom")
    },
    **{kind: _dense(kind) for kind in ("mpt", "persimmon", "phi")},
    "opt": _dense("opt", word_embed_proj_dim=16),
    "falcon": _dense("falcon", multi_query=False),
    "gpt_bigcode": _dense("gpt_bigcode", multi_query=False),
    **{kind: _grouped(kind) for kind in ("llama", "mistral", "qwen2", "qwen3", "gemma2", "olmo2")},
    **{kind: _grouped(kind) for kind in ("gemma3_text", "phi3", "glm", "glm4", "starcoder2")},
    "cohere": _grouped("cohere", use_qk_norm=True),
    "falcon, one key": _grouped("falcon"),
    "falcon, grouped": _grouped("falcon", new_decoder_architecture=True, num_kv_heads=2),
    "gpt_bigcode, one key": _grouped("gpt_bigcode"),
    **{kind: _experts(kind) for kind in ("mixtral", "qwen2_moe", "qwen3_moe", "olmoe", "gpt_oss")},
    **{kind: _experts(kind) for kind in ("phimoe", "granitemoe", "glm4_moe")},
    "granitemoeshared": _experts("granitemoeshared", shared_intermediate_size=24),
    "llama4_text": _experts("llama4_text", intermediate_size_mlp=40),
    "jetmoe": _experts("jetmoe", kv_channels=8),
    "deepseek_v2": _experts("deepseek_v2", **_LATENT),
    "deepseek_v3": _experts("deepseek_v3", **_LATENT),
    "dbrx": _experts(
        "dbrx",
        attn_config={"kv_n_heads": 2, "clip_qkv": 8.0, "rope_theta": 1e4},
        ffn_config={"ffn_hidden_size": 24, "moe_num_experts": 4, "moe_top_k": 2},
    ),
    **{kind: _state_space(kind) for kind in ("mamba", "falcon_mamba", "minimax")},
    "mamba2": _state_space("mamba2", num_heads=8, n_groups=2, chunk_size=8),
    "jamba": _state_space(
        "jamba", attn_layer_period=2, attn_layer_offset=1, use_mamba_kernels=False
    ),
    "bamba": _state_space("bamba", mamba_n_heads=8, mamba_chunk_size=8, attn_layer_indices=[1]),
    "lfm2": _state_space("lfm2", full_attn_idxs=[1], block_multiple_of=8),
    "rwkv": _state_space("rwkv", attention_hidden_size=32),
    "qwen3_next": _state_space(
        "qwen3_next",
        layer_types=["linear_attention", "full_attention"],
        linear_key_head_dim=4,
        linear_value_head_dim=6,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
    ),
    **{kind: _encoder(kind, "MaskedLM") for kind in ("bert", "roberta", "albert", "modernbert")},
    "deberta": _encoder("deberta", "SequenceClassification", pooler_hidden_size=32),
    "distilbert": _encoder("distilbert", "SequenceClassification", hidden_dim=40),
    **{kind: _encoder(kind, "Seq2SeqLM") for kind in ("t5", "bart")},
    **{kind: _vision(kind) for kind in ("vit", "dinov2")},
    "blip": Architecture("vision transformer", _blip, lambda model: model(_IMAGES)[0], False),
    "qwen2_vl": _vision_tower("qwen2_vl", "Qwen2VisionTransformerPretrainedModel", embed_dim=32),
    "qwen2_5_vl": _vision_tower("qwen2_5_vl", "Qwen2_5_VisionTransformerPretrainedModel", **_TOWER),
    "qwen3_vl": _vision_tower(
        "qwen3_vl", "Qwen3VLVisionModel", **_TOWER, deepstack_visual_indexes=[]
    ),
    "timm vit": _vit("vit_tiny_patch16_224", **_FLAT),
    "deit": _vit("deit_tiny_distilled_patch16_224", **_FLAT),
    "beit": _vit("beit_base_patch16_224", **_FLAT),
    "eva02": _vit("eva02_tiny_patch14_224", **_FLAT, patch_size=16),
    "cait": _vit("cait_xxs24_224", **_FLAT),
    "xcit": _vit("xcit_nano_12_p16_224", **_FLAT),
    "swin": _vit("swin_tiny_patch4_window7_224", **_SWIN),
    "swinv2": _vit("swinv2_tiny_window8_256", **_SWIN),
    "hiera": _vit("hiera_tiny_224", img_size=(64, 64), embed_dim=8, stages=(1, 1, 1, 1)),
    "torchvision swin": Architecture("vision transformer", _torchvision_swin, _on_images),
    "pvt_v2": _hybrid("pvt_v2_b0", **_STAGES, embed_dims=_WIDTHS, num_heads=(1, 2, 2, 4)),
    "twins": _hybrid("twins_svt_small", depths=(2, 1, 1, 1), embed_dims=_WIDTHS),
    "davit": _hybrid("davit_tiny", **_STAGES, embed_dims=_WIDTHS, num_heads=(1, 2, 2, 4)),
    "caformer": Architecture("hybrid CNN", _caformer, _on_images),
    "tiny_vit": _hybrid("tiny_vit_5m_224", **_STAGES, embed_dims=_WIDTHS, num_heads=(1, 2, 2, 4)),
    "levit": _hybrid("levit_128s", img_size=64, embed_dim=(32, 48, 64), depth=(1, 1, 1)),
    "maxvit": Architecture("hybrid CNN", partial(_maxvit, "maxvit_nano_rw"), _on_images),
    "coatnet": Architecture("hybrid CNN", partial(_maxvit, "coatnet_nano_rw"), _on_images),
    "mobilevit": _hybrid("mobilevit_xxs"),
    "edgenext": _hybrid("edgenext_xx_small"),
    "resnet": _cnn("test_resnet"),
    "efficientnet": _cnn("test_efficientnet"),
    "convnext": _cnn("test_convnext"),
    "nfnet": _cnn("test_nfnet"),
    "regnet": _cnn("regnety_002"),
    "mixer": Architecture("CNN or MLP", _mixer, _on_images),
}
