"""The memory of gradients that XLA compiles for an H100. It needs no GPU, and runs none."""

from functools import partial

import jax

import revcore as rc
from tests.benchmarks import jax_wrap
from tests.benchmarks.measure import table
from tests.harness.on_jax import select_device
from tests.jax.gpu import models


def held(gradient, args):
    return models.states_held(models.compiled_for_gpu(gradient, args), args[1])


def depths():
    f, shapes = models.BRANCHES["gelu"]
    runs = {
        "plain scan": partial(models.plain, f),
        "`jax.checkpoint`": partial(models.plain, f, around=jax.checkpoint),
        "revcore": partial(models.scanned, rc.Reverse(on_drift="nan"), f),
    }
    columns = {}
    for depth in (4, 40):
        args = models.arguments(shapes, "bfloat16", depth)
        columns[f"{depth} layers"] = {
            name: f"{held(models.gradient_of(run), args)[0]:.1f}"
            for name, run in runs.items()
        }
    table("Streams on the card", columns)


def offloading():
    args, columns = models.layers(), {"Card": {}, "Card, offloading": {}, "Host": {}}
    for name, (gradient, _) in models.OFFLOADING.items():
        without, offloaded = (
            held(partial(gradient, to), args) for to in (None, "host")
        )
        for column, size in zip(
            columns.values(), [without[0], *offloaded], strict=True
        ):
            column[name] = f"{size:.1f}"
    table("States of 24 layers", columns)


if __name__ == "__main__":
    select_device("cpu")
    depths()
    offloading()
    jax_wrap.memory("`wrap` on JAX: MiB on the card", models.compiled_for_gpu)
