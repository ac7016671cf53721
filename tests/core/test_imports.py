"""revcore imports a framework only when it is handed one's arrays."""

import os
import subprocess
import sys

import pytest

ARRAY = {
    "torch": "import torch; x = torch.ones(2)",
    "jax": "import jax; x = jax.numpy.ones(2)",
}


def python(code, *, without=()):
    hide = f"import sys; sys.modules.update(dict.fromkeys({without!r}))\n"
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", hide + code]
    return subprocess.run(command, capture_output=True, text=True, env=env, check=False)


def test_import_loads_no_framework():
    result = python("import revcore; print(*sys.modules)")
    loaded = {name.partition(".")[0] for name in result.stdout.split()}
    assert "revcore" in loaded
    assert not loaded & {
        "torch",
        "jax",
        "flax",
        "scipy",
        "revcore_torch",
        "revcore_jax",
    }


@pytest.mark.slow
def test_a_backend_works_with_the_other_absent(backend):
    code = f"""{ARRAY[backend.name]}
import revcore as rc
print(rc.forward(rc.alternate([abs]), (x, x))[0].tolist())"""
    result = python(code, without=[*ARRAY.keys() - {backend.name}, "flax"])
    assert result.stdout.strip() == "[2.0, 2.0]", result.stderr


@pytest.mark.parametrize("framework", ["torch", "jax", "flax"])
def test_a_missing_framework_is_named_with_its_remedy(framework):
    error = python(f"import revcore.{framework}", without=[framework]).stderr
    assert f"`revcore.{framework}` needs {framework}, which is not installed" in error
    assert f"pip install {framework}" in error
