"""Train two models in series, with one model's activations on the device at a time.

    python docs/examples/two_models.py --backend torch --offload ./scratch

Run A and put its activations away. Run B and update it. Then bring A's activations
back, and send B's input gradient through them.
"""

import argparse
import itertools
import sys

import numpy as np

import revcore as rc

RATE = 0.05


def problem(width, depth):
    """The weight matrices of A and of B, the inputs and the targets."""
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(2, depth, width, width)).astype("float32") / width**0.5
    x = rng.normal(size=(64, width)).astype("float32")
    return list(a), list(b), x, np.sin(x)


def on_torch(a, b, x, y, offload):
    import torch
    from torch import nn

    device = "cuda" if torch.cuda.is_available() else "cpu"
    x, y = torch.tensor(x, device=device), torch.tensor(y, device=device)

    def build(matrices):
        model = nn.Sequential()
        for w in matrices:
            model.extend([nn.Linear(*w.shape, bias=False), nn.Tanh()])
            model[-2].weight = nn.Parameter(torch.tensor(w.T))
        return model.to(device), torch.optim.SGD(model.parameters(), RATE)

    (a, a_optimizer), (b, b_optimizer) = build(a), build(b)
    while True:
        with rc.record(a, x, offload=offload) as tape:
            hidden = tape.output.requires_grad_()
            loss = (b(hidden) - y).square().sum(-1).mean()
            loss.backward()
            b_optimizer.step()
            b_optimizer.zero_grad()  # Of B, only the weights are left.
            saved = tape.nbytes
            tape.backward(hidden.grad)
        a_optimizer.step()
        a_optimizer.zero_grad()
        yield loss.item(), saved


def on_jax(a, b, x, y, offload):
    import jax
    import jax.numpy as jnp

    a, b, x, y = jax.tree.map(jnp.asarray, (a, b, x, y))

    @jax.jit
    def model(matrices, x):
        for w in matrices:
            x = jnp.tanh(x @ w)
        return x

    @jax.jit
    def descend(weights, gradients):
        return jax.tree.map(lambda w, g: w - RATE * g, weights, gradients)

    @jax.jit
    def train_b(b, hidden):
        def loss_of(b, hidden):
            return jnp.square(model(b, hidden) - y).sum(-1).mean()

        loss, (of_b, of_hidden) = jax.value_and_grad(loss_of, (0, 1))(b, hidden)
        return descend(b, of_b), loss, of_hidden

    while True:
        with rc.record(model, a, x, offload=offload) as tape:
            b, loss, of_hidden = train_b(b, tape.output)
            loss, saved = float(loss), tape.nbytes  # Waits until B is done.
            of_a, _ = tape.backward(of_hidden)
        a = descend(a, of_a)
        yield loss, saved


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backend", choices=["torch", "jax"], default="torch")
    parser.add_argument("--offload", default="host", help="'host' or a folder")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--width", type=int, default=32)
    parser.add_argument("--depth", type=int, default=3)
    options = parser.parse_args(argv)
    train = on_torch if options.backend == "torch" else on_jax
    steps = train(*problem(options.width, options.depth), options.offload)
    losses = []
    for loss, saved in itertools.islice(steps, options.steps):
        print(f"step {len(losses):3}  loss {loss:8.4f}  A saved {saved:,} bytes")
        losses.append(loss)
    return losses


if __name__ == "__main__":
    main(sys.argv[1:])
