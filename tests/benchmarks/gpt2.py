"""Pretrained GPT-2 on 1,024 tokens, beside Hugging Face's own checkpointing."""

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

import revcore as rc
from tests.benchmarks.measure import table, verdict
from tests.harness.on_torch import peak_bytes


def compare():
    model = (
        AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
        .to(torch.get_default_device())
        .train()
    )
    ids = torch.randint(model.config.vocab_size, (1, 1024))

    def theirs():
        return model(ids, labels=ids, use_cache=False).loss

    def head(hidden, labels):
        return F.cross_entropy(model.lm_head(hidden), labels, reduction="none")

    def ours():
        hidden = model.transformer(ids, use_cache=False).last_hidden_state
        return rc.chunked(head, 16)(hidden[0, :-1], ids[0, 1:]).mean()

    def measure(loss):
        """The peak in MiB, with the gradients' memory set aside, and the gradients."""
        torch.manual_seed(0)
        for p in model.parameters():
            p.grad = torch.zeros_like(p)
        return peak_bytes(lambda: loss().backward()) / 2**20, [
            p.grad for p in model.parameters()
        ]

    results = {"plain": measure(theirs)}
    with rc.torch.wrap(model.transformer.h, memory=rc.Reverse()):
        results["`wrap` and a chunked head"] = measure(ours)
    model.gradient_checkpointing_enable()
    results["Hugging Face's checkpointing"] = measure(theirs)

    def error(grads):
        norms = [
            ((a - b).norm(), b.norm())
            for a, b in zip(grads, results["plain"][1], strict=True)
        ]
        gap, size = torch.tensor(norms).norm(dim=0)
        return gap / size

    columns = {
        "Peak, MiB": {name: f"{peak:.0f}" for name, (peak, _) in results.items()},
        "Gradient error": {
            name: f"{error(grads):.0e}" for name, (_, grads) in results.items()
        },
    }
    table("Torch: GPT-2", columns)
    (_, (peak, grads), (rival, _)) = results.values()
    assert error(grads) < 1e-5
    print()
    verdict("Memory against Hugging Face's checkpointing", peak / rival, 0.8)
