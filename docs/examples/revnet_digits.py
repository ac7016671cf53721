"""A multi-stage RevNet with BatchNorm on scikit-learn's digits, in PyTorch.

Each stage is a run of couplings, which keeps no activations. Between stages an ordinary
strided convolution halves the image, and only its input is kept. BatchNorm counts each
batch once, although the backward runs every branch again.
"""

import argparse
import itertools

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

import revcore as rc
from revcore import blocks


def convolution(inputs, outputs, stride=1):
    return nn.Sequential(
        nn.BatchNorm2d(inputs),
        nn.ReLU(),
        nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False),
    )


class RevNet(nn.Module):
    def __init__(self, widths, couplings):
        super().__init__()
        self.stem = nn.Conv2d(1, widths[0], 3, padding=1)
        self.stages = nn.ModuleList(
            nn.ModuleList(convolution(w // 2, w // 2) for _ in range(couplings))
            for w in widths
        )
        self.downsamplers = nn.ModuleList(
            convolution(a, b, stride=2) for a, b in itertools.pairwise(widths)
        )
        self.head = nn.Sequential(
            nn.BatchNorm2d(widths[-1]),
            nn.ReLU(),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(widths[-1], 10),
        )
        self.steps = []
        for stage, down in itertools.zip_longest(self.stages, self.downsamplers):
            self.steps += [
                blocks.split(axis=1),
                rc.alternate(stage),
                blocks.join(axis=1),
            ]
            if down is not None:
                self.steps.append(rc.Layer(down))

    def forward(self, images):
        return self.head(rc.forward(self.steps, self.stem(images)))


def load():
    digits = load_digits()
    images = torch.tensor(digits.images[:, None] / 8 - 1, dtype=torch.float32)
    labels = torch.tensor(digits.target)
    return train_test_split(
        images, labels, test_size=0.25, stratify=digits.target, random_state=0
    )


def draw(path, accuracies, images, predictions, labels):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 2.8), layout="constrained")
    left, right = figure.subfigures(1, 2)
    axes = left.subplots()
    axes.plot(range(1, len(accuracies) + 1), [100 * a for a in accuracies], ".-")
    axes.axhline(97, color="grey", linestyle=":")
    axes.set(xlabel="Epoch", ylabel="Held-out accuracy (%)", ylim=(90, 100.3))
    right.suptitle("Held-out predictions, mistakes first (red)", fontsize=10)
    order = torch.argsort((predictions == labels).int(), stable=True)
    for axes, i in zip(right.subplots(3, 7).flat, order, strict=False):
        axes.imshow(images[i, 0].numpy(force=True), cmap="gray_r")
        colour = "black" if predictions[i] == labels[i] else "red"
        axes.set_title(str(int(predictions[i])), color=colour, fontsize=9, pad=2)
        axes.set_axis_off()
    figure.savefig(path, dpi=90)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--widths", type=int, nargs="+", default=[32, 64, 128])
    parser.add_argument("--couplings", type=int, default=4, help="in each stage")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--picture", help="where to save a PNG")
    args = parser.parse_args(argv)

    torch.manual_seed(0)
    images, held_images, labels, held_labels = load()
    model = RevNet(args.widths, args.couplings)
    batches = len(images) // 64
    optimiser = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimiser, 0.01, args.epochs * batches
    )
    accuracies = []
    for epoch in range(1, args.epochs + 1):
        model.train()
        for batch in torch.randperm(len(images)).tensor_split(batches):
            logits = model(images[batch])
            loss = nn.functional.cross_entropy(
                logits, labels[batch], label_smoothing=0.1
            )
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            schedule.step()
        with torch.no_grad():
            predictions = model.eval()(held_images).argmax(1)
        accuracies.append((predictions == held_labels).float().mean().item())
        print(f"epoch {epoch:2}  loss {loss.item():.3f}  held-out {accuracies[-1]:.1%}")
    if args.picture:
        draw(args.picture, accuracies, held_images, predictions, held_labels)
    return model, accuracies[-1]


if __name__ == "__main__":
    main()
