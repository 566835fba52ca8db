"""However a library loads, copies, casts or moves a model, the constraint and S are intact.

Where that cannot be, an error names the cause.
"""

import copy
import gc
import io
from contextlib import contextmanager

import accelerate
import lightning
import peft
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
import transformers
from accelerate.utils import set_module_tensor_to_device
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    apply_activation_checkpointing,
)
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.optim.swa_utils import AveragedModel

import gen_stiefel as gs
from tests.pretrained.models import TOKENS, llama
from tests.support import snapshot

pytestmark = [
    pytest.mark.filterwarnings("error:a step strayed"),
    pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)"),
]

CHOICES = {
    "kept": {"init": "keep"},
    "learned": {"init": "project", "overlap": "diagonal"},
    "given": {"init": "keep", "overlap": torch.linspace(1, 3, 48).diag() + 0.01},
}
WATCHED = "layers.0.mlp.up_proj"
WAYS, REFUSALS = {}, {}


@pytest.fixture(autouse=True, scope="module")
def _quick_collections():
    """accelerate collects garbage at every load, which would walk all that has been imported."""
    gc.freeze()
    yield
    gc.unfreeze()


class Scene:
    """A constrained model that has trained, and what is needed to make another."""

    def __init__(self, choice, folder):
        self.choice, self.folder = {"weights": "*.mlp.*", **CHOICES[choice]}, folder
        self.model = self.fresh()
        rates = {"overlap_lr": 0.1} if "learned" in choice else {}
        _train(self.model, gs.param_groups(self.model, 0.1, **rates))
        self.model.zero_grad()

    def constrained(self, model, **options):
        gs.constrain(model, **self.choice | options)
        return model

    def fresh(self):
        return self.constrained(llama(layers=1))

    def empty(self):
        with accelerate.init_empty_weights():
            return self.fresh()

    def file(self):
        self.model.save_pretrained(self.folder)
        return str(self.folder / "model.safetensors")

    def from_pretrained(self, saving=None, **loading):
        self.model.save_pretrained(self.folder / loading.get("subfolder", ""), **saving or {})
        return type(self.model).from_pretrained(self.folder, **loading)


def _train(model, params):
    optimizer = gs.optim.CayleyMuon(params, 0.1)
    for _ in range(2):
        optimizer.zero_grad()
        model(TOKENS, labels=TOKENS).loss.backward()
        optimizer.step()


def _watched(model):
    """Return one weight and its S, as the state dict shows them, and XᵀSX."""
    state = {k: v.double() for k, v in model.state_dict().items() if WATCHED in k}
    (x,) = (v for k, v in state.items() if k.endswith("weight") and v.shape == (48, 32))
    s = torch.eye(48, dtype=torch.float64)
    for key, value in state.items():
        if ".overlap." in key and value.dim():
            s = value.square().diag() if value.dim() == 1 else value
    return x, s, x.T @ s @ x


def way(function):
    WAYS[function.__name__] = function


def refused(cause):
    def register(function):
        REFUSALS[function.__name__] = function, cause

    return register


@contextmanager
def _future(setter):
    setter(True)
    try:
        yield
    finally:
        setter(False)


@way
def torch_deepcopy(scene):
    return copy.deepcopy(scene.model)


@way
def torch_pickle(scene):
    torch.save(scene.model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@way
def torch_load_state_dict(scene):
    (model := scene.fresh()).load_state_dict(scene.model.state_dict())
    return model


@way
def torch_assign_to_an_empty_model(scene):
    (model := scene.empty()).load_state_dict(snapshot(scene.model), assign=True)
    return model


@way
def torch_assign_parameters(scene):
    state = copy.deepcopy(scene.model).state_dict(keep_vars=True)
    (model := scene.fresh()).load_state_dict(state, assign=True)
    return model


@way
def torch_to_empty(scene):
    model, state = scene.model, snapshot(scene.model)
    model.model.layers.to("meta").to_empty(device="cpu")
    model.load_state_dict(state)
    return model


@way
def torch_casts(scene):
    return scene.model.double().type(torch.float32).to("cpu").share_memory()


@way
def torch_half_precision(scene):
    return scene.model.half().bfloat16()


@way
def torch_swapping_casts(scene):
    with _future(torch.__future__.set_swap_module_params_on_conversion):
        (model := scene.fresh().double()).load_state_dict(scene.model.state_dict())
    return model


@way
def torch_overwriting_casts(scene):
    with _future(torch.__future__.set_overwrite_module_params_on_conversion):
        return scene.model.double()


@way
def torch_vector_to_parameters(scene):
    values = nn.utils.parameters_to_vector(scene.model.parameters())
    nn.utils.vector_to_parameters(values, (model := scene.fresh()).parameters())
    return model


@way
def torch_swap_tensors(scene):
    for param in scene.model.parameters():
        torch.utils.swap_tensors(param, nn.Parameter(param.detach().clone(), param.requires_grad))
    return scene.model


@way
def torch_averaged_model(scene):
    (average := AveragedModel(scene.model)).update_parameters(scene.model)
    return average


@way
def torch_activation_checkpointing(scene):
    apply_activation_checkpointing(scene.model, check_fn=lambda m: isinstance(m, nn.Linear))
    return scene.model


@way
def torch_distributed_checkpoint(scene):
    dcp.save(get_model_state_dict(scene.model), checkpoint_id=scene.folder)
    dcp.load(state := get_model_state_dict(model := scene.fresh()), checkpoint_id=scene.folder)
    set_model_state_dict(model, state)
    return model


@way
def safetensors_load_model(scene):
    safetensors.torch.load_model(model := scene.fresh(), scene.file())
    return model


@way
def transformers_from_pretrained(scene):
    return scene.constrained(scene.from_pretrained())


@way
def transformers_shards(scene):
    return scene.constrained(scene.from_pretrained({"max_shard_size": "20kB"}, device_map="cpu"))


@way
def transformers_subfolder(scene):
    scene.fresh().save_pretrained(scene.folder)
    return scene.constrained(scene.from_pretrained(subfolder="best"))


@way
def transformers_variant(scene):
    scene.fresh().save_pretrained(scene.folder)
    return scene.constrained(scene.from_pretrained({"variant": "ema"}, variant="ema"))


@way
def transformers_variant_in_a_named_folder(scene):
    scene.fresh().save_pretrained(scene.folder)
    model = scene.from_pretrained({"variant": "ema"}, variant="ema")
    return scene.constrained(model, checkpoint=scene.folder if "overlap" in scene.choice else None)


@way
def transformers_pickled_weights(scene):
    scene.model.config.save_pretrained(scene.folder)
    torch.save(scene.model.state_dict(), scene.folder / "pytorch_model.bin")
    return scene.constrained(type(scene.model).from_pretrained(scene.folder))


@way
def transformers_bfloat16(scene):
    return scene.constrained(scene.from_pretrained(dtype=torch.bfloat16))


@way
def transformers_class_that_constrains_itself(scene):
    class Constrained(transformers.LlamaForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            scene.constrained(self)

    scene.file()
    return Constrained.from_pretrained(scene.folder)


@way
def transformers_resizing_and_tying(scene):
    scene.model.resize_token_embeddings(80, mean_resizing=False)
    scene.model.tie_weights()
    scene.model.activation_checkpointing_enable()
    return scene.model


@way
def accelerate_load_checkpoint_in_model(scene):
    accelerate.load_checkpoint_in_model(model := scene.fresh(), scene.file())
    return model


@way
def accelerate_load_with_a_device_map(scene):
    accelerate.load_checkpoint_in_model(model := scene.fresh(), scene.file(), {"": "cpu"})
    return model


@way
def accelerate_load_into_a_trained_model(scene):
    _train(model := scene.fresh(), gs.param_groups(model, 0.1, overlap_lr=None))
    accelerate.load_checkpoint_in_model(model, scene.file(), {"": "cpu"})
    return model


@way
def accelerate_load_and_dispatch(scene):
    return accelerate.load_checkpoint_and_dispatch(scene.empty(), scene.file(), {"": "cpu"})


@way
def accelerate_set_module_tensor(scene):
    for name, _ in list(scene.model.named_parameters()):
        set_module_tensor_to_device(scene.model, name, "cpu", dtype=torch.float64)
    return scene.model


@way
def accelerate_offload_and_back(scene):
    accelerate.cpu_offload(scene.model, torch.device("cpu"))
    with torch.no_grad():
        scene.model(TOKENS)
    accelerate.hooks.remove_hook_from_submodules(scene.model)
    return scene.model


@way
def accelerate_save_state(scene):
    first, second = accelerate.Accelerator(cpu=True), accelerate.Accelerator(cpu=True)
    first.prepare(scene.model)
    first.save_state(scene.folder)
    model = second.prepare(scene.fresh())
    second.load_state(scene.folder)
    return second.unwrap_model(model)


def _lora(**options):
    return peft.LoraConfig(r=2, target_modules=["up_proj", "q_proj"], **options)


@way
def peft_unload(scene):
    return peft.get_peft_model(scene.model, _lora()).unload().requires_grad_()


@way
def peft_merge(scene):
    model = peft.get_peft_model(scene.model, _lora()).merge_and_unload(safe_merge=True)
    return model.requires_grad_()


@way
def peft_modules_to_save(scene):
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["up_proj"])
    peft.get_peft_model(copy.deepcopy(scene.model), config).save_pretrained(scene.folder)
    adapted = peft.PeftModel.from_pretrained(scene.fresh(), scene.folder)
    return adapted.merge_and_unload().requires_grad_()


@way
def peft_casts(scene):
    peft.prepare_model_for_kbit_training(scene.model, use_gradient_checkpointing=False)
    return scene.model.requires_grad_()


class Lit(lightning.LightningModule):
    def __init__(self, build):
        super().__init__()
        self.network = build()

    def forward(self, *inputs, **options):
        return self.network(*inputs, **options)


def _lightning_trainer(module, **options):
    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_checkpointing"], False)
    trainer = lightning.Trainer(accelerator="cpu", **quiet, **options)
    trainer.strategy.connect(module)
    return trainer


@way
def lightning_load_from_checkpoint(scene):
    _lightning_trainer(Lit(lambda: scene.model)).save_checkpoint(file := scene.folder / "a.ckpt")
    return Lit.load_from_checkpoint(file, build=scene.fresh)


@way
def lightning_true_bfloat16(scene):
    module = Lit(lambda: scene.model)
    return _lightning_trainer(module, precision="bf16-true").precision_plugin.convert_module(module)


@way
def lightning_fabric(scene):
    fabric = lightning.Fabric(accelerator="cpu", precision="64-true")
    fabric.save(file := scene.folder / "a.ckpt", {"model": fabric.setup(scene.model)})
    with fabric.init_module():
        model = scene.fresh()
    fabric.load(file, {"model": (model := fabric.setup(model))})
    return model


@pytest.mark.parametrize("choice", CHOICES)
@pytest.mark.parametrize("name", WAYS)
@pytest.mark.filterwarnings("ignore:the overlap of")
def test_the_constraint_and_the_overlap_are_intact(name, choice, tmp_path):
    scene = Scene(choice, tmp_path)
    x, s, gram = _watched(scene.model)
    assert s.diag().std() > 0.01 or "overlap" not in scene.choice
    model = WAYS[name](scene)
    loaded, *_ = _watched(model)
    limit = 1e-5 if torch.equal(loaded, x) else 2e-2  # which is bfloat16's
    assert (loaded - x).norm() < limit * x.norm()

    _train(model, model.parameters())
    trained, same_s, same_gram = _watched(model)
    assert (trained - x).norm() > 0.05 * x.norm()
    assert torch.equal(same_s, s)
    assert (same_gram - gram).abs().max() < limit * gram.abs().max()
    assert gs.constraint_error(model) < limit


@refused("offloaded")
def accelerate_offload(scene):
    gs.constraint_error(accelerate.cpu_offload(scene.model, torch.device("cpu")))


@refused("rounded to half precision")
def accelerate_load_in_half_precision(scene):
    model = scene.fresh()
    accelerate.load_checkpoint_in_model(model, scene.file(), {"": "cpu"}, dtype=torch.bfloat16)
    _train(model, model.parameters())


@refused("rounded to half precision")
def peft_cast_of_frozen_parameters(scene):
    peft.cast_mixed_precision_params(scene.model, torch.bfloat16)
    gs.constraint_error(scene.model)


@refused("resized")
def transformers_resizing_a_constrained_embedding(scene):
    gs.constrain(scene.model, weights="*embed_tokens*", init="keep")
    scene.model.resize_token_embeddings(80, mean_resizing=False)
    _train(scene.model, scene.model.parameters())


@refused("checkpoint=")
def transformers_weights_that_changed_after_loading(scene):
    model = scene.from_pretrained()
    model.get_submodule(f"model.{WATCHED}").weight.data *= 1.5
    scene.constrained(model)


@refused("checkpoint=")
def transformers_folder_that_is_gone(scene):
    model = scene.from_pretrained()
    (scene.folder / "model.safetensors").unlink()
    scene.constrained(model)


@pytest.mark.parametrize("name", REFUSALS)
@pytest.mark.filterwarnings("ignore:the overlap of")
def test_an_error_names_the_cause(name, tmp_path):
    attempt, cause = REFUSALS[name]
    with pytest.raises((RuntimeError, ValueError), match=cause):
        attempt(Scene("learned", tmp_path))
