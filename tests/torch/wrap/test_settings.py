"""The second law: in each setting of the benchmark's table, the default wins."""

import pytest

from tests.benchmarks import counted, settings

WITHOUT_LIBRARIES = [name for name, own in settings.SETTINGS.items() if not own.needs]


def holds(name):
    setting = settings.SETTINGS[name]
    theirs, ours, error = settings.compared(settings.steps(setting, large=False))
    assert error < setting.rounding
    assert ours <= setting.target * theirs


@pytest.mark.parametrize("name", WITHOUT_LIBRARIES)
def test_the_peak_is_below_that_of_the_models_own_checkpointing(name):
    holds(name)


def test_tiles_are_sized_for_an_accelerator():
    """At an eighth of its depth, where the head counts for more."""
    theirs, ours = counted.both("Llama 3 8B", depth=4)
    assert ours.seconds <= counted.TARGET * theirs.seconds
    assert ours.peak <= 0.4 * theirs.peak
