"""Limits that the manual lists, each as the test that passes once it is lifted."""

import jax
import jax.numpy as jnp
import numpy as np

import revcore as rc
from tests.harness import gap

X = np.linspace(0.0, 1.0, 4, dtype="float32")


@gap("A custom_vjp has no forward mode", TypeError)
def test_forward_mode_through_a_rule():
    square = rc.Rule(lambda x: (x * x, x), lambda x, g, needs: (2 * x * g,))
    np.testing.assert_allclose(jax.jacfwd(square)(jnp.asarray(X)), np.diag(2 * X))


@gap("Raising needs a host callback", NotImplementedError)
def test_export_of_a_rearrangement_with_the_default_guard():
    swap = rc.Rearrange(lambda s: s[::-1], lambda s: s[::-1])
    steps = [rc.Coupling(jnp.sin, update=0), swap]
    gradient = jax.jit(jax.grad(lambda x: rc.forward(steps, (x, x))[1].sum()))
    exported = jax.export.export(gradient)(X)
    np.testing.assert_allclose(exported.call(X), 1 + np.cos(X), rtol=1e-6)


@gap("JAX makes a zero tangent on the device, beside a slot on the host", ValueError)
def test_a_second_derivative_through_a_loop_with_offloaded_checkpoints():
    def loss(ws):
        loop = rc.Repeat(lambda w: rc.Layer(lambda x: w * x), ws)
        return rc.forward(loop, jnp.ones(1), memory=rc.Checkpoint(offload="host"))[0]

    np.testing.assert_allclose(jax.hessian(loss)(jnp.ones(4)), 1 - np.eye(4))


@gap("A while_loop's forward has no reverse mode", ValueError)
def test_reverse_mode_twice_through_a_while_loop():
    def power(x):
        return rc.while_loop(lambda y: y < 5, lambda y: y * x, x, max_steps=9)

    assert jax.grad(jax.grad(power))(2.0) == 12


@gap(
    "JAX takes all that a custom_jvp's scan carries for linear",
    when=jax.__version_info__ >= (0, 12),
)
def test_the_transpose_of_a_linear_loop_with_a_clock():
    def last(v):
        def step(carry, _):
            t, c = carry
            return (t + 1, t * c), None

        return rc.scan(step, (jnp.float32(1), v), length=7)[0][1]

    assert jax.linear_transpose(last, 1.0)(1.0) == (5040,)
