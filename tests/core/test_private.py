"""A private name that has gone raises where it is used, and gives the versions."""

import math
import types

import numpy as np
import pytest

from revcore._base.private import Framework, is_gone

NUMPY = Framework("numpy", tested="1.0 to 1.1")


def refused(name):
    match = rf"numpy {np.__version__} lacks: .*{name}.* Install numpy 1.0 to 1.1"
    return pytest.raises(AttributeError, match=match)


def test_a_name_that_is_there_is_handed_over_as_it_is():
    assert NUMPY.found(lambda: math.sin) is NUMPY.view("math").sin is math.sin
    assert NUMPY.needs(lambda: math.sin)(abs) is abs
    assert not is_gone(math.sin)


USES = {
    "call": lambda gone: gone(1),
    "attribute": lambda gone: gone.bind,
    "item": lambda gone: gone[0],
    "items": list,
    "instance check": lambda gone: isinstance(1, gone),
    "subclass": lambda gone: types.new_class("Mode", (gone,))().__enter__(),
    "decorated": lambda gone: NUMPY.needs(lambda: gone.bind)(abs)(1),
}


@pytest.mark.parametrize("use", USES)
def test_a_stand_in_raises_at_any_use(use):
    gone = NUMPY.found(lambda: math._dropped)
    assert is_gone(gone)
    with refused("_dropped"):
        USES[use](gone)


def test_a_stand_in_for_an_exception_catches_nothing():
    gone = NUMPY.found(lambda: math._dropped)

    def handled():
        try:
            raise KeyError
        except gone:
            pass

    with pytest.raises(KeyError):
        handled()


def test_a_view_reads_flags_afresh_and_explains_at_any_depth():
    outer = types.ModuleType("outer")
    outer.inner = types.ModuleType("inner")
    view = NUMPY.view(outer)
    for outer.inner.flag in True, False:
        assert view.inner.flag is outer.inner.flag
    with refused("_dropped"):
        _ = view.inner._dropped


def test_a_view_of_a_module_that_has_gone_raises_only_when_it_is_read():
    view = NUMPY.view("numpy._dropped")
    with refused("_dropped"):
        _ = view.anything
