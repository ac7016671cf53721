"""Resident memory and time of training with activations in a folder, against plain.

    python tests/benchmarks/offload.py [--folder PATH] [--depth N] [--steps N]

Each way trains in a process of its own, on Torch and the CPU. The rise is that of the
process's peak resident memory over its level before the first step, so it includes the
gradients. The operating system's file cache is not in it. Linux only.
"""

import argparse
import hashlib
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

import revcore as rc

GB = 1e9


def memory(field):
    status = Path("/proc/self/status").read_text()
    return 1024 * int(re.search(rf"{field}:\s*(\d+) kB", status)[1])


def train(options):
    """Train one way, and give the figures."""
    torch.manual_seed(0)
    width = options.width
    layers = [
        nn.TransformerEncoderLayer(
            width, 4, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True
        )
        for _ in range(options.depth)
    ]
    model = nn.Sequential(*layers, nn.LayerNorm(width), nn.Linear(width, width))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    x, target = torch.randn(2, options.batch, options.length, width)

    def loss():
        return nn.functional.mse_loss(model(x), target)

    start, seconds, saved = memory("VmRSS"), [], 0
    for _ in range(options.steps):
        began = time.perf_counter()
        if options.way == "plain":
            loss().backward()
        else:
            tape = rc.record(loss, offload=options.folder)
            saved = tape.nbytes
            tape.backward()
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - began)
    rise = memory("VmHWM") - start
    weights = nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
    digest = hashlib.sha256(weights).hexdigest()
    return {"rise": rise, "seconds": seconds, "saved": saved, "weights": digest}


def main(argv):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--folder", default=tempfile.gettempdir())
    parser.add_argument("--depth", type=int, default=32)
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--length", type=int, default=256)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--way", choices=["plain", "folder"], help="run only this one")
    options = parser.parse_args(argv)
    if options.way:
        print(json.dumps(train(options)))
        return
    plain, folder = (
        json.loads(
            subprocess.check_output([sys.executable, __file__, *argv, "--way", way])
        )
        for way in ("plain", "folder")
    )
    print(f"Saved activations: {folder['saved'] / GB:.2f} GB\n")
    print("| Way | Rise in resident memory | Median step | Against plain |")
    print("|---|---|---|---|")
    for name, run in (("plain", plain), ("folder", folder)):
        step = statistics.median(run["seconds"])
        ratio = step / statistics.median(plain["seconds"])
        print(f"| {name} | {run['rise'] / GB:.2f} GB | {step:.1f} s | {ratio:.2f} |")
    if plain["weights"] != folder["weights"]:
        sys.exit("The trained weights differ.")
    print("\nThe trained weights are equal, bit for bit.")


if __name__ == "__main__":
    main(sys.argv[1:])
