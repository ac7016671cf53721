"""A 1,000-layer graph network of grouped couplings, on PyTorch or JAX.

The nodes lie on three spiral arms, each linked to its nearest neighbours. A node's own
features say little about its arm, so the network must pool them along the graph. It is
given the labels of a third of the nodes, and scored on the rest.

It needs optree: `pip install optree`.
"""

import argparse
from functools import partial

import numpy as np
import optree
from array_api_compat import array_namespace

import revcore as rc
from revcore import blocks

ARMS, NEIGHBOURS, GROUPS, WIDTH = 3, 8, 3, 8


def make_graph(rng, nodes):
    labels = np.arange(nodes) % ARMS
    radius = np.sqrt(np.linspace(0.05, 1, nodes))
    angle = 2 * np.pi * (0.8 * radius + labels / ARMS)
    points = radius[:, None] * np.stack([np.cos(angle), np.sin(angle)], axis=1)
    points += rng.normal(scale=0.025, size=points.shape)
    distances = np.linalg.norm(points[:, None] - points, axis=-1)
    targets, known = np.eye(ARMS)[labels], rng.random(nodes) < 1 / 3
    graph = {
        "neighbours": np.argsort(distances, axis=1)[:, :NEIGHBOURS],
        "features": targets + rng.normal(size=targets.shape),
        "targets": targets * known[:, None] / known.sum(),
    }
    return graph, points, labels, known


def make_weights(rng, layers):
    shapes = {
        "embed": (ARMS, GROUPS * WIDTH),
        "layers": (layers, GROUPS, WIDTH, WIDTH),
        "head": (GROUPS * WIDTH, ARMS),
    }
    return {name: rng.normal(size=s) / s[-2] ** 0.5 for name, s in shapes.items()}


def convolve(neighbours, weight, rate, x):
    """Move each node towards its neighbours, by a learnt map of their difference."""
    xp = array_namespace(x)
    gathered = xp.take(x, xp.reshape(neighbours, (-1,)), axis=0)
    mean = xp.mean(xp.reshape(gathered, (*neighbours.shape, -1)), axis=1)
    return rate * xp.tanh((mean - x) @ weight)


def predict(weights, graph):
    rate = min(20 / len(weights["layers"]), 0.5)

    def layer(own):
        return blocks.grouped(
            partial(convolve, graph["neighbours"], w, rate) for w in own
        )

    steps = [
        blocks.split(GROUPS),
        rc.Repeat(layer, weights["layers"]),
        blocks.join(GROUPS),
    ]
    return rc.forward(steps, graph["features"] @ weights["embed"]) @ weights["head"]


def cross_entropy(weights, graph):
    logits = predict(weights, graph)
    xp = array_namespace(logits)
    logits = logits - xp.max(logits, axis=1, keepdims=True)
    log_total = xp.log(xp.sum(xp.exp(logits), axis=1, keepdims=True))
    return xp.sum(graph["targets"] * (log_total - logits)), logits


def on_jax(graph):
    """A function from NumPy weights to the loss, the logits and the gradients."""
    import jax

    differentiate = jax.jit(jax.value_and_grad(cross_entropy, has_aux=True))
    return lambda weights: jax.device_get(differentiate(weights, graph))


def on_torch(graph):
    """The same."""
    import torch

    def differentiate(weights):
        weights = optree.tree_map(partial(torch.tensor, requires_grad=True), weights)
        outputs = cross_entropy(weights, optree.tree_map(torch.tensor, graph))
        outputs[0].backward()
        results = outputs, {name: w.grad for name, w in weights.items()}
        return optree.tree_map(lambda x: x.numpy(force=True), results)

    return differentiate


def single(tree):
    return {k: x.astype("float32") if x.dtype == float else x for k, x in tree.items()}


def draw(path, points, neighbours, guesses):
    from matplotlib.collections import LineCollection
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.6), layout="constrained")
    edges = np.stack(np.broadcast_arrays(points[:, None], points[neighbours]), axis=2)
    colours = np.array(["#0072b2", "#e69f00", "#009e73"])
    for axes, (title, guess) in zip(
        figure.subplots(1, 2), guesses.items(), strict=True
    ):
        lines = LineCollection(edges.reshape(-1, 2, 2), color="0.85", lw=0.5, zorder=0)
        axes.add_collection(lines)
        axes.scatter(*points.T, c=colours[guess], s=14)
        axes.set_title(title, fontsize=10)
        axes.set_aspect("equal")
        axes.set_axis_off()
    figure.savefig(path, dpi=80)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=["jax", "torch"], default="jax")
    parser.add_argument("--layers", type=int, default=1000)
    parser.add_argument("--nodes", type=int, default=450)
    parser.add_argument("--iterations", type=int, default=40)
    parser.add_argument("--picture", help="where to save a PNG")
    args = parser.parse_args(argv)

    rng = np.random.default_rng(0)
    graph, points, labels, known = make_graph(rng, args.nodes)
    weights = single(make_weights(rng, args.layers))
    differentiate = {"jax": on_jax, "torch": on_torch}[args.backend](single(graph))
    first, second = dict.fromkeys(weights, 0), dict.fromkeys(weights, 0)
    for t in range(1, args.iterations + 1):
        (loss, logits), gradients = differentiate(weights)
        for name, g in gradients.items():  # Adam.
            first[name] = 0.8 * first[name] + 0.2 * g
            second[name] = 0.99 * second[name] + 0.01 * g * g
            spread = np.sqrt(second[name] / (1 - 0.99**t)) + 1e-12
            weights[name] = weights[name] - 0.03 * first[name] / (1 - 0.8**t) / spread
        accuracy = np.mean((logits.argmax(1) == labels)[~known])
        print(f"iteration {t:2}  loss {loss:.3f}  held-out {accuracy:.1%}")
    alone = graph["features"].argmax(1)
    baseline = np.mean((alone == labels)[~known])
    print(f"each node's own features: {baseline:.1%}")
    if args.picture:
        guesses = {
            f"From each node's features: {baseline:.0%}": alone,
            f"After {args.layers:,} layers: {accuracy:.0%}": logits.argmax(1),
        }
        draw(args.picture, points, graph["neighbours"], guesses)
    return accuracy, baseline


if __name__ == "__main__":
    main()
