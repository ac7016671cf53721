"""Run by `test_distributed.py` under `torchrun`, as two gloo processes."""

import contextlib
import datetime
import sys
import traceback
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import (
    DTensor,
    Shard,
    distribute_module,
    distribute_tensor,
)
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import revcore as rc
from tests.conformance.models import plain_couplings
from tests.harness.on_torch import peak_bytes, select_device
from tests.torch.models import RUNS, data, mlp, score, stack
from tests.torch.wrap import models as wrapped
from tests.torch.wrap.models import Logits


class Model(nn.Module):
    def __init__(self, run, depth=4, unused=False):
        super().__init__()
        torch.manual_seed(0)
        self.run, self.stem, self.fs = run, mlp(), stack(depth)
        self.unused = mlp() if unused else None

    def forward(self, x, share=False):
        return score(
            self.run([*self.fs, *self.fs[:2]] if share else self.fs, (self.stem(x), x))
        )


def checkpointed(fs, state):
    return plain_couplings(
        [lambda x, f=f: checkpoint(f, x, use_reentrant=False) for f in fs], state
    )


def batches(count, rows=5):
    """For each step, one batch per rank."""
    torch.manual_seed(1)
    return [data(rows) for _ in range(count)]


def assert_like_one_device(model, steps, **keywords):
    single = Model(plain_couplings)
    for batch in steps:
        (sum(single(x, **keywords) for x in batch) / 2).backward()
    for ours, theirs in zip(model.parameters(), single.parameters(), strict=False):
        got = (
            ours.grad.full_tensor() if hasattr(ours.grad, "full_tensor") else ours.grad
        )
        torch.testing.assert_close(got, theirs.grad, rtol=1e-11, atol=1e-11)


def ddp(run, unused):
    model = DistributedDataParallel(
        Model(run, unused=unused), find_unused_parameters=unused
    )
    steps = batches(4)
    for i, batch in enumerate(steps):
        with contextlib.nullcontext() if i % 2 else model.no_sync():
            model(batch[dist.get_rank()], share=True).backward()
    assert_like_one_device(model, steps, share=True)


def sharded(run, depth=4):
    model, mesh = (
        Model(run, depth),
        init_device_mesh(torch.get_default_device().type, (2,)),
    )
    for f in model.fs:
        fully_shard(f, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def fsdp(run):
    """Returns how many all-gathers two steps make."""
    model, steps = sharded(run), batches(2)
    name = (
        "all_gather_single"
        if hasattr(dist, "all_gather_single")
        else "all_gather_into_tensor"
    )
    with mock.patch.object(dist, name, wraps=getattr(dist, name)) as gather:
        for batch in steps:
            model(batch[dist.get_rank()]).backward()
    assert_like_one_device(model, steps)
    return gather.call_count


def peak(wrap, depth):
    model, x = wrap(depth), batches(1, 2**13)[0][0]
    model(x).backward()
    return peak_bytes(lambda: model(x).backward())


def fsdp_gathers_no_more_than_checkpointing(run):
    assert 0 < fsdp(run) <= fsdp(checkpointed)


def only_one_rank_drifts(run):
    """Its steps are recomputed, and each of those gathers weights from the other."""
    model, ((x, y),) = sharded(run), batches(1, 64)
    batch = x, y * torch.logspace(0, -60, y.shape[1], dtype=y.dtype)
    model(batch[dist.get_rank()]).backward()
    assert_like_one_device(model, [batch])


def uneven_slices_drift(exact):
    """One rank has too few rows for all its slices, and every other step communicates."""
    rank = dist.get_rank()

    def shared(i, x):
        mark = torch.tensor([i, -i])
        dist.all_reduce(mark, dist.ReduceOp.MAX)
        assert mark.tolist() == [i, -i], "The ranks are in different steps"
        return x.sin()

    def gradient(memory):
        x = torch.logspace(0, -60, 64, dtype=torch.float64).repeat(2 + 6 * rank, 1)
        x.requires_grad_()
        fs = [
            partial(shared, i) if i % 2 else rc.chunked(lambda x: 1e4 * x.sin(), 8)
            for i in range(20)
        ]
        a, b = rc.forward(rc.alternate(fs), (x, x), memory=memory, exact=exact)
        return torch.autograd.grad((a + b).sum(), x)

    torch.testing.assert_close(gradient(rc.Reverse()), gradient(rc.Store()))


def memory_is_flat(wrap):
    assert peak(wrap, 24) <= 1.05 * peak(wrap, 4)


def language_model(engine, memory, user_loss=False, is_whole=False):
    """A wrapped model on ranks whose lengths differ, and so their numbers of tiles."""
    model, single = (wrapped.Model(16, 512, 4).double() for _ in range(2))
    for layer in (*model.layers, *single.layers):
        layer.drop.p = 0
    lengths = (320, 320) if isinstance(memory, rc.Budget) else (320, 70)
    ids = [wrapped.tokens(2, n + 1)[:, rank:][:, :n] for rank, n in enumerate(lengths)]
    parallel, handle = engine(model, partial(rc.torch.wrap, model, memory=memory))
    own = ids[dist.get_rank()]
    for _ in range(2):
        (sum(single(x, x) for x in ids) / 2).backward()
        with Logits(512, own.numel()) as logits:
            if user_loss:
                nn.functional.cross_entropy(parallel(own).mT, own).backward()
            else:
                parallel(own, own).backward()
        assert logits.were_made == is_whole, handle
    for ours, theirs in zip(model.parameters(), single.parameters(), strict=True):
        got = getattr(ours.grad, "full_tensor", ours.grad.clone)()
        torch.testing.assert_close(got, theirs.grad, rtol=1e-11, atol=1e-11)
    if not dist.get_rank():
        assert "parts tiled" in repr(handle), handle
    handle.remove()
    parallel(own, own).backward()


def under_ddp(model, wrap, **options):
    handle = wrap()
    return DistributedDataParallel(model, **options), handle


def under_fsdp(model, wrap, first=True, head=False, parts=False):
    handle = wrap() if first else None
    mesh = init_device_mesh(torch.get_default_device().type, (2,))
    mlps = [layer.mlp for layer in model.layers if parts]
    for module in (*mlps, *model.layers, *[model.head][:head], model):
        fully_shard(module, mesh=mesh)
    return model, handle or wrap()


def first_fsdp(use_orig_params):
    """It frees the head's weight before the caller takes the loss."""

    def gradients(prepare):
        model, ids = wrapped.Model(16, 512, 2).double(), wrapped.tokens(2, 320)
        handle = prepare(model)
        model = FullyShardedDataParallel(
            model,
            auto_wrap_policy=ModuleWrapPolicy({wrapped.Block, nn.Linear}),
            device_id=ids.device,
            use_orig_params=use_orig_params,
        )
        for _ in range(2):
            with Logits(512, ids.numel()) as logits:
                nn.functional.cross_entropy(model(ids).mT, ids).backward()
        assert logits.were_made == (handle is None), handle
        return [p.grad for p in model.parameters()]

    wrapped.assert_same(gradients(rc.torch.wrap), gradients(lambda model: None))


def frozen_and_sharded(memory):
    """As under LoRA. Few layers are gathered at a time, also those that a replay passes."""

    def gradients(prepare):
        torch.manual_seed(0)
        model, counts = nn.Sequential(*stack(12)), []

        def count(x):
            counts.append(sum(not isinstance(f[1].weight, DTensor) for f in model))
            return x.tanh()

        for f in model:
            f[0].requires_grad_(False)
            f[2].forward = count
        prepare(model)
        mesh = init_device_mesh(torch.get_default_device().type, (2,))
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
        model(data(1024)[0]).square().sum().backward()
        trained = [p for p in model.parameters() if p.requires_grad]
        return [p.grad.full_tensor() for p in trained], max(counts)

    got, gathered = gradients(partial(rc.torch.wrap, memory=memory))
    wrapped.assert_same(got, gradients(lambda model: None)[0])
    assert gathered <= 4, gathered


def sharded_states(run):
    """As under sequence parallelism."""

    def gradients(run):
        torch.manual_seed(0)
        mesh = init_device_mesh(torch.get_default_device().type, (2,))
        fs = distribute_module(stack(), mesh)
        state = tuple(distribute_tensor(x, mesh, [Shard(0)]) for x in data(8))
        score(run(fs, state)).backward()
        return [p.grad.full_tensor() for p in fs.parameters()]

    wrapped.assert_same(gradients(run), gradients(plain_couplings))


ENGINES = {
    "ddp": under_ddp,
    "fsdp2": under_fsdp,
    "fsdp2-then-wrap": partial(under_fsdp, first=False),
    "fsdp2-sharded-mlps": partial(under_fsdp, parts=True),
    "fsdp2-sharded-head": partial(under_fsdp, head=True),
}
WAYS = {
    "default": (rc.Reverse(),),
    "own-loss": (rc.Reverse(), True),
    "slots": (rc.Checkpoint(2),),
    "budget": (rc.Budget("3MiB"),),
}

LAWS = {
    "wrap-ddp-unused": partial(
        language_model, partial(under_ddp, find_unused_parameters=True), rc.Reverse()
    ),
    "wrap-ddp-unused-own-loss": partial(
        language_model,
        partial(under_ddp, find_unused_parameters=True),
        rc.Reverse(),
        user_loss=True,
        is_whole=True,
    ),
    **{
        f"wrap-{name}-{way}": partial(language_model, engine, *options)
        for name, engine in ENGINES.items()
        for way, options in WAYS.items()
    },
    "wrap-fsdp1": partial(first_fsdp, use_orig_params=False),
    "wrap-fsdp1-own-parameters": partial(first_fsdp, use_orig_params=True),
    **{
        f"fsdp2-frozen-{name}": partial(frozen_and_sharded, memory)
        for name, memory in {
            "slots": rc.Checkpoint(1),
            "budget": rc.Budget("2MiB"),
        }.items()
    },
    **{f"dtensor-{name}": partial(sharded_states, run) for name, run in RUNS.items()},
    **{f"ddp-{name}": partial(ddp, run, False) for name, run in RUNS.items()},
    **{f"ddp-unused-{name}": partial(ddp, run, True) for name, run in RUNS.items()},
    **{
        f"fsdp2-{name}": partial(fsdp_gathers_no_more_than_checkpointing, run)
        for name, run in RUNS.items()
    },
    **{
        f"fsdp2-drift-{name}": partial(only_one_rank_drifts, RUNS[name])
        for name in ("exact", "floating")
    },
    "uneven-slices-exact": partial(uneven_slices_drift, True),
    "uneven-slices-floating": partial(uneven_slices_drift, False),
    "ddp-memory": partial(
        memory_is_flat,
        lambda depth: DistributedDataParallel(Model(RUNS["exact"], depth)),
    ),
    "fsdp2-memory": partial(memory_is_flat, partial(sharded, RUNS["exact"])),
}


def main(folder, device):
    """Write a file for each law and rank: empty if it held, or else its traceback."""
    select_device(device)  # Both ranks share one card.
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=60))
    for name, law in LAWS.items():
        try:
            law()
            failure = ""
        except Exception:
            failure = traceback.format_exc()
        (folder / f"{name}.{dist.get_rank()}").write_text(failure)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
