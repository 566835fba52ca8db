"""What `constrain` costs on a billion parameters: python -m benchmarks.architectures.large"""

import gc
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import psutil
import torch
import transformers
import tyro

import gen_stiefel as gs


@contextmanager
def _measured(label: str, model_bytes: int, before_model: int) -> Iterator[None]:
    """Print the time taken, and the peak of resident memory as a multiple of the model's."""
    process, is_done, samples = psutil.Process(), threading.Event(), []

    def sample() -> None:
        while not is_done.wait(0.005):
            samples.append(process.memory_info().rss)

    (sampler := threading.Thread(target=sample)).start()
    start, start_of_work = time.perf_counter(), time.process_time()
    try:
        yield
    finally:
        is_done.set()
        sampler.join()
    seconds, work = time.perf_counter() - start, time.process_time() - start_of_work
    peak = (max([*samples, process.memory_info().rss]) - before_model) / model_bytes
    print(f"{label}: {seconds:.1f} s, {work:.1f} core-seconds, peak memory {peak:.2f}×", flush=True)


def main(
    init: Literal["keep", "project"] = "keep",
    dtype: Literal["float32", "bfloat16"] = "float32",
    weights: str = "*",
) -> None:
    """Constrain a random model with the shape of Llama 3.2 1B."""
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8}
    config = transformers.LlamaConfig(**sizes, **heads, vocab_size=128256, tie_word_embeddings=True)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype))
    gc.collect()
    before_model = psutil.Process().memory_info().rss
    model.to_empty(device="cpu").tie_weights()
    for param in model.parameters():
        param.data.uniform_(-0.03, 0.03)
    size = sum(param.nbytes for param in model.parameters())
    print(f"{model.num_parameters():,} parameters, {size / 1e9:.2f} GB")
    with _measured(f"constrain(init={init!r})", size, before_model):
        report = gs.constrain(model, weights=weights, init=init)
    print(report)
    if init == "keep":
        with _measured("taking the Gram matrices, as training starts", size, before_model):
            for name in report.constrained:
                _ = model.get_parameter(name).manifold.kept_gram


if __name__ == "__main__":
    tyro.cli(main)
