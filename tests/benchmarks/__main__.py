"""Memory and time beside the peers, printed as Markdown: `nox -s bench`."""

import argparse
import importlib
import os
from pathlib import Path

from tests.benchmarks import simulation
from tests.benchmarks.measure import keep_freed_memory, table

FRAMEWORKS = {"torch": "Torch", "jax": "JAX"}
PARTS = [
    "workloads",
    "simulation",
    "compiled",
    "depths",
    "host",
    "residual",
    "llama",
    "finetune",
    "lengths",
    "faster",
    "settings",
    "counted",
    "wrap",
]
# The others measure the host, or need a download.
DEVICE_PARTS = ["workloads", "simulation", "llama", "wrap"]


def part(name):
    """A module of benchmarks. Each imports its own framework and libraries."""
    return importlib.import_module(f"tests.benchmarks.{name}")


def plot(curves, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4.6 * len(curves), 3.6), layout="constrained")
    panels = figure.subplots(1, len(curves), sharey=True, squeeze=False)[0]
    for axes, (framework, peaks) in zip(panels, curves.items(), strict=True):
        for name in next(iter(peaks.values())):
            style = (
                {"color": "black", "linewidth": 2}
                if name == "revcore"
                else {"linewidth": 1}
            )
            axes.loglog(
                list(peaks),
                [row[name] for row in peaks.values()],
                ".-",
                label=name.strip("`"),
                **style,
            )
        axes.set(title=framework, xlabel="transformer layers")
        axes.legend(frameon=False)
    panels[0].set_ylabel("peak activation memory, MiB")
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--device", choices=["cpu", "cuda", "gpu", "tpu"], default="cpu"
    )
    parser.add_argument(
        "--backend", choices=FRAMEWORKS, nargs="+", default=list(FRAMEWORKS)
    )
    parser.add_argument("--only", choices=PARTS, nargs="+")
    parser.add_argument(
        "--seconds", type=float, help="of timing per workload: 30, or on a device 5"
    )
    parser.add_argument("--plot", type=Path, help="where to draw memory against depth")
    parser.add_argument("--plot-lengths", type=Path, help="and against sequence length")
    parser.add_argument(
        "--rounds", type=int, default=3, help="of timing `finetune` and `settings`"
    )
    args = parser.parse_args()
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Keep Torch's profiler quiet.
    device = args.device.replace("cuda", "gpu")
    size = "cpu" if device == "cpu" else "device"
    args.only = args.only or (PARTS if device == "cpu" else DEVICE_PARTS)
    args.seconds = args.seconds or (30 if device == "cpu" else 5)
    keep_freed_memory()
    curves = {}
    for name in args.backend:
        importlib.import_module(f"tests.harness.on_{name}").select_device(device)
        suite = part(f"on_{name}")
        if "workloads" in args.only:
            for title, sizes in suite.WORKLOADS[size].items():
                suite.compare(title, *sizes, args.seconds)
        if name == "jax" and "simulation" in args.only:
            simulation.report(size, args.seconds / 3)
            part("jax_loops").report(args.seconds / 6)
        if name == "jax" and "wrap" in args.only:
            part("jax_wrap").report(args.seconds / 6)
        if name == "torch" and "simulation" in args.only:
            side, length = simulation.SIZES[size]
            loops = part("torch_loops")
            loops.report(side, length // 4, args.seconds / 3)
        if name == "torch" and "compiled" in args.only:
            suite.compiled(args.seconds)
        if "depths" in args.only:
            peaks = curves[FRAMEWORKS[name]] = suite.depths([4, 16, 64, 250, 1000])
            cells = {
                depth: {k: f"{v:.1f}" for k, v in row.items()}
                for depth, row in peaks.items()
            }
            table(f"{FRAMEWORKS[name]}: MiB against depth", cells)
        if name == "torch" and "host" in args.only:
            suite.host_memory()
        if name == "torch" and "residual" in args.only:
            suite.residual_net()
        if name == "torch" and {"finetune", "lengths"} & set(args.only):
            finetune = part("finetune")
            for lora in (True, False) if "finetune" in args.only else ():
                finetune.compare(lora, args.rounds)
            if "lengths" in args.only:
                finetune.lengths(args.plot_lengths)
        if name == "torch" and "faster" in args.only:
            part("finetune").faster(args.rounds)
        if name == "torch" and "settings" in args.only:
            part("settings").report(args.rounds)
        if name == "torch" and "counted" in args.only:
            part("counted").report()
        if name == "torch" and "llama" in args.only:
            for is_padded in False, True:
                part("llama").compare(size, args.seconds, is_padded)
        if name == "jax" and "llama" in args.only:
            part("jax_llama").compare(size, args.seconds)
        suite.release()
    if args.plot and curves:
        plot(curves, args.plot)


if __name__ == "__main__":
    main()
