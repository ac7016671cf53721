"""Every check, each with its own set-up. `nox -l` lists them; `*` marks the defaults.

The default sessions may run side by side, as `bootstrap.py` has them do.
"""

import itertools
import os
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import nox
from filelock import FileLock  # It comes with nox.

# The longest comes first, so that the others run beside it.
nox.options.sessions = [
    "jax",
    "lint",
    "torch",
    "types",
    "cross-backend",
    "package",
    "docs",
]
nox.options.default_venv_backend = "none"

ROOT = Path(__file__).resolve().parent
PINNED = ["-c", str(ROOT / "constraints.txt")]
PROJECT = nox.project.load_toml(ROOT / "pyproject.toml")["project"]
EXTRAS = PROJECT["optional-dependencies"]
NEWEST_PYTHON = "python3.13"  # The newest JAX needs it.

CORE = ["array-api-compat", "numpy"]
TESTING = [
    *CORE,
    "hypothesis",
    "matplotlib",
    "optree",
    "pytest",
    "pytest-xdist",
    "scikit-learn",
    "scipy",
]
TORCH = ["torch", "transformers"]
FINE_TUNING = [
    "accelerate",
    "bitsandbytes",
    "datasets",
    "peft",
    "sentence-transformers",
    "torchao",
    "trl",
]
JAX = ["jax", "diffrax", "equinox", "flax", "optax"]

# Installing the frameworks takes minutes, so sessions share these environments.
ENVIRONMENTS = {
    "torch": [*TESTING, *TORCH],
    "jax": [*TESTING, *JAX],
    "tools": ["build", "import-linter", "ruff"],
}
INSTALLED = set()  # In this run.


def environment(session, name, packages=None, pins=PINNED, base=sys.executable):
    """A function that runs Python in the environment `name`, made if need be."""
    home = ROOT / ".nox" / name
    executable = home / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    python = in_checkout(session, str(executable))
    wanted = (*pins, *(ENVIRONMENTS[name] if packages is None else packages))
    with lock(name):
        if not executable.exists():
            session.run(base, "-m", "venv", str(home), external=True)
        if (name, wanted) not in INSTALLED:
            python("-m", "pip", "install", "-q", "--no-compile", *wanted)
            INSTALLED.add((name, wanted))
    return python


def lock(name):
    """Keeps other sessions from changing an environment."""
    (ROOT / ".nox").mkdir(exist_ok=True)
    return FileLock(ROOT / ".nox" / f"{name}.lock")


def both(session, *packages, own="both"):
    """An environment that borrows the Torch one's packages and the JAX one's."""
    with ThreadPoolExecutor() as pool:
        list(pool.map(partial(environment, session), ["torch", "jax"]))
    python, sites = environment(session, own, ["pip", *packages]), []
    for name in ("torch", "jax", own):
        sites += (ROOT / ".nox" / name).glob("lib/python*/site-packages")
        sites += (ROOT / ".nox" / name).glob("Lib/site-packages")
    with lock(own):  # Another session may be reading the file, so swap it whole.
        draft = sites[-1] / "borrowed.draft"
        draft.write_text("\n".join(map(str, sites[:-1])))
        draft.replace(sites[-1] / "borrowed.pth")
    return python


def in_checkout(session, python):
    env = {
        "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "backends")]),
        # Pip compiles nothing, so each import of Torch would take four times as long.
        "PYTHONDONTWRITEBYTECODE": None,
    }
    return lambda *args: session.run(python, *args, env=env, external=True)


def suite(session, python, *args):
    python(
        "-m",
        "pytest",
        "-q",
        "-n",
        "2",
        "--dist",
        "loadfile",
        "--no-loadscope-reorder",  # `tests/conftest.py` puts the longest files first.
        "--durations=10",
        *args,
        *session.posargs,
    )


@nox.session(allow_parallel=True)
def lint(session):
    """Ruff on all code, and the order of the source's layers."""
    python = environment(session, "tools")
    python("-m", "ruff", "check", ".")
    python("-m", "ruff", "format", "--check", ".")
    python("-c", "from importlinter.cli import lint_imports_command as main; main()")


@nox.session(allow_parallel=True)
def types(session):
    """Strict mypy, on the source."""
    both(session, "mypy")("-m", "mypy")


@nox.session(allow_parallel=True)
def torch(session):
    """The suite on Torch, with JAX absent."""
    suite(session, environment(session, "torch"), "--backend", "torch")


@nox.session(allow_parallel=True)
def jax(session):
    """The suite on JAX, with Torch absent."""
    suite(session, environment(session, "jax"), "--backend", "jax")


@nox.session
@nox.parametrize("name", ["torch", "jax"], ids=["torch", "jax"])
def exhaustive(session, name):
    """The suite with every case, and with none of the short cuts that save time."""
    suite(session, environment(session, name), "--backend", name, "--exhaustive")


@nox.session
def quick(session):
    """The suite on one framework, less its slow tests. `-- jax` picks JAX."""
    name, *rest = session.posargs or ["torch"]
    session.posargs[:] = rest
    suite(session, environment(session, name), "--backend", name, "-m", "not slow")


@nox.session(name="cross-backend", allow_parallel=True)
def cross_backend(session):
    """Torch against JAX, and the manual's code blocks."""
    suite(session, both(session), "-m", "across")


@nox.session(allow_parallel=True)
def package(session):
    """A wheel, and the git URL of the last commit, each installed and run elsewhere."""
    tools = environment(session, "tools")
    with tempfile.TemporaryDirectory() as scratch:
        tools("-m", "build", "-q", "--outdir", scratch, ".")
        (wheel,) = Path(scratch).glob("*.whl")
        sources = {"torch": str(wheel), "jax": f"git+{ROOT.as_uri()}"}
        for framework, source in sources.items():
            python, site = environment(session, framework), Path(scratch, framework)
            python(
                "-m", "pip", "install", "-q", "--no-deps", "--target", str(site), source
            )
            with session.chdir(scratch):
                # Isolated, so that the checkout is not on the path.
                python("-I", str(ROOT / "tests" / "installed.py"), str(site), framework)


@nox.session(allow_parallel=True)
def docs(session):
    """The manual, built strictly into site/."""
    packages = ["mkdocs", "mkdocs-material", "mkdocstrings-python", "ruff"]
    environment(session, "tools", packages)("-m", "mkdocs", "build", "--strict", "-q")


@nox.session
def demo(session):
    """Train the reversible transformer on both backends. Arguments follow `--`."""
    python = environment(session, "demo", [*CORE, "optree", "torch", "jax"])
    with session.chdir(session.invoked_from):
        python(str(ROOT / "docs/examples/transformer.py"), *session.posargs)


@nox.session
def pretrained(session):
    """`wrap` with the libraries of fine-tuning, on SmolLM2. It downloads 270 MB."""
    python = environment(session, "pretrained", [*TESTING, *TORCH, *FINE_TUNING])
    laws = "tests/torch/pretrained_laws.py"
    python("-m", "pytest", "-q", "--backend", "torch", laws, *session.posargs)


@nox.session
def deepspeed(session):
    """`wrap` under ZeRO-3, on two processes."""
    python = both(session, "deepspeed", own="deepspeed")
    python("-m", "tests.torch.zero_laws")


@nox.session
def vision(session):
    """`wrap` on timm and diffusers, with the Torch that their torchvision asks for."""
    packages = [*TESTING, "diffusers", "timm", "transformers"]
    python = environment(session, "vision", packages, pins=[])
    python(
        "-m", "pytest", "-q", "--backend", "torch", "tests/torch/wrap/vision_laws.py"
    )


@nox.session
def breadth(session):
    """`wrap` on every language model class of transformers, made tiny."""
    laws = "tests/torch/wrap/breadth_laws.py"
    environment(session, "torch")("-m", "pytest", "-q", "--backend", "torch", laws)


@nox.session
def bench(session):
    """Memory and time beside the peers. Arguments follow `--`, such as `--device cuda`."""
    python = environment(session, "bench", [*TESTING, *TORCH, *JAX, *FINE_TUNING])
    python(
        "-m",
        "pip",
        "install",
        "-q",
        "--no-deps",
        *PINNED,
        "memcnn",
        "revlib",
        "revtorch",
    )
    python("-m", "tests.benchmarks", *session.posargs)


@nox.session
def libraries(session):
    """`wrap` on Equinox, Optax, experts and `gemma`, which brings TensorFlow."""
    python = environment(
        session,
        "libraries",
        [*TESTING, *JAX, "gemma==3.3.0", "kauldron==1.4.2", "sentencepiece==0.2.1"],
    )
    python("-m", "tests.benchmarks.jax_libraries")


@nox.session
def compilers(session):
    """XLA:GPU and Triton, compiling for an H100 with no GPU. It downloads 800 MB."""
    python = both(session, "triton", own="compilers")
    plugin = ["jax-cuda12-pjrt", "jax-cuda12-plugin", "nvidia-cuda-nvcc-cu12"]
    python("-m", "pip", "install", "-q", "--no-deps", *PINNED, *plugin)
    suite(session, python, "--compilers", "-m", "compilers")
    python("-m", "tests.benchmarks.h100")


@nox.session
def onnx(session):
    """Exported models, in ONNX Runtime."""
    python = both(session, "onnx", "onnxscript", "onnxruntime", own="onnx")
    python("-m", "pytest", "-q", "--backend", "torch", "tests/torch/onnx_laws.py")


@nox.session
def oldest(session):
    """The suite on the oldest versions that pyproject.toml declares."""
    declared = itertools.chain(PROJECT["dependencies"], *EXTRAS.values())
    pins = sorted({requirement.replace(">=", "==") for requirement in declared})
    suite(
        session,
        environment(session, "oldest", [*pins, *TESTING, *TORCH, *JAX], pins=[]),
    )


@nox.session
@nox.parametrize("extra", ["torch", "jax", "flax"], ids=["torch", "jax", "flax"])
def newest(session, extra):
    """The suite on the newest versions that an extra resolves to."""
    framework = "torch" if extra == "torch" else "jax"
    base = sys.executable if extra == "torch" else shutil.which(NEWEST_PYTHON)
    if base is None:
        session.error(
            f"The newest JAX needs `{NEWEST_PYTHON}`, and there is none on the PATH. "
            "Install Python 3.13, with `uv python install 3.13` or from conda-forge."
        )
    packages = [*PROJECT["dependencies"], *EXTRAS[extra], *ENVIRONMENTS[framework]]
    upgrade = ["--upgrade", "--upgrade-strategy=eager"]
    python = environment(session, f"newest-{extra}", packages, upgrade, base)
    python("-m", "pip", "list")
    if extra == "flax":  # The suite would mend this import, which a user cannot.
        python("-c", "import revcore.flax as own; own.Sequential, own.LinenSequential")
    suite(session, python, "--backend", framework)


def on_device(session, job, device="gpu"):
    """In the Python that runs nox, with no network. See `gpu.py`."""
    command = [sys.executable, str(ROOT / "gpu.py"), job, "--device", device]
    session.run(*command, *session.posargs, external=True)


@nox.session(name="torch-cuda")
def torch_cuda(session):
    """The Torch suite on a GPU, in the current environment."""
    on_device(session, "torch")


@nox.session(name="jax-gpu")
def jax_gpu(session):
    """The JAX suite on a GPU, in the current environment."""
    on_device(session, "jax")


@nox.session(name="cross-backend-gpu")
def cross_backend_gpu(session):
    """Torch against JAX on a GPU, in the current environment."""
    on_device(session, "cross-backend")


@nox.session(name="jax-tpu")
def jax_tpu(session):
    """The JAX suite on a TPU, in the current environment."""
    on_device(session, "jax", "tpu")
