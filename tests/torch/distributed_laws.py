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
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from tests.conformance.models import plain_couplings
from tests.harness.on_torch import peak_bytes, select_device
from tests.torch.models import RUNS, data, mlp, score, stack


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


def memory_is_flat(wrap):
    assert peak(wrap, 24) <= 1.05 * peak(wrap, 4)


LAWS = {
    **{f"ddp-{name}": partial(ddp, run, False) for name, run in RUNS.items()},
    **{f"ddp-unused-{name}": partial(ddp, run, True) for name, run in RUNS.items()},
    **{
        f"fsdp2-{name}": partial(fsdp_gathers_no_more_than_checkpointing, run)
        for name, run in RUNS.items()
    },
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
