"""The two processes of test_sharded.py. Each saves what every scenario gave it."""

import gc
import os
import sys
import warnings
from pathlib import Path

import accelerate
import torch
import torch.distributed as dist
import transformers
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from transformers import LlamaForCausalLM, Trainer

import gen_stiefel as gs
from gen_stiefel.backend.sharding import whole
from tests.pretrained.models import TOKENS, llama

GIVEN = torch.linspace(1, 3, 48).diag() + 0.01
CHOICES = {
    "kept": {"weights": "*", "init": "keep"},
    "learned": {"weights": "*", "overlap": "diagonal", "init": "project"},
    "given": {"weights": "*.mlp.*", "overlap": GIVEN},
}
DATA = [{"input_ids": TOKENS[0], "labels": TOKENS[0]}] * 8


def _constrained(model, choice):
    gs.constrain(model, **CHOICES[choice])
    return model


def _groups(model, choice):
    return gs.param_groups(model, 0.05, overlap_lr=0.02 if choice == "learned" else None)


def _fit(model, optimizer):
    for _ in range(4):
        optimizer.zero_grad()
        model(TOKENS[:1], labels=TOKENS[:1]).loss.backward()
        optimizer.step()
    return model


def _fit_by_hand(model, choice):
    return _fit(model, gs.optim.CayleySGD(_groups(model, choice)))


def _load(source, **options):
    return LlamaForCausalLM.from_pretrained(source, **options)


def _empty_shards(choice, **options):
    with torch.device("meta"):
        model = _constrained(llama(layers=1), choice)
    for part in (*model.model.layers, model):
        fully_shard(part, **options)
    model.to_empty(device="cpu").init_weights()
    return model


def _filled_shards(source, choice, **options):
    model = _empty_shards(choice, **options)
    state = _constrained(_load(source), choice).state_dict() if dist.get_rank() == 0 else {}
    from_rank_0 = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(model, state, options=from_rank_0)
    return model


def alone(source, choice):
    return _fit_by_hand(_constrained(_load(source), choice), choice)


def by_hand(source, choice):
    return _fit_by_hand(_filled_shards(source, choice), choice)


def offloaded(source, choice):
    offload = CPUOffloadPolicy(pin_memory=False)
    return _fit_by_hand(_filled_shards(source, choice, offload_policy=offload), choice)


def sharded_by_transformers(source, choice):
    shards = transformers.distributed.DistributedConfig(fsdp_size=2)
    return _fit_by_hand(_constrained(_load(source, distributed_config=shards), choice), choice)


def _turn_fsdp_on():
    """accelerate does this itself, but only if it has accelerators."""
    plugin = accelerate.FullyShardedDataParallelPlugin(
        fsdp_version=2,
        auto_wrap_policy="transformer_based_wrap",
        cpu_ram_efficient_loading=True,
        state_dict_type="SHARDED_STATE_DICT",
    )
    accelerate.Accelerator(cpu=True).state.fsdp_plugin = plugin
    accelerate.PartialState().distributed_type = accelerate.DistributedType.FSDP


def _on_rank_0_only(source):
    """Load as `cpu_ram_efficient_loading` does, which leaves the others on the meta device."""
    model = _load(source)
    for layer in model.modules():
        if dist.get_rank() and list(layer.parameters(recurse=False)):
            layer.to("meta")
    return model


def with_accelerate(source, choice):
    _turn_fsdp_on()
    model = _constrained(_on_rank_0_only(source), choice)
    optimizer = gs.optim.CayleySGD(_groups(model, choice))
    return _fit(*accelerate.Accelerator(cpu=True).prepare(model, optimizer))


def _with_trainer(model, source, choice, resume=None):
    constant = {"lr_scheduler_type": "constant", "max_grad_norm": 0, "max_steps": 4}
    quiet = {"report_to": [], "disable_tqdm": True, "use_cpu": True}
    arguments = transformers.TrainingArguments(
        source / choice, per_device_train_batch_size=1, save_steps=2, **constant, **quiet
    )
    _turn_fsdp_on()
    optimizer = gs.optim.CayleySGD, {"params": _groups(model, choice)}
    trainer = Trainer(model, arguments, train_dataset=DATA, optimizer_cls_and_kwargs=optimizer)
    assert trainer.is_fsdp_enabled
    trainer.train(resume)
    return model


def with_trainer(source, choice):
    return _with_trainer(_constrained(_on_rank_0_only(source), choice), source, choice)


def resumed_by_trainer(source, choice):
    model = _constrained(llama(layers=1), choice)
    return _with_trainer(model, source, choice, str(source / choice / "checkpoint-2"))


def filled_for_trainer(source, choice):
    return _with_trainer(_filled_shards(source, choice), source, choice)


RUNS = [
    *((by_hand, choice) for choice in CHOICES),
    (offloaded, "kept"),
    (sharded_by_transformers, "learned"),
    (with_accelerate, "given"),
    (filled_for_trainer, "given"),
    (with_trainer, "kept"),
    (with_trainer, "learned"),
    (resumed_by_trainer, "learned"),
]


def _initialised(choice):
    model = _empty_shards(choice)
    return _fit_by_hand(model if choice == "kept" else gs.project_(model), choice)


def _zeros_that_one_rank_sees(source):
    model = _on_rank_0_only(source)
    model.model.layers[0].mlp.down_proj.weight.data.zero_()
    optimizer = gs.optim.CayleySGD(_groups(_constrained(model, "kept"), "kept"))
    try:
        _fit(*accelerate.Accelerator(cpu=True).prepare(model, optimizer))
    except RuntimeError as error:
        return str(error)
    return "accepted"


def _outcome(model):
    state = {key: whole(value) for key, value in model.state_dict().items()}
    is_sharded = hasattr(model.model.layers[0].mlp.up_proj.weight, "device_mesh")
    return {"state": state, "error": gs.constraint_error(model), "is sharded": is_sharded}


def _scenarios(source):
    for way, choice in [*((alone, choice) for choice in CHOICES), *RUNS]:
        yield f"{way.__name__} {choice}", _outcome(way(source, choice))
    for choice in CHOICES:
        yield f"initialised {choice}", _outcome(_initialised(choice))
    yield "disagreement", _zeros_that_one_rank_sees(source)


def main(rank, folder):
    place = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    os.environ |= place
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    torch.manual_seed(rank)
    torch.set_num_threads(1)
    torch.use_deterministic_algorithms(True)  # memory that nothing has written then holds NaN
    warnings.filterwarnings("error", module="gen_stiefel")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    llama(layers=1).save_pretrained(folder / "source", is_main_process=rank == 0)
    dist.barrier()
    torch.save(dict(_scenarios(folder / "source")), folder / f"{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    gc.freeze()  # accelerate collects garbage often
    # Forking shares the imports, which are most of the work.
    torch.multiprocessing.start_processes(main, (Path(sys.argv[1]),), 2, start_method="fork")
