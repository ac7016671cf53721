"""Step the optimiser inside the backward, so that gradients do not pile up either.

Torch calls a parameter's post-accumulate hook once its whole gradient is there, and
revcore has by then replayed every step that gives it a gradient. So the weights of a
layer, and weights that layers share, are stepped no sooner than they may be.

A step may also read a weight without giving it a gradient, as `weight.detach()` does.
Its replay may come after the hook, so such weights go in `later`. One that is stepped
too early raises a `ReconstructionError`.
"""

import argparse

import torch
from torch import nn

import revcore as rc


def step_in_backward(parameters, make_optimiser, later=()):
    """Hook an optimiser to each parameter. Returns what to call after each backward."""
    optimisers = {p: make_optimiser([p]) for p in parameters}

    def step(p):
        optimisers[p].step()
        p.grad = None

    for p in optimisers.keys() - set(later):
        p.register_post_accumulate_grad_hook(step)
    return lambda: [step(p) for p in later]


def make_model(layers, width):
    """Each layer has a weight of its own, and all share a norm."""
    torch.manual_seed(0)
    norm = nn.LayerNorm(width)
    branches = [
        nn.Sequential(norm, nn.Linear(width, width), nn.Tanh()) for _ in range(layers)
    ]
    return rc.torch.Sequential(rc.alternate(branches))


def train(model, width, steps, *, in_backward):
    """The losses, and the most bytes of gradients that were ever alive."""
    most = 0

    def count(_):
        nonlocal most
        most = max(
            most, sum(p.grad.nbytes for p in model.parameters() if p.grad is not None)
        )

    def make_optimiser(parameters):
        return torch.optim.Adam(parameters, 3e-4)

    for p in model.parameters():
        p.register_post_accumulate_grad_hook(count)
    if in_backward:
        finish = step_in_backward(model.parameters(), make_optimiser)
    else:
        optimiser = make_optimiser(model.parameters())

        def finish():
            optimiser.step()
            optimiser.zero_grad()

    x, losses = torch.randn(32, width), []
    for _ in range(steps):
        loss = (model(x, x)[1] - x.flip(1)).square().mean()
        loss.backward()
        finish()
        losses.append(loss.item())
    return losses, most


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, default=48)
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args(argv)
    results = {}
    for name, in_backward in {
        "after the backward": False,
        "in the backward": True,
    }.items():
        model = make_model(args.layers, args.width)
        losses, most = results[name] = train(
            model, args.width, args.steps, in_backward=in_backward
        )
        learned = f"loss {losses[0]:.4f} to {losses[-1]:.4f}"
        print(f"Stepping {name}: {learned}, {most / 2**20:.2f} MiB of gradients")
    return results


if __name__ == "__main__":
    main()
