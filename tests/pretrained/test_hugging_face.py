"""Trainer, save_pretrained, safetensors and peft."""

import copy

import peft
import pytest
import safetensors.torch
import torch
import transformers
from torch import nn

import gen_stiefel as gs
from tests.pretrained.models import TOKENS, gpt2, llama
from tests.support import assert_same_state, gram_error, snapshot

CHOICE = {"weights": "*", "overlap": "diagonal"}
TEXT = [{"input_ids": row, "labels": row} for row in TOKENS]


def _trainer(model, folder, kind, data=TEXT):
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=6,
        save_steps=3,
        warmup_steps=1,
        per_device_train_batch_size=2,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    optimizer = kind(gs.param_groups(model, 0.05, overlap_lr=0.02))
    return transformers.Trainer(model, arguments, train_dataset=data, optimizers=(optimizer, None))


@pytest.mark.parametrize(
    ("build", "init", "kind"),
    [(llama, None, gs.optim.CayleyAdam), (gpt2, "keep", gs.optim.CayleyMuon)],
)
def test_a_trainer_in_bfloat16_saves_resumes_and_reloads_its_overlap(build, init, kind, tmp_path):
    model, resumed = (build().bfloat16() for _ in range(2))
    for twin in (model, resumed):
        gs.constrain(twin, **CHOICE, init=init)
    _trainer(model, tmp_path, kind).train()
    _trainer(resumed, tmp_path / "again", kind).train(str(tmp_path / "checkpoint-3"))
    assert_same_state(resumed, model)
    assert min(gs.overlap_condition(model).values()) > 1.01

    loaded = type(model).from_pretrained(tmp_path / "checkpoint-6", dtype=torch.bfloat16)
    gs.constrain(loaded, **CHOICE, init=init)
    assert_same_state(loaded, model)
    assert gs.constraint_error(loaded) < torch.finfo(torch.bfloat16).eps


@pytest.fixture
def saved(tmp_path):
    model = llama()
    gs.constrain(model, **CHOICE)
    model(TOKENS, labels=TOKENS).loss.backward()
    gs.optim.CayleySGD(gs.param_groups(model, 0.05, overlap_lr=0.1)).step()
    model.save_pretrained(tmp_path)
    return model


def test_the_overlap_is_restored_from_a_named_checkpoint(saved, tmp_path):
    for checkpoint in (tmp_path, tmp_path / "model.safetensors", saved.state_dict()):
        model = gs.release(copy.deepcopy(saved))
        gs.constrain(model, **CHOICE, checkpoint=checkpoint)
        assert_same_state(model, saved)
    with pytest.raises(ValueError, match="has no overlap"):
        gs.constrain(llama(), **CHOICE, checkpoint=llama().state_dict())


def test_files_that_from_pretrained_never_read_are_not_in_the_way(saved, tmp_path):
    (tmp_path / "pytorch_model.bin").write_text("version of a Git LFS pointer")
    (tmp_path / "cut").mkdir()
    (cut := tmp_path / "cut" / "model.safetensors").write_bytes(b"\0" * 9)
    gs.constrain(model := type(saved).from_pretrained(tmp_path), **CHOICE)
    assert_same_state(model, saved)
    with pytest.raises(ValueError, match=r"cannot read .*model\.safetensors"):
        gs.constrain(llama(), **CHOICE, checkpoint=cut)


def test_a_saved_overlap_is_neither_dropped_nor_given_to_other_weights(saved, tmp_path):
    model = type(saved).from_pretrained(tmp_path)
    before = snapshot(model)
    with pytest.raises(ValueError, match="saved with a diagonal overlap"):
        gs.constrain(model, weights="*")
    assert_same_state(model, before)
    fresh = type(saved)(model.config)
    gs.constrain(fresh, **CHOICE)
    assert set(gs.overlap_condition(fresh).values()) == {1}


@pytest.mark.parametrize("name", ["ViTModel", "GPTNeoXForCausalLM", "MixtralForCausalLM"])
def test_overlaps_are_restored_though_saving_renames_or_splits_weights(name, tmp_path):
    kind = getattr(transformers, name)
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 2, "vocab_size": 9}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "image_size": 32}
    model = kind(kind.config_class(**sizes, **heads))
    gs.constrain(model, **CHOICE)
    for param in model.parameters():
        param.grad = torch.randn_like(param)
    gs.optim.CayleySGD(gs.param_groups(model, 0.1, overlap_lr=0.1)).step()
    model.save_pretrained(tmp_path)
    loaded = kind.from_pretrained(tmp_path)
    gs.constrain(loaded, **CHOICE)
    assert gs.overlap_condition(loaded) == gs.overlap_condition(model)
    body = kind.from_pretrained(tmp_path).base_model
    gs.constrain(body, **CHOICE)
    assert gs.overlap_condition(body) == gs.overlap_condition(model.base_model)


def test_each_of_a_stack_of_experts_is_a_point():
    layer = nn.Module()
    layer.num_experts, layer.up = 3, nn.Parameter(torch.randn(3, 8, 5))
    gs.constrain(layer, weights="*")
    assert max(map(gram_error, layer.up)) < 1e-5


def test_layers_that_share_a_fixed_overlap_can_be_saved():
    model, other = (nn.Sequential(nn.Linear(8, 4), nn.Linear(8, 4)) for _ in range(2))
    gs.constrain(model, include="*", overlap=torch.linspace(1, 2, 8))
    gs.constrain(other, include="*", overlap=torch.ones(8))
    other.load_state_dict(safetensors.torch.load(safetensors.torch.save(model.state_dict())))
    assert gram_error(other[1].weight.T, torch.linspace(1, 2, 8).double().diag()) < 1e-5
    assert gs.constraint_error(other) < 1e-5


def _with_lora():
    model = llama()
    for param in (param for param in model.parameters() if param.dim() == 2):
        param.data += torch.randn(len(param), 1) * torch.randn(param.shape[1]) / 30  # as if trained
    return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["q_proj", "up_proj"]))


@pytest.mark.parametrize("weights", ["*lora_A*", "*lora_*"])
def test_lora_factors(weights, tmp_path):
    model = _with_lora()
    expected = model(TOKENS).logits
    report = gs.constrain(model, weights=weights, init="project")
    assert torch.equal(model(TOKENS).logits, expected) == (weights == "*lora_A*")
    optimizer = gs.optim.CayleyAdam(model.parameters())
    for _ in range(3):
        optimizer.zero_grad()
        model(TOKENS, labels=TOKENS).loss.backward()
        optimizer.step()
    for name in report.constrained:
        factor = model.get_parameter(name)
        assert gram_error(factor.T if "lora_A" in name else factor) < 1e-5
    expected = model(TOKENS).logits
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(model.merge_and_unload()(TOKENS).logits, expected, atol=1e-4, rtol=0)


def test_an_adapter_with_gains_starts_at_zero_and_trains():
    model = _with_lora()
    expected = model(TOKENS).logits
    report = gs.constrain(model, weights="*lora_*", gains=True)
    assert len(report.constrained) == 8
    assert torch.equal(model(TOKENS).logits, expected)
    optimizer = gs.optim.CayleyMuon(model.parameters())
    model(TOKENS, labels=TOKENS).loss.backward()
    optimizer.step()
    assert not torch.equal(model(TOKENS).logits, expected)
    assert gs.constraint_error(model) < 1e-5


def test_an_adapters_overlap_is_restored_from_its_folder(tmp_path):
    base, choice = llama(), {"weights": "*lora_A*", "overlap": "diagonal", "init": "keep"}
    model = peft.get_peft_model(
        copy.deepcopy(base), peft.LoraConfig(r=4, target_modules=["q_proj"])
    )
    gs.constrain(model, **choice)
    optimizer = gs.optim.CayleyAdam(gs.param_groups(model, 0.1, overlap_lr=0.1))
    for _ in range(3):
        model(TOKENS, labels=TOKENS).loss.backward()
        optimizer.step()
    assert min(gs.overlap_condition(model).values()) > 1.01
    model.save_pretrained(tmp_path)
    again = peft.PeftModel.from_pretrained(base, tmp_path, is_trainable=True)
    with pytest.raises(ValueError, match="checkpoint="):
        gs.constrain(again, **choice)
    gs.constrain(again, **choice, checkpoint=tmp_path)
    assert_same_state(again, model)


def test_the_zeros_that_leave_a_trained_model_alone_are_not_overwritten():
    with pytest.raises(ValueError, match="look trained"):
        gs.constrain(_with_lora(), weights="*lora_B*")
    for init in (None, "keep"):
        report = gs.constrain(_with_lora(), weights="*lora_*", init=init)
        assert sum("all zeros" in why for why in report.skipped.values()) == 4
        assert len(report.constrained) == 4


def test_a_trained_adapter_is_not_overwritten():
    model = _with_lora()
    gs.constrain(copy.deepcopy(model), weights="*lora_A*")
    next(param for name, param in model.named_parameters() if "lora_B" in name).data += 0.01
    with pytest.raises(ValueError, match="look trained"):
        gs.constrain(model, weights="*lora_A*")


@pytest.mark.parametrize("name", ["ViTForImageClassification", "MixtralForCausalLM"])
def test_a_trainer_resumes_exactly_though_saving_renames_weights(name, tmp_path):
    kind, images = getattr(transformers, name), torch.randn(4, 3, 32, 32)
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1, "vocab_size": 64}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "image_size": 32}
    data = [{"pixel_values": image, "labels": k % 2} for k, image in enumerate(images)]
    options = {"data": data} if "ViT" in name else {}
    model = kind(kind.config_class(**sizes, **heads))
    gs.constrain(model, **CHOICE)
    _trainer(model, tmp_path, gs.optim.CayleyAdam, **options).train()

    resumed = kind.from_pretrained(checkpoint := str(tmp_path / "checkpoint-3"))
    gs.constrain(resumed, **CHOICE)
    _trainer(resumed, tmp_path / "again", gs.optim.CayleyAdam, **options).train(checkpoint)
    assert_same_state(resumed, model)


def test_a_checkpoint_with_a_constrained_embedding_opens_once_that_is_named():
    """Up to 0.3, "*" took every matrix."""
    model, hidden, named = gpt2(), gpt2(), gpt2()
    gs.constrain(model, weights=lambda name, param: True, overlap="diagonal")
    gs.constrain(hidden, **CHOICE)
    with pytest.raises(RuntimeError, match=r"Unexpected key.*wte\.manifold"):
        hidden.load_state_dict(model.state_dict())
    gs.constrain(named, weights=["*", "*wte*", "*wpe*"], overlap="diagonal")
    named.load_state_dict(model.state_dict())
    assert_same_state(named, model)
