"""A Llama with random weights, beside Hugging Face's own checkpointing."""

import contextlib
import statistics
from functools import partial

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import revcore as rc
from tests.benchmarks.measure import interleaved, relative_times, table
from tests.harness.on_torch import peak_bytes

# Layers, width, words, the batch's shape and the dtype. The large one is SmolLM2-1.7B's.
SIZES = {
    "cpu": (8, 128, 8192, (2, 512), torch.float32),
    "device": (24, 2048, 49152, (4, 2048), torch.bfloat16),
}


def compare(size, seconds):
    layers, width, words, batch, dtype = SIZES[size]
    config = LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=4 * width,
        num_attention_heads=width // 64,
        vocab_size=words,
        tie_word_embeddings=True,
        use_cache=False,
    )
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=dtype).train()
    ids = torch.randint(words, batch)

    @contextlib.contextmanager
    def built_in():
        model.gradient_checkpointing_enable()
        yield
        model.gradient_checkpointing_disable()

    wrapped = partial(rc.torch.wrap, model)
    offloaded = partial(wrapped, memory=rc.Reverse(offload="host"))

    def step(context):
        with context():
            model(ids, labels=ids).loss.backward()
        if ids.is_cuda:
            torch.cuda.synchronize()

    steps = {
        "plain": partial(step, contextlib.nullcontext),
        "Hugging Face's checkpointing": partial(step, built_in),
        "`wrap(layers)`": partial(step, partial(rc.torch.wrap, model.model.layers)),
        "`wrap(model)`": partial(step, wrapped),
        'The same, `offload="host"`': partial(step, offloaded),
    }
    peaks, errors, want = {}, {}, None
    for name, run in steps.items():
        for p in model.parameters():
            p.grad = torch.zeros_like(p)
        peaks[name] = f"{peak_bytes(run) / 2**20:,.0f}"
        got = torch.cat([p.grad.flatten() for p in model.parameters()])
        want = got if want is None else want
        errors[name] = float((got - want).norm() / want.norm())
    del got, want
    assert max(errors.values()) < max(1e-5, 4 * torch.finfo(dtype).eps), errors
    times = interleaved(steps, seconds)
    columns = {
        "Time against plain": relative_times(times, "plain"),
        "Peak, MiB": peaks,
        "Gradient error": {name: f"{error:.0e}" for name, error in errors.items()},
    }
    table("Torch: Llama", columns)
    print(f"\nA plain step takes {1000 * statistics.median(times['plain']):.0f} ms.")
