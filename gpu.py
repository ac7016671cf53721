"""Run a suite or the benchmarks on a GPU host that has no network.

    python3 gpu.py fetch    # Beforehand, anywhere: put a few small wheels in .wheels/.
    python3 gpu.py torch    # On the host. Or jax, cross-backend or bench.

The host's own Python must have the framework, pytest, pytest-xdist, hypothesis and the
libraries that the examples use. Nothing is installed into it. Other arguments go to
pytest or to the benchmarks, and `--device cpu` rehearses with no GPU.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent
WHEELS = ROOT / ".wheels"
PEERS = ["diffrax", "lineax", "memcnn", "optimistix", "revlib", "revtorch"]
PURE, COMPILED = ["array-api-compat", *PEERS], ["optree"]

# Each worker has a context of its own on the card.
WORKERS = str(min(os.cpu_count() or 1, 16))
PYTEST = ["pytest", "-q", "-n", WORKERS, "--dist", "worksteal"]
JOBS = {
    "torch": [*PYTEST, "--backend", "torch"],
    "jax": [*PYTEST, "--backend", "jax"],
    "cross-backend": [*PYTEST, "-m", "across"],
    "bench": ["tests.benchmarks"],
}


def pip(*arguments):
    command = [sys.executable, "-m", "pip", "-q", "--disable-pip-version-check"]
    constraints = ["-c", ROOT / "constraints.txt"]
    return subprocess.call([*command, *arguments, "--no-deps", *constraints])


def fetch(python):
    wanted = ["--only-binary=:all:", "--python-version", python]
    return pip("wheel", "--wheel-dir", WHEELS, *PURE) or pip(
        "download", "--dest", WHEELS, *wanted, *COMPILED
    )


def run(job, device, arguments):
    with tempfile.TemporaryDirectory() as scratch:
        site = Path(scratch, "site")
        offline = ["--no-index", "--find-links", WHEELS]
        if pip("install", *offline, "--target", site, *PURE, *COMPILED):
            version = "{}.{}".format(*sys.version_info)
            return (
                f"{WHEELS} lacks a wheel. Where there is a network, run `python3 gpu.py "
                f"fetch --python {version}`, and bring that folder along."
            )
        # So that the workers tune each product once between them.
        tuning = f"--xla_gpu_per_fusion_autotune_cache_dir={scratch}"
        paths = [ROOT, ROOT / "backends", site, os.environ.get("PYTHONPATH", ROOT)]
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(str, paths)),
            "HF_HUB_OFFLINE": "1",
            "XLA_FLAGS": f"{tuning} {os.environ.get('XLA_FLAGS', '')}",
        }
        command = [sys.executable, "-m", *JOBS[job], "--device", device, *arguments]
        return subprocess.call(command, cwd=ROOT, env=environment)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("job", choices=["fetch", *JOBS])
    parser.add_argument("--device", default="gpu", choices=["cpu", "gpu", "tpu"])
    parser.add_argument("--python", default="3.12", help="the host's, for `fetch`")
    args, others = parser.parse_known_args()
    sys.exit(
        fetch(args.python)
        if args.job == "fetch"
        else run(args.job, args.device, others)
    )
