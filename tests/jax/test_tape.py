"""Tapes on JAX: transformations, memory spaces, sharding and modules."""

import gc
import time
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import revcore as rc
from tests.conformance.models import normal
from tests.harness import ROUNDING, assert_close
from tests.harness.stores import files

ACTIVATION = (8, 5)


@pytest.fixture(params=["host", "folder"])
def offload(request, tmp_path):
    return tmp_path if request.param == "folder" else "host"


def loss(w, x):
    return jnp.sum(jnp.sin(jnp.sin(x @ w) @ w))


def by_hand(w, x):
    w, x = np.asarray(w), np.asarray(x)
    outer = np.cos(np.sin(x @ w) @ w)
    inner = outer @ w.T * np.cos(x @ w)
    return np.sin(x @ w).T @ outer + x.T @ inner, inner @ w.T


def inputs():
    return [jnp.asarray(x, "float32") for x in normal(0, (5, 5), ACTIVATION, scale=0.5)]


def assert_right(got, want):
    assert_close(jax.tree.map(np.asarray, got), want, ROUNDING["float32"])


def activations(kind):
    return sum(
        x.shape == ACTIVATION and x.sharding.memory_kind == kind
        for x in jax.live_arrays()
    )


@pytest.mark.slow
@pytest.mark.parametrize("fn", [loss, jax.jit(loss)], ids=["eager", "jitted"])
def test_residuals_leave_the_device(fn, offload):
    gc.collect()
    args = inputs()
    device, host = activations("device"), activations("pinned_host")
    with rc.record(fn, *args) as tape:
        assert activations("device") - device == 3
        assert tape.nbytes == 3 * args[1].nbytes
    tape = rc.record(fn, *args, offload=offload)
    assert activations("device") == device
    assert activations("pinned_host") - host == (3 if offload == "host" else 0)
    assert_right(tape.backward(), by_hand(*args))
    for _ in range(100):  # JAX lets go of a buffer in its own time, at a collection.
        gc.collect(0)
        if activations("pinned_host") > host:
            time.sleep(0.1)
    assert activations("pinned_host") == host


def sent_to_host(fn, *args):
    equations = jax.make_jaxpr(fn)(*args).eqns
    types = [
        v.aval for e in equations if e.primitive.name == "device_put" for v in e.outvars
    ]
    return [t.shape for t in types if t.memory_space == jax.memory.Space.Host]


def test_under_jit_activations_go_to_the_host_and_weights_do_not():
    def passed(w, x):
        return rc.record(loss, w, x, offload="host").backward()

    def closed_over(w, x):
        return rc.record(partial(loss, w), x, offload="host").backward()

    args = inputs()
    assert sent_to_host(passed, *args) == [ACTIVATION] * 3
    assert sent_to_host(closed_over, *args) == [ACTIVATION] * 2
    assert_right(jax.jit(passed)(*args), by_hand(*args))
    assert_right(jax.jit(closed_over)(*args), by_hand(*args)[1:])


def test_a_tape_can_be_mapped_and_differentiated():
    def slope(x):
        return rc.record(lambda x: jnp.sin(2 * x).sum(), x, offload="host").backward()[
            0
        ]

    _, x = inputs()
    curvature = jax.jit(jax.vmap(jax.grad(lambda x: slope(x).sum())))(x)
    assert_right(curvature, -4 * np.sin(2 * np.asarray(x)))


def test_a_folder_is_refused_under_a_transformation(tmp_path):
    w, x = inputs()
    for transformed in (
        jax.jit(lambda x: rc.record(loss, w, x, offload=tmp_path).output),
        jax.grad(lambda w: rc.record(partial(loss, w), x, offload=tmp_path).output),
    ):
        with pytest.raises(ValueError, match="cannot be a folder under `jit`"):
            transformed(w)
    assert not files(tmp_path)


def test_a_donated_weight_is_named(offload):
    w, x = inputs()
    tape = rc.record(loss, w, x, offload=offload)
    jax.jit(jnp.negative, donate_argnums=0)(w)
    with pytest.raises(RuntimeError, match=r"\(5, 5\).* donated or deleted"):
        tape.backward()


def test_numpy_arrays_that_change_give_no_wrong_gradient():
    w, x = inputs()
    mutable = np.array(w)
    passed, closed_over = (
        rc.record(loss, mutable, x),
        rc.record(partial(loss, mutable), x),
    )
    mutable += 1
    assert_right(passed.backward(), by_hand(w, x))
    with pytest.raises(RuntimeError, match="modified in place"):
        closed_over.backward()


def test_sharded_and_uncommitted_residuals_come_back_as_they_were(offload):
    def fn(w, x):
        return loss(jnp.sin(w), x)

    w, x = inputs()
    sharding = NamedSharding(Mesh(np.array(jax.devices()), "d"), PartitionSpec("d"))
    of_w, of_x = rc.record(
        fn, w, jax.device_put(x, sharding), offload=offload
    ).backward()
    assert of_x.sharding.is_equivalent_to(sharding, 2)
    want = by_hand(jnp.sin(w), x)
    assert_right((of_w, of_x), (want[0] * np.cos(np.asarray(w)), want[1]))


@pytest.mark.slow
def test_keys_masks_and_python_control_flow(offload):
    def fn(x, key):
        noisy = jax.checkpoint(
            lambda x, key: x * jax.random.bernoulli(key, 0.5, x.shape)
        )
        return jnp.where(x > 0, noisy(x, key), 0).sum() if x[0, 0] > -9 else 0

    (_, x), key = inputs(), jax.random.key(0)
    of_x, of_key = rc.record(fn, x, key, offload=offload).backward()
    assert of_key is None
    np.testing.assert_array_equal(
        of_x, (x > 0) & jax.random.bernoulli(key, 0.5, x.shape)
    )


@pytest.mark.slow
def test_an_equinox_module_with_leaves_that_are_no_arrays(offload):
    def fn(model, x):
        return model(x).sum()

    model, x = eqx.nn.MLP(5, 5, 5, 1, key=jax.random.key(0)), inputs()[1][0]
    got, _ = rc.record(fn, model, x, offload=offload).backward()
    assert eqx.tree_equal(got, eqx.filter_grad(fn)(model, x))


class Stateful(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.norm, self.drop = nnx.BatchNorm(5, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return jnp.sin(self.drop(self.norm(x))).sum()


@pytest.mark.slow
@pytest.mark.parametrize("passed", [True, False], ids=["as an argument", "as fn"])
def test_an_nnx_module_keeps_its_statistics_and_draws_afresh(passed, tmp_path):
    model, twin, (_, x) = Stateful(), Stateful(), inputs()
    for _ in range(2):
        want = nnx.grad(Stateful.__call__, argnums=(0, 1))(twin, x)
        args = (Stateful.__call__, model) if passed else (model,)
        *got, of_x = rc.record(*args, x, offload=tmp_path).backward()
        assert_right(of_x, np.asarray(want[1]))
        if passed:
            assert_right(got[0].norm.scale[...], np.asarray(want[0].norm.scale[...]))
    assert_right(model.norm.mean[...], np.asarray(twin.norm.mean[...]))
    assert model.drop.rngs.count[...] == 2


def test_a_weakly_typed_residual_comes_back_weak(offload):
    def leak(x):
        slopes = jnp.where(x > 0, 1.0, 0.5)
        return x * slopes, slopes

    x = jnp.array([-1, 1], "bfloat16")
    tape = rc.record(rc.Rule(leak, lambda s, g, needs: g * s), x, offload=offload)
    (got,) = tape.backward(x)
    assert (got.dtype, got.tolist()) == (x.dtype, [-0.5, 1])
