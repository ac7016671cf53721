"""A class-conditional Glow on scikit-learn's digits, in PyTorch.

It is trained by likelihood through `run`, and by a second loss through `inverse`: latents
near the origin should decode to the mean image of their class. The label's embedding is
a side input of every coupling, and gets its gradient like any weight.
"""

import argparse
import math
from functools import partial

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

import revcore as rc
from revcore import blocks

LEVELS = 17  # Of grey. Uniform noise spreads each over an interval of 1 / LEVELS.
LATENT = (16, 2, 2)


class FlowStep(nn.Module):
    """Actnorm, an invertible 1x1 convolution and an affine coupling."""

    def __init__(self, channels, hidden):
        super().__init__()
        self.log_scale = nn.Parameter(torch.zeros(channels))
        self.shift = nn.Parameter(torch.zeros(channels))
        rotation = torch.linalg.qr(torch.randn(channels, channels)).Q
        factors, order, sign = blocks.lu_init(rotation)
        self.factors = nn.Parameter(factors)
        self.register_buffer("order", order)
        self.register_buffer("sign", sign)
        self.first = nn.Conv2d(channels // 2, hidden, 3, padding=1)
        self.last = nn.Conv2d(hidden, channels, 3, padding=1)
        self.condition = nn.Linear(hidden, hidden)
        nn.init.zeros_(self.last.weight)
        nn.init.zeros_(self.last.bias)

    def forward(self, x, label):
        hidden = self.first(x) + self.condition(label)[..., None, None]
        return self.last(nn.functional.silu(hidden)).chunk(2, dim=1)

    def steps(self, label):
        return [
            blocks.actnorm(self.log_scale, self.shift, axis=1),
            blocks.lu_linear(self.factors, self.order, self.sign, axis=1),
            blocks.split(axis=1),
            blocks.affine_coupling(partial(self, label=label), update=1, bound=1.0),
            blocks.join(axis=1),
        ]


class Glow(nn.Module):
    def __init__(self, depth, hidden):
        super().__init__()
        self.embedding = nn.Embedding(10, hidden)
        self.scales = nn.ModuleList(
            nn.ModuleList(FlowStep(channels, hidden) for _ in range(depth))
            for channels in (4, 16)
        )

    def steps(self, labels):
        label = self.embedding(labels)
        return [
            [blocks.squeeze(axis=1), [flow.steps(label) for flow in scale]]
            for scale in self.scales
        ]

    @torch.no_grad()
    def initialise(self, x, labels):
        """Let each actnorm whiten the batch that reaches it."""
        for scale in self.scales:
            x = rc.forward(blocks.squeeze(axis=1), x)
            for flow in scale:
                flow.log_scale[:], flow.shift[:] = blocks.actnorm_init(x, axis=1)
                x = rc.forward(flow.steps(self.embedding(labels)), x)

    def bits_per_pixel(self, x, labels):
        z, log_det, _ = rc.run(self.steps(labels), x)
        log_prior = torch.distributions.Normal(0.0, 1.0).log_prob(z).sum((1, 2, 3))
        nats = -(log_prior + log_det).mean() / x[0].numel() + math.log(LEVELS)
        return nats / math.log(2)

    def decode(self, z, labels):
        return rc.inverse(self.steps(labels), z)


def load():
    digits = load_digits()
    images = torch.tensor(digits.images[:, None] / LEVELS, dtype=torch.float32)
    return train_test_split(
        images, torch.tensor(digits.target), test_size=0.2, random_state=0
    )


def dequantised(images):
    return images + torch.rand_like(images) / LEVELS


def draw(path, prototypes, samples):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.6), layout="constrained")
    titles = "Decoded from near the origin", "Samples"
    rows = figure.subplots(2, height_ratios=[1, 4])
    for axes, images, title in zip(
        rows, (prototypes, samples[:40]), titles, strict=True
    ):
        tiles = nn.functional.pad(images.cpu(), [1] * 4).reshape(-1, 10, 10, 10)
        axes.imshow(
            tiles.transpose(1, 2).reshape(-1, 100).numpy(), "gray_r", vmin=0, vmax=1
        )
        axes.set_title(title, fontsize=10)
        axes.set_axis_off()
    figure.savefig(path, dpi=90)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--depth", type=int, default=4, help="flow steps at each scale")
    parser.add_argument("--hidden", type=int, default=48)
    parser.add_argument("--iterations", type=int, default=250)
    parser.add_argument("--picture", help="where to save a PNG")
    args = parser.parse_args(argv)

    torch.manual_seed(0)
    images, held_images, labels, held_labels = load()
    classes, origin = torch.arange(10), torch.zeros(10, *LATENT)
    means = torch.stack([dequantised(images[labels == c]).mean(0) for c in classes])
    model = Glow(args.depth, args.hidden)
    model.initialise(dequantised(images), labels)

    @torch.no_grad()
    def evaluate():
        asked = classes.repeat(20)
        samples = model.decode(0.7 * torch.randn(len(asked), *LATENT), asked)
        nearest = torch.cdist(samples.flatten(1), images.flatten(1)).argmin(1)
        scores = {
            "held-out bits per pixel": model.bits_per_pixel(
                dequantised(held_images), held_labels
            ),
            "origin's error": (model.decode(origin, classes) - means).square().mean(),
            "samples nearest to their class": (labels[nearest] == asked).float().mean(),
        }
        print(", ".join(f"{name} {score:.4f}" for name, score in scores.items()))
        return [score.item() for score in scores.values()], samples

    before, _ = evaluate()
    optimiser = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.01, args.iterations)
    for _ in range(args.iterations):
        batch = torch.randint(len(images), (96,))
        likelihood = model.bits_per_pixel(dequantised(images[batch]), labels[batch])
        prototypes = model.decode(0.1 * torch.randn_like(origin), classes)
        optimiser.zero_grad()
        (likelihood + 10 * (prototypes - means).square().mean()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        schedule.step()
    after, samples = evaluate()
    if args.picture:
        draw(args.picture, prototypes.detach(), samples)
    return before, after


if __name__ == "__main__":
    main()
