"""Pickles and weights from each release load, and compute what they did then.

`write.py` made format 1 at commit 10978a6, and format 2 at commit 4faae17.
"""

import functools
import importlib
import pickle
import pickletools
import pkgutil
from pathlib import Path

import numpy as np
import pytest

import revcore as rc
from tests.harness import ROUNDING, assert_close
from tests.harness.stores import python
from tests.stored import objects

FOLDERS = sorted(Path(__file__).parent.glob("format_*"))
COMPUTATIONS = objects.computations()


@pytest.fixture(params=FOLDERS, ids=lambda folder: folder.name)
def folder(request):
    return request.param


def load(folder, name):
    return pickle.loads((folder / f"{name}.pkl").read_bytes())


def arrays(folder, name):
    with np.load(folder / f"{name}.npz") as file:
        return dict(file)


def assert_outputs(folder, name, got, dtype="float64"):
    assert_close(got, list(arrays(folder, f"{name}.outputs").values()), ROUNDING[dtype])


def modules_named(data):
    words = (argument for _, argument, _ in pickletools.genops(data))
    return {word for word in words if str(word).startswith("revcore")}


@pytest.mark.parametrize("name", COMPUTATIONS)
@pytest.mark.slow
def test_a_pickle_computes_what_it_did(backend, name):
    _, use = COMPUTATIONS[name]
    compute = functools.cache(
        lambda data: objects.value_and_gradient(backend, use, pickle.loads(data))
    )
    for folder in FOLDERS:
        assert_outputs(folder, name, compute((folder / f"{name}.pkl").read_bytes()))


@pytest.mark.parametrize("name", COMPUTATIONS)
def test_a_new_pickle_names_the_same_modules(folder, name):
    """An allow-list for `weights_only=True` matches objects by those names."""
    old, new = (folder / f"{name}.pkl").read_bytes(), COMPUTATIONS[name][0]
    assert modules_named(pickle.dumps(new)) == modules_named(old) != set()


@pytest.mark.parametrize(
    "name", ["_combine Combine", "_host_rule HostRule", "_host_rule_shelf Shelf"]
)
def test_a_module_that_has_no_file_can_be_the_first_that_a_pickle_names(name):
    module, member = name.split()
    data = f"crevcore.{module}\n{member}\n.".encode()
    result = python("-c", f"import pickle; pickle.loads({data!r})")
    assert result.returncode == 0, result.stderr


def test_a_loaded_add_is_still_known_to_be_exact(folder):
    assert load(folder, "steps")[0].combine == rc.add


@pytest.mark.parametrize("name", ["store", "reverse", "checkpoint", "budget"])
def test_a_loaded_strategy_equals_a_new_one(folder, name):
    assert load(folder, name) == COMPUTATIONS[name][0]


def test_reports_print_what_they_did(folder):
    reports = load(folder, "reports")
    assert reports[0].ok
    assert "\n".join(map(repr, reports)) + "\n" == (folder / "reports.txt").read_text()


@pytest.fixture
def torch(on_torch):
    return importlib.import_module("torch")


@pytest.fixture
def torch_models(on_torch):
    return importlib.import_module("tests.stored.on_torch")


@pytest.fixture
def flax_models(on_jax):
    return importlib.import_module("tests.stored.on_flax")


@pytest.mark.parametrize("name", ["torch_plain", "torch_all"])
def test_a_saved_torch_container(folder, torch, torch_models, name):
    device = torch.get_default_device()
    model = torch.load(folder / f"{name}.pt", device, weights_only=False)
    assert_outputs(folder, name, torch_models.outputs(model))


def test_a_torch_container_under_an_allow_list(folder, torch, torch_models):
    path = folder / "torch_plain.pt"
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    allowed = [pkgutil.resolve_name(name) for name in names]
    assert {rc.Coupling, rc.Combine, rc.Reverse, rc.torch.Sequential} < set(allowed)
    with torch.serialization.safe_globals(allowed):
        model = torch.load(path, torch.get_default_device(), weights_only=True)
    assert_outputs(folder, "torch_plain", torch_models.outputs(model))


def test_a_torch_state_dict(folder, torch, torch_models):
    model = torch_models.container()
    model.load_state_dict(torch.load(folder / "torch_all.state.pt"))
    assert_outputs(folder, "torch_all", torch_models.outputs(model))


@pytest.mark.slow
def test_a_pickled_nnx_container(folder, flax_models):
    assert_outputs(
        folder, "nnx", flax_models.nnx_outputs(load(folder, "nnx")), "float32"
    )


def test_nnx_state(folder, flax_models):
    nnx, model = flax_models.nnx, flax_models.nnx_container(seed=1)
    nnx.update(
        model, flax_models.from_paths(nnx.state(model), arrays(folder, "nnx.state"))
    )
    assert_outputs(folder, "nnx", flax_models.nnx_outputs(model), "float32")


@pytest.mark.parametrize("pickled", [False, True])
@pytest.mark.slow
def test_linen_variables(folder, flax_models, pickled):
    jax = flax_models.jax
    model = load(folder, "linen") if pickled else flax_models.linen_container()
    like = jax.eval_shape(model.init, jax.random.key(0), objects.X.astype("float32"))
    variables = flax_models.from_paths(like, arrays(folder, "linen.state"))
    assert_outputs(
        folder, "linen", flax_models.outputs(model.apply, variables), "float32"
    )
