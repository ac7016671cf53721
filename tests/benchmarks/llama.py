"""A Llama with grouped queries and random weights, beside its own checkpointing.

Padding makes transformers build a mask, and so changes the kernel of attention.
"""

import contextlib
import statistics
from functools import partial

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import revcore as rc
from tests.benchmarks.measure import interleaved, relative_times, table
from tests.harness.on_torch import peak_bytes

# Layers, width, words, the batch's shape and the dtype. The large one has the
# shape of SmolLM2-1.7B, but for its four queries to a key.
SIZES = {
    "cpu": (4, 128, 4096, (2, 512), torch.float32),
    "device": (24, 2048, 49152, (4, 2048), torch.bfloat16),
}


def compare(size, seconds, is_padded):
    layers, width, words, batch, dtype = SIZES[size]
    config = LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=4 * width,
        num_attention_heads=(heads := max(4, width // 64)),
        num_key_value_heads=heads // 4,
        vocab_size=words,
        tie_word_embeddings=True,
        use_cache=False,
    )
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=dtype).train()
    ids = torch.randint(words, batch)
    inputs = {"labels": ids}
    if is_padded:
        rows, length = batch
        mask = torch.arange(length) < torch.linspace(length, length // 2, rows)[:, None]
        inputs = {"labels": ids.where(mask, -100), "attention_mask": mask.long()}

    @contextlib.contextmanager
    def built_in():
        model.activation_checkpointing_enable()
        yield
        model.activation_checkpointing_disable()

    wrapped = partial(rc.torch.wrap, model)
    offloaded = partial(wrapped, memory=rc.Reverse(offload="host"))

    def within_half():
        return wrapped(memory=rc.Budget(peaks["plain"] // 2))

    def step(context):
        with context():
            model(ids, **inputs).loss.backward()
        if ids.is_cuda:
            torch.cuda.synchronize()

    steps = {
        "plain": partial(step, contextlib.nullcontext),
        "Hugging Face's checkpointing": partial(step, built_in),
        "`wrap(layers)`": partial(step, partial(rc.torch.wrap, model.model.layers)),
        "`wrap(model)`": partial(step, wrapped),
        'The same, `offload="host"`': partial(step, offloaded),
        "The same, a `Budget` of half": partial(step, within_half),
    }
    peaks, errors, want = {}, {}, None
    for name, run in steps.items():
        for p in model.parameters():
            p.grad = torch.zeros_like(p)
        peaks[name] = peak_bytes(run)
        got = torch.cat([p.grad.flatten() for p in model.parameters()])
        want = got if want is None else want
        errors[name] = float((got - want).norm() / want.norm())
    del got, want
    assert max(errors.values()) < max(1e-5, 4 * torch.finfo(dtype).eps), errors
    times = interleaved(steps, seconds)
    columns = {
        "Time against plain": relative_times(times, "plain"),
        "Peak, MiB": {name: f"{peak / 2**20:,.0f}" for name, peak in peaks.items()},
        "Gradient error": {name: f"{error:.0e}" for name, error in errors.items()},
    }
    table("Torch: Llama, padded" if is_padded else "Torch: Llama", columns)
    print(f"\nA plain step takes {1000 * statistics.median(times['plain']):.0f} ms.")
