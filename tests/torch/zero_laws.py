"""DeepSpeed's ZeRO-3, on two gloo processes. Only `nox -s deepspeed` runs it."""

import os
import sys
import tempfile
from functools import partial

import torch

import revcore as rc
from tests.torch.wrap.models import Model, tokens

CONFIG = {
    "train_micro_batch_size_per_gpu": 2,
    "zero_allow_untested_optimizer": True,
    "zero_optimization": {
        "stage": 3,
        "stage3_param_persistence_threshold": 0,
        "reduce_bucket_size": 100_000,
    },
}
WAYS = {
    "layers": lambda model: rc.torch.wrap(model.layers),
    "model": rc.torch.wrap,
    "slots": partial(rc.torch.wrap, memory=rc.Checkpoint(2)),
    "budget": partial(rc.torch.wrap, memory=rc.Budget("3MiB")),
}


def trained(deepspeed, prepare, frozen):
    """The gradients of three steps."""
    model, ids, found = Model(16, 512, 4), tokens(2, 320), []
    for layer in model.layers if frozen else ():
        layer.norm.requires_grad_(False)
        layer.mlp.up.requires_grad_(False)
    prepare(model)
    weights = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.SGD(weights, 0.1)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=CONFIG)
    for _ in range(3):
        engine.backward(engine(ids, ids))
        found.append([deepspeed.utils.safe_get_full_grad(p).clone() for p in weights])
        engine.step()
    return found


def main(rank, folder):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = (
        False  # It needs a compiler.
    )
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    torch.distributed.init_process_group(
        "gloo", f"file://{folder}/store", rank=rank, world_size=2
    )
    for frozen in False, True:
        want = trained(deepspeed, lambda model: None, frozen)
        for name, prepare in WAYS.items():
            torch.testing.assert_close(trained(deepspeed, prepare, frozen), want)
            print(f"{name}, frozen={frozen}: as the plain model", file=sys.stderr)


if __name__ == "__main__":
    os.environ.update(DS_ACCELERATOR="cpu", WORLD_SIZE="2", MASTER_ADDR="127.0.0.1")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(main, (folder,), 2, start_method="fork")
