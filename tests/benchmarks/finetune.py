"""Fine-tuning SmolLM2-135M, beside Hugging Face's checkpointing and a hand-built recipe."""

import contextlib
import statistics
import time
from functools import partial

import peft
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForCausalLM

import revcore as rc
from tests.benchmarks.measure import ratio, table, verdict
from tests.harness.on_torch import peak_bytes

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
BUILT_IN, RECIPE = "Hugging Face's checkpointing", "The hand-built recipe"
DEFAULT, BUDGET = "`wrap(model)`", "With a `Budget`"


def load(lora):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    if lora:
        config = peft.LoraConfig(init_lora_weights=False)  # On queries and values.
        model = peft.get_peft_model(model, config).base_model.model
    return model.to(torch.get_default_device()).train()


def own_loss(model, ids):
    return model(ids, labels=ids, use_cache=False).loss


@contextlib.contextmanager
def built_in(model):
    model.activation_checkpointing_enable()
    yield own_loss
    model.activation_checkpointing_disable()
    model.disable_input_require_grads()


@contextlib.contextmanager
def recipe(model):
    """That checkpointing, each MLP in eight checkpointed tiles, and Torch's fused head."""

    def tiled(forward, x):
        tiles = x.chunk(8, 1)
        return torch.cat(
            [checkpoint(forward, t, use_reentrant=False) for t in tiles], 1
        )

    def fused_loss(model, ids):
        hidden = model.model(ids, use_cache=False).last_hidden_state
        options = torch.nn.LinearCrossEntropyOptions()
        return F.linear_cross_entropy(
            hidden[0, :-1], model.lm_head.weight, ids[0, 1:], options=options
        )

    for layer in model.model.layers:
        layer.mlp.forward = partial(tiled, layer.mlp.forward)
    with built_in(model):
        yield fused_loss
    for layer in model.model.layers:
        del layer.mlp.forward


@contextlib.contextmanager
def wrapped(model, **options):
    with rc.torch.wrap(model, **options):
        yield own_loss


def step(way, model, ids):
    with way(model) as loss:
        loss(model, ids).backward()


def measure(way, model, ids):
    """The peak in MiB, with the memory of `.grad` set aside, and the gradient."""
    trained = [p for p in model.parameters() if p.requires_grad]
    for p in trained:
        p.grad = torch.zeros_like(p)
    peak = peak_bytes(partial(step, way, model, ids)) / 2**20
    return peak, torch.cat([p.grad.flatten() for p in trained])


def tokens(model, length):
    torch.manual_seed(1)
    return torch.randint(model.config.vocab_size, (1, length))


def timed(ways, model, ids, rounds):
    times = {name: [] for name in ways}
    for turn in range(rounds):
        for name in list(ways)[:: -1 if turn % 2 else 1]:
            start = time.perf_counter()
            step(ways[name], model, ids)
            times[name].append(time.perf_counter() - start)
    return times


def compare(lora, rounds):
    model, peaks, errors, want = load(lora), {}, {}, None
    ids, ways = (
        tokens(model, 2048),
        {BUILT_IN: built_in, RECIPE: recipe, DEFAULT: wrapped},
    )
    for name in (*ways, BUDGET):
        if name == BUDGET:
            # In full, the tied embedding's two gradients are a floor under any plan.
            floor = 0 if lora else 2 * model.lm_head.weight.nbytes + 2**24
            size = max(int(peaks[RECIPE] * 2**19), floor)
            ways[name] = partial(wrapped, memory=rc.Budget(size))
        peaks[name], got = measure(ways[name], model, ids)
        want = got if want is None else want
        errors[name] = float((got - want).norm() / want.norm())
    del got, want
    assert max(errors.values()) < 1e-4, errors
    times = timed(ways, model, ids, rounds)
    columns = {
        "Peak, MiB": {name: f"{peak:,.0f}" for name, peak in peaks.items()},
        "Seconds": {n: f"{statistics.median(t):.1f}" for n, t in times.items() if t},
        "Gradient error": {name: f"{error:.0e}" for name, error in errors.items()},
    }
    table(f"Torch: SmolLM2-135M, {'LoRA' if lora else 'in full'}", columns)
    print()
    for ours, rival, memory, speed in [
        (DEFAULT, BUILT_IN, 0.2, 1.05),
        (DEFAULT, RECIPE, 1.0, 1.05),
        (BUDGET, RECIPE, 0.5, 1.35),
    ]:
        found = {"peak": (peaks[ours] / peaks[rival], memory)}
        if rounds:
            found["time"] = ratio(times, ours, [rival]), speed
        for what, (value, target) in found.items():
            if lora or (rival, what) == (BUILT_IN, "time"):
                verdict(f"{ours} against {rival}, {what}", value, target)
            else:  # The other targets are for LoRA.
                print(f"- {ours} against {rival}, {what}: {value:.2f}")


def faster(rounds):
    """A `Budget` of a quarter of the built-in's peak, which keeps attention's results."""
    model = load(lora=True)
    ids, ways = tokens(model, 4096), {BUILT_IN: built_in}
    peaks = {}
    peaks[BUILT_IN], want = measure(built_in, model, ids)
    ways[BUDGET] = partial(wrapped, memory=rc.Budget(int(peaks[BUILT_IN] * 2**18)))
    peaks[BUDGET], got = measure(ways[BUDGET], model, ids)
    assert (got - want).norm() < 1e-4 * want.norm()
    times = timed(ways, model, ids, rounds)
    columns = {
        "Peak, MiB": {name: f"{peak:,.0f}" for name, peak in peaks.items()},
        "Seconds": {n: f"{statistics.median(t):.1f}" for n, t in times.items() if t},
    }
    table("Torch: SmolLM2-135M with LoRA, at 4,096 tokens", columns)
    print()
    verdict(f"{BUDGET}, peak", peaks[BUDGET] / peaks[BUILT_IN], 0.25)
    if rounds:
        verdict(f"{BUDGET}, time", ratio(times, BUDGET, [BUILT_IN]), 0.9)


def lengths(path):
    """Peak memory with LoRA against the number of tokens, as a table and a plot."""
    from matplotlib.figure import Figure

    model, ways = load(lora=True), {BUILT_IN: built_in, DEFAULT: wrapped}
    peaks = {
        name: {
            n: measure(way, model, tokens(model, n))[0] for n in (512, 1024, 2048, 4096)
        }
        for name, way in ways.items()
    }
    cells = {k: {n: f"{v:,.0f}" for n, v in row.items()} for k, row in peaks.items()}
    table("Torch: SmolLM2-135M with LoRA, MiB against tokens", cells)
    if path is None:
        return
    figure = Figure(figsize=(6, 3.4), layout="constrained")
    axes = figure.subplots()
    for (name, row), colour in zip(peaks.items(), ["tab:orange", "black"], strict=True):
        axes.plot(
            list(row), list(row.values()), ".-", color=colour, label=name.strip("`")
        )
    axes.set(xlabel="tokens", ylabel="peak activation memory, MiB", ylim=0, xlim=0)
    axes.set_title("A LoRA step of SmolLM2-135M, on a CPU")
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)
