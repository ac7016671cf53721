"""What a training step of a large model would cost an H100, counted on the meta device.

Nothing is run. Each kernel is charged the longest of its launch, its arithmetic and its
traffic, and the peak is that of the storages alive.
"""

import types
import weakref
from functools import partial
from unittest import mock

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

import revcore as rc
from revcore_torch import _private
from revcore_torch._lazy import mode
from revcore_torch._lazy.tensor import Real
from revcore_torch._replay import sketches
from tests.benchmarks.measure import table, verdict

OPERATIONS_PER_SECOND, BYTES_PER_SECOND, LAUNCH_SECONDS = 790e12, 3e12, 5e-6
TARGET = 1.08
NAMES = (
    "num_hidden_layers hidden_size intermediate_size num_attention_heads "
    "num_key_value_heads head_dim vocab_size tie_word_embeddings"
).split()
SHAPES = {
    "Llama 3 8B": ("Llama", 32, 4096, 14336, 32, 8, 128, 128256, False),
    "Qwen3 0.6B": ("Qwen3", 28, 1024, 3072, 16, 8, 128, 151936, True),
    "Gemma 3 1B": ("Gemma3Text", 26, 1152, 6912, 4, 1, 256, 262144, True),
}
NO_KERNEL = "empty", "new_empty", "detach", "_unsafe_view", "_lazy_clone"
SPARSE = "gather", "scatter_add_", "nll_loss_forward", "embedding."


class Counter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.launches = self.traffic = self.seconds = self.alive = self.peak = 0
        self.storages = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten.addmm.dtype_out:  # Torch 2.11 has it on CUDA alone.
            result = kwargs["out"]
        else:
            result = op(*args, **(kwargs or {}))
        given, made = on_device(args), on_device(result)
        older = {id(x.untyped_storage()) for x in given}
        for x in made if op.__name__ != "_lazy_clone.default" else ():
            if id(x.untyped_storage()) not in older:
                self.follow(x.untyped_storage())
        is_free = op.is_view or op.__name__.startswith(NO_KERNEL)
        if made and made[0].numel() and not is_free:
            self.charge(op, args, given, made, result)
        return result

    def follow(self, storage):
        key, size = id(storage), storage.nbytes()

        def freed(_):
            del self.storages[key]
            self.alive -= size

        if key not in self.storages:
            self.storages[key] = weakref.ref(storage, freed)
            self.alive += size
            self.peak = max(self.peak, self.alive)

    def charge(self, op, args, given, made, result):
        sizes = [min(x.nbytes, x.untyped_storage().nbytes()) for x in given + made]
        if op.__name__.startswith(SPARSE):  # It touches few elements of its table.
            sizes = [size for size in sizes if size < max(sizes)]
        operations = 0
        if "flash_attention" in op.__name__:  # Causal, and so half of the scores.
            passes = 2.5 if "backward" in op.__name__ else 1
            operations = passes * 2 * args[0].numel() * args[0].shape[-2]
        elif count := flop_registry.get(op.overloadpacket):
            operations = count(*on_device(args), out_val=result)
        elif op.__name__.startswith("addmm_"):
            operations = 2 * args[1].numel() * args[2].shape[1]
        self.launches += 1
        self.traffic += sum(sizes)
        self.seconds += max(
            LAUNCH_SECONDS,
            operations / OPERATIONS_PER_SECOND,
            sum(sizes) / BYTES_PER_SECOND,
        )


def on_device(tree):
    kinds = torch.Tensor, torch.nn.Parameter, Real
    return [x for x in tree_leaves(tree) if type(x) in kinds and x.is_meta]


def flash(module, query, key, value, mask, **_):
    """The kernel that CUDA takes. The meta device would make the scores."""
    kernel = torch.ops.aten._scaled_dot_product_flash_attention
    return kernel(query, key, value, 0.0, True)[0].transpose(1, 2).contiguous(), None


def sums(x):
    """The launches and traffic of the guard's kernel, which reads its array once."""
    return x.view(-1, 4096).sum(1, dtype=torch.float32).view(-1, 1).expand(-1, 6).sum(0)


def count(name, prepare, depth=None, tokens=8192):
    kind, *sizes = SHAPES[name]
    options = dict(zip(NAMES, sizes, strict=True)) | {"use_cache": False}
    options["num_hidden_layers"] = depth or sizes[0]
    transformers.AttentionInterface.register("counted", flash)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            getattr(transformers, f"{kind}Config")(**options),
            dtype=torch.bfloat16,
            attn_implementation="counted",
        )
        ids = torch.zeros(1, tokens, dtype=torch.int64)
    for p in model.train().parameters():
        p.grad = torch.zeros_like(p)
    prepare(model)
    # revcore leaves meta tensors alone, unless it is told that they have data.
    fooled = types.SimpleNamespace(**vars(_private) | {"holds_data": lambda x: True})
    kernels = types.SimpleNamespace(sums=sums)
    with (
        mock.patch.object(mode, "_private", fooled),
        mock.patch.dict(vars(sketches), kernels_for=lambda x: kernels),
        Counter() as counter,
    ):
        model(ids, labels=ids).loss.backward()
    return counter


def both(name, depth=None):
    """The counts of the model's own checkpointing, and of `wrap`."""
    ways = transformers.PreTrainedModel.activation_checkpointing_enable, rc.torch.wrap
    return list(map(partial(count, name, depth=depth), ways))


def report():
    columns, ratios = {}, {}
    for name in SHAPES:
        theirs, ours = both(name)
        ratios[name] = ours.seconds / theirs.seconds
        for way, own in ("checkpointing", theirs), ("`wrap`", ours):
            cells = {
                "Peak, GiB": f"{own.peak / 2**30:.1f}",
                "Launches": f"{own.launches:,}",
                "Traffic, GB": f"{own.traffic / 1e9:,.0f}",
                "Estimated time": f"{own.seconds / theirs.seconds:.2f}",
            }
            for column, cell in cells.items():
                columns.setdefault(column, {})[f"{name}, {way}"] = cell
    table("Torch: large models, counted and not run", columns)
    print()
    for name, ratio in ratios.items():
        verdict(f"{name}'s estimated time", ratio, TARGET)
