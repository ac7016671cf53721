"""Train a byte-level reversible transformer on Torch and on JAX, from one description.

The model is written once, against the array API. Each backend adds only how it
differentiates, checkpoints and measures memory. It needs optree: `pip install optree`.
"""

import argparse
import itertools
import os
import pydoc_data.topics
import time
from functools import partial
from pathlib import Path

import array_api_compat
import numpy as np
import optree

import revcore as rc

WIDTH, HEADS, CONTEXT, BATCH = 64, 4, 64, 8


def norm(xp, x):
    return x * (xp.mean(x * x, axis=-1, keepdims=True) + 1e-5) ** -0.5


def attention(xp, w, x):
    qkv = xp.reshape(norm(xp, x) @ w["qkv"], (*x.shape[:2], 3, HEADS, -1))
    q, k, v = xp.unstack(xp.permute_dims(qkv, (2, 0, 3, 1, 4)))
    position = xp.arange(x.shape[1])
    scores = xp.where(
        position[:, None] >= position, q @ k.mT * q.shape[-1] ** -0.5, -1e9
    )
    weights = xp.exp(scores - xp.max(scores, axis=-1, keepdims=True))
    heads = weights @ v / xp.sum(weights, axis=-1, keepdims=True)
    return xp.reshape(xp.permute_dims(heads, (0, 2, 1, 3)), x.shape) @ w["mix"]


def mlp(xp, w, x):
    # Squared, since at a plain ReLU's kink the backends' rounding would pick the slope.
    hidden = norm(xp, x) @ w["up"]
    return xp.where(hidden > 0, hidden, 0.0) ** 2 @ w["down"]


def reversible(xp, layers, x):
    """The step description: in each layer, `a += attention(b)` and `b += mlp(a)`."""

    def layer(w):
        return rc.alternate([partial(attention, xp, w), partial(mlp, xp, w)])

    return rc.forward(rc.Repeat(layer, layers), (x, x))


def ordinary_layer(xp, state, w):
    """The same layer without revcore, for the comparisons."""
    a, b = state
    a = a + attention(xp, w, b)
    return a, b + mlp(xp, w, a)


def loss(stack, params, tokens):
    """Bits per byte, for the model whose layers `stack` runs."""
    xp = array_api_compat.array_namespace(tokens)
    one_hot = xp.astype(tokens[..., None] == xp.arange(256), xp.float32)
    x = one_hot[:, :-1] @ params["embed"] + params["position"]
    a, b = stack(xp, params["layers"], x)
    logits = norm(xp, a + b) @ params["head"]
    logits = logits - xp.max(logits, axis=-1, keepdims=True)
    chosen = xp.sum(logits * one_hot[:, 1:], axis=-1)
    return xp.mean(xp.log(xp.sum(xp.exp(logits), axis=-1)) - chosen) / float(np.log(2))


def initial_weights(depth):
    rng = np.random.default_rng(0)

    def normal(*shape, gain=1.0):
        return (rng.normal(size=shape) * gain * shape[-2] ** -0.5).astype("float32")

    layers = {
        "qkv": normal(depth, WIDTH, 3 * WIDTH),
        "mix": normal(depth, WIDTH, WIDTH, gain=0.5 / depth**0.5),
        "up": normal(depth, WIDTH, 4 * WIDTH),
        "down": normal(depth, 4 * WIDTH, WIDTH, gain=0.5 / depth**0.5),
    }
    ends = (
        normal(256, WIDTH, gain=8),
        normal(CONTEXT, WIDTH, gain=2),
        normal(WIDTH, 256, gain=0.3),
    )
    return dict(zip(["embed", "position", "head"], ends, strict=True), layers=layers)


def adam(params, moments, grads, step, rate=3e-3):
    first = optree.tree_map(lambda m, g: 0.9 * m + 0.1 * g, moments[0], grads)
    second = optree.tree_map(lambda v, g: 0.99 * v + 0.01 * g * g, moments[1], grads)
    rate = rate * (1 - 0.99**step) ** 0.5 / (1 - 0.9**step)
    params = optree.tree_map(
        lambda p, m, v: p - rate * m / (v**0.5 + 1e-8), params, first, second
    )
    return params, (first, second)


class Torch:
    def __init__(self):
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Keep the profiler quiet.
        import torch
        import torch.utils.checkpoint

        self.torch, self.array, self.adam = torch, torch.as_tensor, adam

    def value_and_grad(self, params, tokens):
        params = optree.tree_map(lambda p: p.detach().requires_grad_(), params)
        (value := loss(reversible, params, tokens)).backward()
        return value.detach(), optree.tree_map(lambda p: p.grad, params)

    def loop(self, xp, layers, x, *, checkpoint):
        layer, state = partial(ordinary_layer, xp), (x, x)
        if checkpoint:
            layer = partial(
                self.torch.utils.checkpoint.checkpoint, layer, use_reentrant=False
            )
        for ws in zip(*(w.unbind() for w in layers.values()), strict=True):
            state = layer(state, dict(zip(layers, ws, strict=True)))
        return state

    def peak(self, stack, params, tokens):
        """From the allocator's events, without the layers' gradients.

        The layers require grad, so all is saved that training saves.
        """
        params = {**params, "embed": params["embed"].detach().requires_grad_()}
        params["layers"] = {
            name: w.detach().requires_grad_() for name, w in params["layers"].items()
        }
        with self.torch.autograd.profiler.profile(profile_memory=True) as profile:
            self.torch.autograd.grad(loss(stack, params, tokens), params["embed"])
        events = [e for e in profile.kineto_results.events() if e.name() == "[memory]"]
        events.sort(key=lambda event: event.start_ns())
        return max(itertools.accumulate(event.nbytes() for event in events))


class Jax:
    def __init__(self):
        import jax

        self.jax, self.array, self.adam = jax, jax.numpy.asarray, jax.jit(adam)
        self.value_and_grad = jax.jit(jax.value_and_grad(partial(loss, reversible)))

    def loop(self, xp, layers, x, *, checkpoint):
        layer = partial(ordinary_layer, xp)
        layer = self.jax.checkpoint(layer, prevent_cse=False) if checkpoint else layer
        return self.jax.lax.scan(
            lambda state, w: (layer(state, w), None), (x, x), layers
        )[0]

    def peak(self, stack, params, tokens):
        """The temporaries of the compiled program."""
        program = self.jax.jit(self.jax.grad(partial(loss, stack))).lower(
            params, tokens
        )
        return program.compile().memory_analysis().temp_size_in_bytes


def train(name, backend, weights, batches):
    """The loss at each step, and the first gradients as one vector."""
    params = optree.tree_map(backend.array, weights)
    moments = [optree.tree_map(lambda p: 0 * p, params)] * 2
    losses, start = [], time.perf_counter()
    for step, tokens in enumerate(batches, 1):
        value, grads = backend.value_and_grad(params, backend.array(tokens))
        params, moments = backend.adam(params, moments, grads, step)
        losses.append(float(value))
        if step == 1:
            first = np.concatenate([np.ravel(g) for g in optree.tree_leaves(grads)])
        if step in (1, len(batches)) or step % 20 == 0:
            progress = (
                f"step {step:4}/{len(batches)}  {time.perf_counter() - start:3.0f} s"
            )
            print(f"{name:5}  {progress}  {losses[-1]:.3f} bits per byte", flush=True)
    return losses, first


def peaks(backend, weights, tokens):
    loops = [partial(backend.loop, checkpoint=flag) for flag in (False, True)]
    inputs = optree.tree_map(backend.array, (weights, tokens))
    return [backend.peak(stack, *inputs) / 2**20 for stack in (*loops, reversible)]


def read_text(parser, path):
    if path is None:
        return "\n".join(pydoc_data.topics.topics.values()).encode()
    try:
        text = path.read_bytes()
    except OSError as error:
        parser.error(f"cannot read {path}: {error.strerror}")
    if len(text) <= CONTEXT:
        parser.error(
            f"{path} has {len(text)} bytes, but training needs {CONTEXT + 1} or more"
        )
    return text


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--text",
        type=Path,
        metavar="FILE",
        help="any file; by default, Python's language reference",
    )
    parser.add_argument("--layers", type=int, default=24)
    parser.add_argument("--steps", type=int, default=120)
    parser.add_argument("--backend", choices=["torch", "jax"], help="only this one")
    args = parser.parse_args(argv)
    if min(args.layers, args.steps) < 1:
        parser.error("--layers and --steps must be at least 1")
    text = np.frombuffer(read_text(parser, args.text), np.uint8).astype("int32")
    starts = np.random.default_rng(1).integers(
        len(text) - CONTEXT, size=(args.steps, BATCH, 1)
    )
    batches, weights = (
        text[starts + np.arange(CONTEXT + 1)],
        initial_weights(args.layers),
    )
    count = sum(w.size for w in optree.tree_leaves(weights))
    print(f"{args.layers} layers, {count:,} weights, {len(text):,} bytes of text\n")

    results = {}
    for name, make in {"torch": Torch, "jax": Jax}.items():
        if args.backend in (None, name):
            backend = make()
            results[name] = (
                *train(name, backend, weights, batches),
                peaks(backend, weights, batches[0]),
            )

    print(f"\n{'':5}  {'bits per byte':>14}  peak activation memory, MiB")
    print(f"{'':5}   first    last    plain  checkpoint  revcore")
    for name, (losses, _, (plain, checkpoint, ours)) in results.items():
        learned = (
            f"{losses[0]:6.3f}  {np.mean(losses[-max(1, args.steps // 10) :]):6.3f}"
        )
        print(f"{name:5}  {learned}  {plain:7.1f}  {checkpoint:10.1f}  {ours:7.1f}")
    if len(results) == 2:
        a, b = (first for _, first, _ in results.values())
        gap = np.linalg.norm(a - b) / np.linalg.norm(a)
        print(f"\nThe two backends' first gradients differ by {gap:.1e} of their norm.")
    return results


if __name__ == "__main__":
    main()
