"""Write a rule that works in place, and measure what it saves.

Each row scales every other channel of a large array. The figures are the memory that a
pass needs beyond the array and its cotangent, in units of the array. On Torch they are
the allocator's peak; on JAX, XLA's plan for the compiled pass with its input donated.

    python docs/examples/in_place_rule.py --backend torch --mebibytes 1024
"""

import argparse
import itertools

from array_api_compat import array_namespace

import revcore as rc

FACTOR = 2.0


def scale(x, gain):
    x *= gain  # Torch writes the buffer. JAX rebinds the name, and XLA reuses the buffer.
    return x, gain


def scale_backward(gain, cotangent, needs):
    cotangent *= gain
    return cotangent, None  # `gain` is a constant here.


scale_in_place = rc.Rule(scale, scale_backward, overwrites=[0])


def by_rule(x, condition):
    xp = array_namespace(x)
    return scale_in_place(x, xp.where(condition, FACTOR, 1.0))


def by_op(x, condition):
    return rc.ops.scale_where(x, condition, FACTOR)


def by_where(x, condition):
    return array_namespace(x).where(condition, FACTOR * x, x)


def by_masked_scatter(x, condition):
    mask = condition.expand_as(x)
    return x.masked_scatter(mask, FACTOR * x[mask])


def torch_peak(work):
    """How far the CPU allocator rises above its level at the start of `work()`."""
    from torch.profiler import ProfilerActivity, profile

    cpu = [ProfilerActivity.CPU]
    with profile(activities=cpu, profile_memory=True, acc_events=True) as profiler:
        work()
    events = profiler.profiler.kineto_results.events()
    events = sorted(events, key=lambda event: event.start_ns())
    sizes = [event.nbytes() for event in events if event.name() == "[memory]"]
    return max(itertools.accumulate(sizes, initial=0))


def on_torch(fn, shape):
    import torch

    with torch.device("cpu"):
        condition = torch.arange(shape[1])[:, None] % 2 == 0
        x = torch.ones((), requires_grad=True).expand(shape).clone()  # Not a leaf.
        outputs = []
        forward = torch_peak(lambda: outputs.append(fn(x, condition)))
        # As in a network, the next layer's backward makes a cotangent of full size.
        loss = (outputs.pop() * 3).sum()
        backward = torch_peak(loss.backward) - x.nbytes
    return forward / x.nbytes, backward / x.nbytes


def on_jax(fn, shape):
    import jax
    import jax.numpy as jnp

    condition = jnp.arange(shape[1])[:, None] % 2 == 0
    like = jax.ShapeDtypeStruct(shape, "float32")

    def extra(one_pass):
        plan = (
            jax.jit(one_pass, donate_argnums=0).lower(like).compile().memory_analysis()
        )
        fresh = plan.output_size_in_bytes - plan.alias_size_in_bytes
        return (fresh + plan.temp_size_in_bytes) / (4 * like.size)

    def forward(x):
        return fn(x, condition)

    return extra(forward), extra(lambda g: jax.vjp(forward, g)[1](g)[0])


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backend", choices=["torch", "jax"], default="torch")
    parser.add_argument("--mebibytes", type=int, default=256, help="the array's size")
    options = parser.parse_args(argv)

    measure, ways = on_jax, [by_where, by_rule, by_op]
    if options.backend == "torch":
        measure, ways = on_torch, [by_masked_scatter, *ways]
    results = {fn.__name__: measure(fn, (options.mebibytes, 256, 1024)) for fn in ways}
    print(f"{'':18} forward backward")
    for name, (forward, backward) in results.items():
        print(f"{name:18} {forward:7.3f} {backward:8.3f}")
    return results


if __name__ == "__main__":
    main()
