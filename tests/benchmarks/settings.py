"""The settings that people train in, each beside the model's own checkpointing.

The benchmark runs them at full size, and `tests/torch/wrap/test_settings.py` runs them
small. In each, the part that it names sets the peak.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
import transformers
from torch import nn

import revcore as rc
from tests.benchmarks.measure import ratio, table, verdict
from tests.harness.on_torch import peak_bytes


class Setting(NamedTuple):
    """`build(large)` gives a model and its loss.

    It imports the libraries that it `needs`, and its gradients may differ by `rounding`.
    """

    build: Callable
    target: float
    needs: tuple[str, ...] = ()
    rounding: float = 1e-5


def language_model(kind="Llama", width=64, words=128, **options):
    options = {
        "hidden_size": width,
        "intermediate_size": 7 * width // 2,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "head_dim": width // options.get("num_attention_heads", 2),
        "vocab_size": words,
        "use_cache": False,
    } | options
    config = getattr(transformers, f"{kind}Config")(**options)
    return getattr(transformers, f"{kind}ForCausalLM")(config)


def tokens(batch, length, words=128):
    return torch.randint(words, (batch, length))


def own_loss(ids, **inputs):
    return lambda model: model(ids, labels=ids, **inputs).loss


def replace_linears(model, new):
    for parent in list(model.model.layers.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.Linear):
                setattr(parent, name, new(child))
    return model


class Lora(nn.Module):
    def __init__(self, base, dropout):
        super().__init__()
        self.base, self.drop = base, nn.Dropout(dropout)
        self.a = nn.Linear(base.in_features, 4, bias=False)
        self.b = nn.Linear(4, base.out_features, bias=False)

    def forward(self, x):
        return self.base(x) + self.b(self.a(self.drop(x))) * 2


class Dequantised(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, codes, scale):
        ctx.codes, ctx.scale = codes, scale
        return x @ (codes * scale).T

    @staticmethod
    def backward(ctx, g):
        return g @ (ctx.codes * ctx.scale), None, None


class Int8(nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.in_features, self.out_features = linear.in_features, linear.out_features
        weight = linear.weight.detach()
        self.register_buffer("scale", weight.abs().amax(1, keepdim=True) / 127)
        self.register_buffer("codes", (weight / self.scale).round().to(torch.int8))

    def forward(self, x):
        return Dequantised.apply(x, self.codes, self.scale)


def bitsandbytes_nf4(linear):
    import bitsandbytes

    new = bitsandbytes.nn.Linear4bit(
        linear.in_features, linear.out_features, False, torch.float32, quant_type="nf4"
    )
    new.load_state_dict(linear.state_dict())
    return new.to(linear.weight.device)


def torchao_nf4(linear):
    from torchao.quantization import to_nf4

    weight = to_nf4(linear.weight.detach(), 64, 16)
    linear.weight = nn.Parameter(weight, requires_grad=False)
    return linear


def lora(large, base=lambda linear: linear, dropout=0.0):
    model = language_model(width=256 if large else 64).requires_grad_(False)
    replace_linears(model, lambda linear: Lora(base(linear), dropout))
    return model, own_loss(tokens(16, 256 if large else 128))


def peft_lora(large, base=lambda linear: linear, dropout=0.0):
    import peft

    model = replace_linears(language_model(width=256 if large else 64), base)
    model.is_loaded_in_4bit = base is bitsandbytes_nf4
    config = peft.LoraConfig(
        target_modules="all-linear", lora_dropout=dropout, init_lora_weights=False
    )
    return peft.get_peft_model(model, config), own_loss(
        tokens(16, 256 if large else 128)
    )


def mlp_dropout(large):
    width = 256 if large else 64
    config = transformers.T5Config(
        vocab_size=128,
        d_model=width,
        d_ff=4 * width,
        d_kv=width // 2,
        num_heads=2,
        num_layers=2,
        feed_forward_proj="gated-gelu",
    )
    ids = tokens(128 if large else 64, 32)
    return (
        transformers.T5EncoderModel(config),
        lambda model: model(ids).last_hidden_state[..., 0].mean(),
    )


def padded(large):
    ids = tokens(1, 8192 if large else 2048, 2048)
    mask = torch.ones_like(ids)
    mask[:, -8:] = 0
    model = language_model(width=64 if large else 16, words=2048)
    return model, own_loss(ids, attention_mask=mask)


def autocast(large):
    model, loss = padded(large)
    return model, torch.autocast(model.device.type, torch.bfloat16)(loss)


def packed(large):
    length = 4096 if large else 2048
    positions = (torch.arange(length) % 700)[None]
    model = language_model(width=32 if large else 16, words=2048)
    return model, own_loss(tokens(1, length, 2048), position_ids=positions)


def by_hand(large, kind="Llama", **options):
    model = language_model(
        kind, num_attention_heads=4, attn_implementation="eager", **options
    )
    return model, own_loss(tokens(1, 2048 if large else 768))


def biased(large):
    config = transformers.BloomConfig(
        vocab_size=128, hidden_size=64, n_layer=2, n_head=4, use_cache=False
    )
    model = transformers.BloomForCausalLM(config)
    return model, own_loss(tokens(1, 2048 if large else 768))


def contrastive(large, kind):
    tower = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 2,
        "num_attention_heads": 1,
    }
    config = getattr(transformers, f"{kind}Config")(
        text_config=tower | {"vocab_size": 16, "bos_token_id": 0, "eos_token_id": 1},
        vision_config=tower | {"image_size": 2, "patch_size": 2},
        projection_dim=16,
    )
    pairs = 4096 if large else 1024
    ids, images = tokens(pairs, 2, 16), torch.randn(pairs, 3, 2, 2)
    return (
        getattr(transformers, f"{kind}Model")(config),
        lambda model: model(ids, images, return_loss=True).loss,
    )


def with_a_teacher(large, loss):
    words = 8192 if large else 2048
    ids = tokens(4, 512 if large else 128, words)
    pair = nn.ModuleDict({name: language_model(width=32, words=words) for name in "st"})
    pair["t"].requires_grad_(False)

    def both(pair):
        with torch.no_grad():
            teacher = pair["t"].eval()(ids).logits
        return loss(pair["s"](ids).logits, teacher, ids)

    return pair, both


def distillation(student, teacher, ids):
    student, teacher = ((z / 2).log_softmax(-1) for z in (student, teacher))
    return F.kl_div(student, teacher, log_target=True, reduction="batchmean")


def dpo(policy, reference, ids):
    own, other = (
        z[:, :-1].log_softmax(-1).gather(-1, ids[:, 1:, None]).sum((1, 2))
        for z in (policy, reference)
    )
    chosen, rejected = (own - other).chunk(2)
    return -F.logsigmoid(0.1 * (chosen - rejected)).mean()


class Encoder(nn.Module):
    def __init__(self, width):
        super().__init__()
        config = transformers.BertConfig(
            vocab_size=128,
            hidden_size=width,
            intermediate_size=4 * width,
            num_hidden_layers=2,
            num_attention_heads=2,
        )
        self.bert = transformers.BertModel(config, add_pooling_layer=False)

    def forward(self, ids):
        return self.bert(ids).last_hidden_state.mean(1)


def sequential(large):
    ids = tokens(32 if large else 16, 256 if large else 128)

    def loss(model):
        a, b = model(ids).chunk(2)
        return F.cross_entropy(a @ b.T, torch.arange(len(a)))

    return nn.Sequential(Encoder(128 if large else 32), nn.Tanh()), loss


SETTINGS = {
    "LoRA with dropout": Setting(partial(lora, dropout=0.05), 0.7),
    "PEFT's LoRA with dropout": Setting(
        partial(peft_lora, dropout=0.05), 0.7, ("peft",)
    ),
    "An MLP with dropout inside, as in T5": Setting(mlp_dropout, 0.7),
    "A base in int8": Setting(partial(lora, base=Int8), 0.7),
    "A base in bitsandbytes' NF4": Setting(
        partial(peft_lora, base=bitsandbytes_nf4), 0.7, ("peft", "bitsandbytes")
    ),
    "A base in torchao's NF4": Setting(
        partial(lora, base=torchao_nf4), 0.7, ("torchao",)
    ),
    "Padded sequences": Setting(padded, 0.4),
    "Padded sequences, under autocast": Setting(autocast, 0.4, rounding=2**-7),
    "Packed sequences": Setting(packed, 0.4),
    "Attention by hand": Setting(by_hand, 0.35),
    "Attention by hand, with a cap and a window": Setting(
        partial(by_hand, kind="Gemma2", sliding_window=256), 0.35
    ),
    "Attention by hand, with a bias": Setting(biased, 0.35),
    "Attention by hand, with dropout": Setting(
        partial(by_hand, attention_dropout=0.1), 0.7
    ),
    "CLIP's loss": Setting(partial(contrastive, kind="CLIP"), 0.5),
    "SigLIP's loss": Setting(partial(contrastive, kind="Siglip"), 0.5),
    "Distillation": Setting(partial(with_a_teacher, loss=distillation), 0.25),
    "DPO": Setting(partial(with_a_teacher, loss=dpo), 0.25),
    "An `nn.Sequential` model": Setting(sequential, 0.6),
}


def built_in(model):
    for module in model.modules():
        if isinstance(module, transformers.PreTrainedModel):
            module.activation_checkpointing_enable()


def wrapped(model):
    for own in model.values() if isinstance(model, nn.ModuleDict) else [model]:
        rc.torch.wrap(own)


def steps(setting, large):
    """A step of the model with its own checkpointing, and one of a wrapped twin."""
    found = {}
    for prepare in built_in, wrapped:
        torch.manual_seed(0)
        model, loss = setting.build(large)
        prepare(model.train())
        found[prepare] = partial(step, model, loss)
    return found


def step(model, loss):
    """The peak in bytes, with the memory of `.grad` set aside, and the gradient."""
    trained = [p for p in model.parameters() if p.requires_grad]
    for p in trained:
        p.grad = torch.zeros_like(p)
    torch.manual_seed(1)
    peak = peak_bytes(lambda: loss(model).backward())
    return peak, torch.cat([p.grad.flatten() for p in trained])


def compared(both):
    """The two peaks, and the relative error of the wrapped model's gradient."""
    (theirs, want), (ours, got) = both[built_in](), both[wrapped]()
    return theirs, ours, float((got - want).norm() / want.norm())


def seconds(model, loss):
    start = time.perf_counter()
    loss(model).backward()
    return time.perf_counter() - start


def report(rounds):
    names = "Checkpointing, MiB", "`wrap`, MiB", "Ratio", "Target", "Time ratio"
    columns, peaks = {name: {} for name in names}, {}
    for name, setting in SETTINGS.items():
        both = steps(setting, large=True)
        theirs, ours, error = compared(both)
        assert error < setting.rounding, (name, error)
        times = {way: [] for way in both}
        for turn in range(rounds):
            for way in list(both)[:: -1 if turn % 2 else 1]:
                times[way].append(seconds(*both[way].args))
        peaks[name] = ours / theirs
        speed = f"{ratio(times, wrapped, [built_in]):.2f}" if rounds else ""
        mebibytes = (f"{peak / 2**20:,.0f}" for peak in (theirs, ours))
        cells = *mebibytes, f"{peaks[name]:.2f}", setting.target, speed
        for column, cell in zip(columns.values(), cells, strict=True):
            column[name] = cell
    table("Torch: `wrap` against the model's own checkpointing", columns)
    print()
    for name, peak in peaks.items():
        verdict(name, peak, SETTINGS[name].target)
