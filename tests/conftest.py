"""Which backends and which device a run tests.

`--backend` may be given twice, and defaults to both. A backend or a device that was
asked for and is missing fails the run. Nothing is ever skipped for want of one. A run
on a device ends with a list of the tests that did not use it.
"""

import gc
import importlib
import itertools
import json
import os
import re
import zlib
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.harness.cases import spared

FRAMEWORKS = ("torch", "jax")
DURATIONS = Path(__file__).with_name("durations.json")
# How XLA rounds, and what a large scatter holds, depend on its optimiser. So a test whose
# path or name matches this runs the code that users get, and others get quick compilations.
UNHURRIED = re.compile(
    "numerics/|examples/|gpu/|test_docs|repair|rounding|precision|_bit|xla|exact|kink"
    "|wrap/test_memory"
)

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
        help="run every case of each costly test, with JAX's checks and its optimiser",
    )
    parser.addoption(
        "--record-durations",
        action="store_true",
        help=f"write the seconds that each file took to tests/{DURATIONS.name}",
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
    gc.set_threshold(50_000)  # Tracing makes millions of objects, and few cycles.
    if config.getoption("--compilers") and device(config) == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"
    for framework in requested(config):
        harness(framework).select_device(device(config))
    if "jax" in requested(config):
        harness("jax").let_nnx_import()
        harness("jax").share_checks()
        harness("jax").share_compilations()


def pytest_ignore_collect(collection_path, config):
    """A folder that is named for a framework imports it."""
    if collection_path.name in FRAMEWORKS:
        return collection_path.name not in requested(config) or None
    return None


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        metafunc.parametrize("backend", requested(metafunc.config), indirect=True)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Leave out what is marked for a backend or a device that this run is not about."""
    absent = {*FRAMEWORKS, "gpu"} - {*requested(config), device(config)}
    if "gpu" in absent and not config.getoption("--compilers"):
        absent.add("compilers")
    if not config.getoption("--exhaustive"):
        absent.add("exhaustive")
    for item in items:
        if item.nodeid.startswith("tests/examples/"):
            item.add_marker("slow")
        if {"on_torch", "on_jax"} <= set(item.fixturenames):
            item.add_marker("across")
        for name in FRAMEWORKS:
            if f"on_{name}" in item.fixturenames:
                item.add_marker(name)
    for item in list(spared(items)):
        item.add_marker("exhaustive")
    left_out = [item for item in items if any(map(item.get_closest_marker, absent))]
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if not any(map(item.get_closest_marker, absent))]
    # The workers take whole files, and end together if the shortest files come last.
    seconds = recorded_durations().get(_run_name(config), {})
    items.sort(key=lambda item: -seconds.get(_file(item), float("inf")))


def recorded_durations():
    """For each choice of backends, the seconds that each file last took."""
    return json.loads(DURATIONS.read_text(encoding="utf-8"))


def _run_name(config):
    return " and ".join(sorted(requested(config)))


def _file(test):
    return test.nodeid.partition("::")[0]


def _record_durations(config, reports):
    seconds, recorded = Counter(), recorded_durations()
    for report in reports:
        seconds[_file(report)] += report.duration
    own = recorded.get(_run_name(config), {}) | seconds
    recorded[_run_name(config)] = {
        file: round(own[file], 1) for file in own if (config.rootpath / file).exists()
    }
    text = json.dumps(recorded, indent=2, sort_keys=True)
    DURATIONS.write_text(f"{text}\n", encoding="utf-8")


@pytest.fixture(autouse=True, scope="module")
def _spare_the_collector():
    """The tests of leaks collect often, and need not go through all that came before."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="module")
def _laws_seen():
    return set()


@pytest.fixture(autouse=True)
def _hurry_jax(request, _laws_seen):
    """JAX checks its own jaxprs in one case of every third law, or in all if asked."""
    if "jax" not in requested(request.config):
        yield
        return
    law = request.node.nodeid.partition("[")[0]
    is_exhaustive = request.config.getoption("--exhaustive")
    is_picked = law not in _laws_seen and zlib.crc32(law.encode()) % 3 == 0
    harness("jax").set_checks(is_exhaustive or is_picked)
    if "jax" in request.node.nodeid or "backend" not in request.fixturenames:
        _laws_seen.add(law)
    with pytest.MonkeyPatch.context() as monkeypatch:
        if not (is_exhaustive or UNHURRIED.search(law)):
            harness("jax").hurried(monkeypatch)
        yield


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


def pytest_terminal_summary(terminalreporter, config):
    if config.getoption("--record-durations"):
        reports = itertools.chain(*terminalreporter.stats.values())
        _record_durations(
            config, [x for x in reports if isinstance(x, pytest.TestReport)]
        )
    stayed = Counter(
        (_file(report), reason)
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
