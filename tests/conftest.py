"""Which backends and which device a run tests.

`--backend` may be given twice, and defaults to both. A backend or a device that was
asked for and is missing fails the run. Nothing is ever skipped for want of one. A run
on a device ends with a list of the tests that did not use it.
"""

import gc
import importlib
import os
from collections import Counter, defaultdict

import pytest
from hypothesis import HealthCheck, settings

FRAMEWORKS = ("torch", "jax")
# On JAX these compile for so long that they wait for `--exhaustive`.
SLOWEST_ON_JAX = {
    "test_a_list_longer_than_the_recursion_limit",
    "test_a_pickle_computes_what_it_did",
    "test_an_impossible_budget_states_the_least_possible",
    "test_gradients_match_finite_differences",
    "test_gradients_through_the_inverse_cancel_those_of_the_plain_loop",
    "test_it_has_the_plain_gradient_and_fits_its_data",
    "test_memory_is_flat_in_depth",
    "test_memory_is_flat_when_unrolled",
    "test_the_gradient_of_100_000_steps_in_flat_memory",
    "test_the_loss_falls_below_what_the_stem_and_head_could_reach",
    "test_the_peaks_are_those_of_the_suites_own_meter",
    "test_xla_gives_a_transformers_replay_the_same_bits",
}

settings.register_profile(
    "revcore",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("revcore")


def pytest_addoption(parser):
    parser.addoption("--backend", action="append", choices=FRAMEWORKS)
    parser.addoption("--device", default="cpu", choices=["cpu", "cuda", "gpu", "tpu"])
    parser.addoption(
        "--exhaustive",
        action="store_true",
        help="run each costly test on every combination of its options",
    )
    parser.addoption(
        "--compilers",
        action="store_true",
        help="test what GPU compilers show with no GPU",
    )


def requested(config):
    return config.getoption("--backend") or list(FRAMEWORKS)


def harness(framework):
    return importlib.import_module(f"tests.harness.on_{framework}")


def device(config):
    return config.getoption("--device").replace("cuda", "gpu")


def pytest_configure(config):
    if config.getoption("--compilers") and device(config) == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"
    for framework in requested(config):
        harness(framework).select_device(device(config))
    if "jax" in requested(config):
        harness("jax").enable_checks()
        harness("jax").share_compilations()


def pytest_ignore_collect(collection_path, config):
    """A folder that is named for a framework imports it."""
    if collection_path.name in FRAMEWORKS:
        return collection_path.name not in requested(config) or None
    return None


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        metafunc.parametrize("backend", requested(metafunc.config), indirect=True)


def _is_a_black_square(item, ranks):
    """True for every other combination of the options of a costly test.

    The other combinations still have each value of each option.

    Args:
        ranks: For each option of each test, the order of the values seen so far.
    """
    axes = [mark.args[0] for mark in item.iter_markers("parametrize")]
    if len(axes) < 2:
        return False
    params, test = item.callspec.params, item.nodeid.partition("[")[0]
    on_jax = params.get("backend") == "jax" or test.startswith("tests/jax/")
    total = 0
    for axis in axes:
        names = axis.replace(",", " ").split() if isinstance(axis, str) else axis
        seen = ranks[test, *names]
        total += seen.setdefault(tuple(id(params[name]) for name in names), len(seen))
    return total % 2 and (on_jax or item.get_closest_marker("slow"))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Leave out what is marked for a backend or a device that this run is not about."""
    absent = {*FRAMEWORKS, "gpu"} - {*requested(config), device(config)}
    if "gpu" in absent and not config.getoption("--compilers"):
        absent.add("compilers")
    if not config.getoption("--exhaustive"):
        absent.add("exhaustive")
    ranks = defaultdict(dict)
    for item in items:
        if item.nodeid.startswith("tests/examples/"):
            item.add_marker("slow")
        if {"on_torch", "on_jax"} <= set(item.fixturenames):
            item.add_marker("across")
        for name in FRAMEWORKS:
            if f"on_{name}" in item.fixturenames:
                item.add_marker(name)
        is_slowest = item.originalname in SLOWEST_ON_JAX and "jax" in item.nodeid
        if _is_a_black_square(item, ranks) or is_slowest:
            item.add_marker("exhaustive")
    left_out = [item for item in items if any(map(item.get_closest_marker, absent))]
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if not any(map(item.get_closest_marker, absent))]


@pytest.fixture(autouse=True, scope="module")
def _spare_the_collector():
    """The tests of leaks collect often, and need not go through all that came before."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _torch_is_left_as_it_was(request):
    if "torch" not in requested(request.config):
        yield
        return
    before = harness("torch").thread_state()
    yield
    assert harness("torch").thread_state() == before


@pytest.fixture(autouse=True)
def _note_if_on_cpu(request):
    if device(request.config) == "cpu":
        yield
        return
    counters = [harness(name).allocations for name in requested(request.config)]
    before = [count() for count in counters]
    yield
    if marker := request.node.get_closest_marker("on_cpu"):
        request.node.user_properties.append(("on_cpu", marker.args[0]))
    elif [count() for count in counters] == before:
        request.node.user_properties.append(("on_cpu", "made no array on the device"))


def pytest_terminal_summary(terminalreporter):
    stayed = Counter(
        (report.nodeid.partition("::")[0], reason)
        for report in terminalreporter.getreports("")
        for name, reason in report.user_properties
        if name == "on_cpu"
    )
    if stayed:
        terminalreporter.section(f"{stayed.total()} tests stayed on the CPU")
        for (file, reason), count in sorted(stayed.items()):
            terminalreporter.line(f"{count:4} in {file}: {reason}")


@pytest.fixture
def backend(request):
    """Each requested backend in turn. See `tests/harness`."""
    with harness(request.param).Harness() as instance:
        yield instance


@pytest.fixture
def on_torch():
    with harness("torch").Harness() as instance:
        yield instance


@pytest.fixture
def on_jax():
    with harness("jax").Harness() as instance:
        yield instance
