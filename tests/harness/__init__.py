"""One interface to each framework, so that a law is written once. No revcore code here.

Its module has `select_device(name)`, which leaves the framework's settings as users have
them, and `allocations()`, a count that rises with each array made on that device.

A harness has:

- `name`, and `xp`, the array API namespace;
- `arrays(tree, dtype)`, which puts NumPy data on the device, floats as `dtype`, and
  complex numbers with such parts;
- `register(cls)`, which makes a dataclass a pytree;
- `numpy(tree)`, the way back, and `trainable(tree)`, which on Torch requires grad;
- `gradients(loss, *args)`, a NumPy tree for each argument. JAX compiles it quickly,
  unless `optimised=True` asks for the code that users get;
- `grad(fn)`, differentiable, for a scalar function of one array;
- `peak(loss, weights, state)`, the bytes of a forward and backward, less the weights
  and their gradients;
- `spy(fn, log)`, which appends `fn`'s first argument to `log` whenever it is computed;
- `from_host(fn, x)`, the number that `fn()` gives each time `x` is computed;
- `raises_drift(match)`, which expects the guard's error as that backend delivers it.
"""

import numpy as np
import optree
import pytest

# Relative error that rounding alone explains, for the small models of this suite: a few
# hundred operations, each good to one unit in the last place.
ROUNDING = {"float64": 1e-12, "float32": 1e-5}


def relative_error(got, want):
    """The worst leaf's error, as a fraction of that leaf's norm."""
    got, structure = optree.tree_flatten(got)
    want, wanted_structure = optree.tree_flatten(want)
    assert structure == wanted_structure
    assert got, "nothing to compare"
    errors = []
    for a, b in zip(map(np.asarray, got), map(np.asarray, want), strict=True):
        assert a.shape == b.shape
        a, b = (x.astype(np.result_type(x, "float64")) for x in (a, b))
        errors.append(np.linalg.norm(a - b) / (np.linalg.norm(b) or 1.0))
    return np.max(errors)  # Unlike `max`, this keeps a NaN.


def assert_close(got, want, tolerance):
    """Same structure, shapes and dtypes, and values within `tolerance`."""
    error = relative_error(got, want)
    assert error <= tolerance, f"relative error {error:.2e} exceeds {tolerance:.0e}"
    dtypes = [[np.asarray(x).dtype for x in optree.tree_leaves(t)] for t in (got, want)]
    assert dtypes[0] == dtypes[1]


def finite_difference(loss, args, direction, step=1e-6):
    """The central difference of `loss(*args)` along `direction`, in NumPy trees."""

    def at(sign):
        return float(
            loss(*optree.tree_map(lambda x, d: x + sign * step * d, args, direction))
        )

    return (at(1) - at(-1)) / (2 * step)


def gap(reason, raises=AssertionError, when=True):
    """Marks the test of a known limit, which must fail, and in this way."""
    return pytest.mark.xfail(when, reason=reason, raises=raises, strict=True)
