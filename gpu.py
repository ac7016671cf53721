"""Run a suite or the benchmarks on a GPU host that has no network.

    python3 gpu.py fetch    # Beforehand, anywhere: put a few small wheels in .wheels/.
    python3 gpu.py first    # On the host: the most telling checks, in three minutes.
    python3 gpu.py torch    # Then the rest. Or jax, cross-backend or bench.

The host's own Python must have the framework, pytest, pytest-xdist, hypothesis and the
libraries that the examples use. Nothing is installed into it. Except in `first`, other
arguments go to pytest or to the benchmarks. `--device cpu` rehearses with no GPU.

`first` writes each check's log, and a line of `summary.md`, into `--results` as it goes.
"""

import argparse
import importlib.util
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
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

# What has been mended by reading alone comes first, and then what most users will run.
# Each check has a process of its own, so a crash of the card's context costs only that one.
CUDA, XLA = "tests/torch/test_cuda.py -k", "tests/jax/gpu/test_run.py -k"
LLAMA = "tests.benchmarks --only llama --seconds 0.1"
FIRST = [
    ("torch", "cuDNN's dropout, CUDA graphs", f"{CUDA} 'cudnns or captured or waits'"),
    ("jax", "XLA's replay", f"{XLA} 'bits and scanned and bfloat16'"),
    ("torch", "The fused update", "tests/torch/test_fused.py"),
    ("jax", "Offload under XLA", f"{XLA} offload"),
    ("torch", "The replay's kernels", f"{CUDA} replay_"),
    ("torch", "Private names of Torch", "tests/torch/test_private.py -m 'not slow'"),
    ("jax", "Private names of JAX", "tests/jax/test_private.py"),
    ("torch", "Offload on Torch", f"tests/torch/offload {CUDA} offload"),
    ("torch", "A Llama on Torch", LLAMA),
    ("jax", "A Llama on JAX", LLAMA),
    ("torch", "Tiles", "tests/torch/wrap/test_head.py"),
    ("torch", "Budgets", "tests/torch/wrap/test_budget.py"),
    ("torch", "Half precision", "tests/torch/replay/test_precision.py"),
    ("torch", "Several processes", "tests/torch/test_distributed.py"),
]
NO_TESTS = 5  # The exit code of pytest.


def pip(*arguments):
    command = [sys.executable, "-m", "pip", "-q", "--disable-pip-version-check"]
    constraints = ["-c", ROOT / "constraints.txt"]
    return subprocess.call([*command, *arguments, "--no-deps", *constraints])


def fetch(python):
    wanted = ["--only-binary=:all:", "--python-version", python]
    return pip("wheel", "--wheel-dir", WHEELS, *PURE) or pip(
        "download", "--dest", WHEELS, *wanted, *COMPILED
    )


def check(framework, target, device, log, deadline, environment):
    """Run tests or a benchmark until the deadline, and say how that went."""
    if importlib.util.find_spec(framework) is None:
        return f"not run, since {framework} is not installed"
    if time.monotonic() > deadline:
        return "not reached"
    runner = [] if target == LLAMA else ["pytest", "-v", "--tb=short"]
    command = [sys.executable, "-u", "-m", *runner, *shlex.split(target)]
    command += ["--backend", framework, "--device", device]
    with log.open("w") as file:
        options = {"stdout": file, "stderr": file, "start_new_session": True}
        process = subprocess.Popen(command, cwd=ROOT, env=environment, **options)
    try:
        code = process.wait(deadline - time.monotonic())
    except subprocess.TimeoutExpired:
        # Interrupted, pytest still prints the failures that it has had.
        os.killpg(process.pid, signal.SIGINT)
        try:
            process.wait(5)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
        return "FAILED, and cut off" if " FAILED" in log.read_text() else "cut off"
    if code == NO_TESTS and device != "gpu":
        return "needs a GPU"
    return "FAILED" if code else "passed"


def first(device, results, deadline, environment):
    """Run `FIRST` in order, a check to a core. It fails if one did, or if none passed."""
    results.mkdir(parents=True, exist_ok=True)
    lock = threading.Lock()

    def note(line):
        with lock:
            for file in summary, sys.stdout:
                print(line, file=file, flush=True)

    def noted(number, entry):
        framework, title, target = entry
        log, start = results / f"{number:02}.log", time.monotonic()
        log.unlink(missing_ok=True)
        verdict = check(framework, target, device, log, deadline, environment)
        note(f"| {title} | {verdict} | {time.monotonic() - start:.0f} | {log.name} |")
        return verdict

    with (results / "summary.md").open("w") as summary:
        note(f"| On the {device.upper()} | Result | Seconds | Log |\n|---|---|---|---|")
        with ThreadPoolExecutor(int(WORKERS)) as pool:
            verdicts = list(pool.map(noted, range(len(FIRST)), FIRST))
    return int("passed" not in verdicts or any("FAILED" in x for x in verdicts))


def run(args, arguments):
    job, device, deadline = args.job, args.device, time.monotonic() + args.limit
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
        if job == "first":
            return first(device, args.results, deadline, environment)
        command = [sys.executable, "-m", *JOBS[job], "--device", device, *arguments]
        return subprocess.call(command, cwd=ROOT, env=environment)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("job", choices=["fetch", "first", *JOBS])
    parser.add_argument("--device", default="gpu", choices=["cpu", "gpu", "tpu"])
    parser.add_argument("--python", default="3.12", help="the host's, for `fetch`")
    parser.add_argument("--results", type=Path, default=ROOT / "build" / "first")
    parser.add_argument("--limit", type=float, default=170, help="seconds, for `first`")
    args, others = parser.parse_known_args()
    sys.exit(fetch(args.python) if args.job == "fetch" else run(args, others))
