"""Steps and strategies are checked when they are made, with no framework."""

import copy
import doctest
import importlib
import pickle
import pkgutil

import pytest

import revcore as rc


@pytest.mark.parametrize(
    ("make", "kind", "message"),
    [
        (
            lambda: rc.Coupling(abs, update=0, reads=[1, 0]),
            ValueError,
            r"abs.*reads stream 0.*also updates.*Take",
        ),
        (
            lambda: rc.Coupling(abs, update=-1),
            ValueError,
            "abs.*`update`.*from 0 up.*-1",
        ),
        (lambda: rc.Coupling(abs, update=1.0), TypeError, "`update`.*1.0"),
        (lambda: rc.Coupling(abs, update=True), TypeError, "`update`.*True"),
        (lambda: rc.Coupling(abs, update=0, reads=1), TypeError, r"reads=\[1\]"),
        (lambda: rc.Coupling(3, update=0), TypeError, "`branch` must be callable.*int"),
        (lambda: rc.Coupling(abs, abs, update=0), TypeError, r"alternate\(\[f, g\]\)"),
        (lambda: rc.alternate(abs), TypeError, "list of branches"),
        (lambda: rc.Rearrange(abs, None), TypeError, "`inverse` must be callable"),
        (
            lambda: rc.Bijection(abs, abs, log_det=0.0),
            TypeError,
            "`log_det` must be callable",
        ),
        (lambda: rc.Layer(None), TypeError, "`fn` must be callable"),
        (lambda: rc.Combine(abs, 1), TypeError, "`inverse` must be callable"),
        (lambda: rc.Repeat(abs), ValueError, "how many passes"),
        (lambda: rc.Repeat(abs, length=-1), ValueError, "`length`.*-1"),
        (lambda: rc.Reverse(every=0), ValueError, "`every`.*from 1 up"),
        (lambda: rc.Reverse(on_drift="warn"), ValueError, "'raise', 'nan' or 'ignore'"),
        (lambda: rc.Reverse(tolerance=-1), ValueError, "relative error"),
    ],
)
def test_refusals(make, kind, message):
    with pytest.raises(kind, match=message):
        make()


@pytest.mark.parametrize(
    "value",
    [rc.alternate([abs, abs], rc.affine), rc.Layer(abs), rc.add, rc.Reverse(every=3)],
)
def test_descriptions_are_values(value):
    assert pickle.loads(pickle.dumps(value)) == value == copy.deepcopy(value)


def test_docstring_examples_run():
    names = {m.name for m in pkgutil.walk_packages(rc.__path__, "revcore.")}
    names |= {rc.Combine.__module__, rc.HostRule.__module__}  # They have no files.
    neutral = [
        name
        for name in names
        if not name.startswith(("revcore.torch", "revcore.jax", "revcore.flax"))
    ]
    results = [doctest.testmod(importlib.import_module(name)) for name in neutral]
    assert sum(result.attempted for result in results) > 5
    assert not any(result.failed for result in results)
