"""JAX's transformations, nested in any order, give what they give for the plain loop."""

import itertools
import re
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback

import revcore as rc
from tests.conformance.models import (
    ALTERNATE,
    REPEAT,
    mlp,
    normal,
    plain_couplings,
    score,
)
from tests.harness import ROUNDING, assert_close
from tests.harness.on_jax import quick_compile

quick_jit = partial(jax.jit, compiler_options=quick_compile())


def noisy(w, key, ids, x):
    keep = jax.random.bernoulli(key, 0.8, x.shape)
    return jnp.tanh(x[..., ids] * w) * keep


def model(run):
    """Closes over a traced key and traced integers, and returns what it takes."""

    def f(w, key, ids):
        def pair(i):
            return [
                partial(noisy, w * (i + 1), jax.random.fold_in(key, 2 * i + j), ids)
                for j in (0, 1)
            ]

        a, b = run(pair, (jnp.cos(w), w))
        return a * jnp.sin(b)

    return f


def reversed_(pair, state):
    repeat = rc.Repeat(lambda i: rc.alternate(pair(i)), jnp.arange(1, 3))
    return rc.forward([rc.alternate(pair(0)), repeat], state)


def plain(pair, state):
    return plain_couplings([f for i in range(3) for f in pair(i)], state)


def batched(f):
    def g(w, key, ids):
        keys, orders = jax.random.split(key), jnp.stack([ids, ids[::-1]])
        return jax.vmap(f)(jnp.stack([w, 0.5 * w]), keys, orders).mean(0)

    return g


def scanned(f):
    def g(w, key, ids):
        xs = jax.random.split(key), jnp.stack([ids, ids[::-1]])
        return jax.lax.scan(lambda w, x: (0.5 * f(w, *x) + w, None), w, xs)[0]

    return g


TRANSFORMS = {
    "jit": jax.jit,
    "grad": lambda f: jax.grad(lambda *args: f(*args).sum()),
    "vmap": batched,
    "scan": scanned,
    "remat": jax.checkpoint,
}
NESTINGS = [
    *itertools.permutations(["jit", "grad", "vmap", "scan"]),
    ("grad", "remat"),
    ("grad", "grad"),
    ("grad", "jit", "grad"),
    ("grad", "scan", "grad"),
]


# In these four, each transform is directly around each other one.
USUAL = [
    ("jit", "grad", "scan", "vmap"),
    ("grad", "vmap", "jit", "scan"),
    ("vmap", "scan", "grad", "jit"),
    ("scan", "jit", "vmap", "grad"),
]


@pytest.mark.slow
@pytest.mark.parametrize(
    "nesting",
    [
        own
        if own in USUAL or len(own) < 4
        else pytest.param(own, marks=pytest.mark.exhaustive)
        for own in NESTINGS
    ],
    ids="-".join,
)
def test_nestings(on_jax, nesting):
    w, ids = on_jax.arrays((normal(0, 4)[0], np.array([2, 0, 3, 1])))
    results = []
    for run in (reversed_, plain):
        f = model(run)
        for name in reversed(nesting):
            f = TRANSFORMS[name](f)
        results.append(quick_jit(f)(w, jax.random.key(0), ids))
    # Second derivatives of products of six factors lose a digit.
    assert_close(*on_jax.numpy(results), 1e-11)


@pytest.mark.slow
@pytest.mark.parametrize("outer", [lambda f: f, jax.jit], ids=["eager", "grad of jit"])
def test_without_an_outer_jit(on_jax, outer):
    w, ids = on_jax.arrays((normal(0, 4)[0], np.array([2, 0, 3, 1])))
    got, want = (
        TRANSFORMS["grad"](outer(model(run)))(w, jax.random.key(0), ids)
        for run in (reversed_, plain)
    )
    assert_close(*on_jax.numpy((got, want)), ROUNDING["float64"])


@pytest.mark.slow
@pytest.mark.parametrize("exact", [True, False])
def test_hessians_forward_over_reverse(on_jax, exact):
    (w, (a, b)), loss = REPEAT.inputs(on_jax), REPEAT.loss(jnp, exact=exact)
    got, want = (
        quick_jit(jax.hessian(lambda x, f=f: f(w, (x, b[0, 0]))))(a[0, 0])
        for f in (loss, REPEAT.plain_loss(jnp))
    )
    assert_close(*on_jax.numpy((got, want)), 1e-11)


def test_forward_mode_works_under_store(on_jax):
    inputs = REPEAT.inputs(on_jax)
    got, want = (
        quick_jit(partial(jax.jvp, f))(inputs, inputs)
        for f in (REPEAT.loss(jnp, memory=rc.Store()), REPEAT.plain_loss(jnp))
    )
    assert_close(*on_jax.numpy((got, want)), ROUNDING["float64"])


def test_a_function_whose_captured_weights_changed_is_traced_anew():
    box, x = [1.0], jnp.ones(2)

    def branch(x):
        return box[0] * x

    for box[0] in (jnp.float32(2), jnp.float32(5)):
        assert rc.forward(rc.alternate([branch]), (x, x))[0][0] == 1 + box[0]


def test_what_is_not_differentiated_need_not_be_differentiable(on_jax):
    (w, state), scale = ALTERNATE.inputs(on_jax), jnp.float64(3)

    def loss(run, w):
        def branch(x):
            return mlp(jnp, w, x) * jax.pure_callback(np.sqrt, scale, scale)

        return score(jnp, run([branch] * 2, state))

    def run(fs, state):
        return rc.forward(rc.Repeat(lambda _: rc.alternate(fs), length=1), state)

    got, want = (
        on_jax.gradients(partial(loss, f), w[0]) for f in (run, plain_couplings)
    )
    assert_close(got, want, ROUNDING["float64"])


def test_an_output_that_vmap_does_not_batch_is_counted_once(on_jax):
    w, xs = on_jax.arrays((0.5, normal(0, (4, 2))[0]))

    def example(w, x):
        ones = jnp.ones(2)
        steps = [
            rc.Coupling(lambda b: (w * b, w * w), update=0, reads=[1], has_aux=True),
            rc.Coupling(lambda a: w * a, update=2, reads=[0]),
        ]
        (a, _, c), _, (aux,) = rc.run(steps, (ones, ones, x))
        return a.sum() + c.sum() + aux

    (got,) = on_jax.gradients(lambda w: jax.vmap(example, (None, 0))(w, xs).sum(), w)
    assert got == 4 * (2 + 2 * (1 + 2 * 0.5) + 2 * 0.5)


def test_no_tracer_leaks(on_jax):
    with jax.check_tracer_leaks():
        jaxpr = jax.make_jaxpr(jax.grad(REPEAT.loss(jnp)))(*REPEAT.inputs(on_jax))
    assert "scan" in str(jaxpr)


def test_the_program_does_not_grow_with_the_length_of_a_repeat():
    def size(length):
        xs = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((length, *x.shape[1:]), "float32"),
            REPEAT.weights,
        )
        text = jax.jit(jax.grad(REPEAT.loss(jnp))).lower(xs, REPEAT.state).as_text()
        # A newer JAX passes a large constant as an argument.
        return text.count("\n") - text.count("stablehlo.constant")

    assert size(10_000) == size(10)


@pytest.mark.slow
def test_a_list_longer_than_the_recursion_limit():
    steps, limit = rc.alternate([jnp.sin] * 250), sys.getrecursionlimit()
    sys.setrecursionlimit(len(steps))
    try:
        shapes = jax.eval_shape(
            jax.grad(lambda x: rc.forward(steps, (x, x))[0].sum()), jnp.ones(2)
        )
    finally:
        sys.setrecursionlimit(limit)
    assert shapes.shape == (2,)


def test_numpy_randomness_is_traced_once_and_so_is_right(on_jax):
    def loss(run, w, state):
        rng = np.random.default_rng(0)
        return score(
            jnp, run([lambda x, w=w: mlp(jnp, w, x) * rng.random(6) for w in w], state)
        )

    runs = lambda fs, state: rc.forward(rc.alternate(fs), state), plain_couplings
    got, want = (
        on_jax.gradients(partial(loss, run), *ALTERNATE.inputs(on_jax)) for run in runs
    )
    assert_close(got, want, ROUNDING["float64"])


@pytest.mark.slow
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_randomness_from_the_host_raises(on_jax, transform):
    rng, x = np.random.default_rng(0), jnp.ones(4)

    def branch(x):
        return jnp.sin(x) * io_callback(
            lambda: rng.random(4, "float32"), jax.ShapeDtypeStruct((4,), "float32")
        )

    gradient = transform(
        jax.grad(lambda x: rc.forward(rc.alternate([jnp.cos, branch]), (x, x))[1].sum())
    )
    with on_jax.raises_drift(r"Step 1 \(branch\)") as caught:
        gradient(x).block_until_ready()
    assert (caught.type is rc.ReconstructionError) == (transform is not jax.jit)


def unsteady_below_zero():
    """A step whose replay differs from its forward only for a negative input."""
    calls = itertools.count(1)

    def step(x):
        like = jax.ShapeDtypeStruct((), x.dtype)
        gain = jax.pure_callback(
            lambda _: np.float32(next(calls)), like, 0.0, vmap_method="sequential"
        )
        return x * x * jnp.where(x < 0, gain, 1)

    return rc.Bijection(step, jnp.sqrt)


def test_one_example_at_fault_raises_through_one_callback(on_jax):
    def loss(xs):
        return jax.vmap(lambda x: rc.forward(unsteady_below_zero(), x))(xs).sum()

    gradient, xs = jax.jit(jax.grad(loss)), jnp.ones((50, 2))
    own = 2  # The step's, in its forward and its replay.
    assert len(re.findall(r"@\w*callback", gradient.lower(xs).as_text())) == 1 + own
    assert (gradient(xs) == 2).all()
    with on_jax.raises_drift("Step 0"):
        gradient(xs.at[17].set(-1)).block_until_ready()


def test_a_mutable_array_is_refused():
    counter, x = jax.new_ref(jnp.zeros(2)), jnp.ones(2)
    with pytest.raises(TypeError, match=r"Step 0.*jax.Ref"):
        rc.forward(rc.alternate([lambda x: x + counter[...]]), (x, x))


def test_a_repeat_must_keep_its_shapes():
    shrink = rc.Repeat(lambda _: rc.Layer(lambda x: x[1:]), length=2)
    with pytest.raises(ValueError, match=r"Step 0.*takes.*\(4,\).*gives.*\(3,\)"):
        rc.forward(shrink, jnp.ones(4))


def test_a_stream_that_does_not_fit_a_chosen_grid_warns_under_jit():
    run = jax.jit(lambda x: rc.forward(rc.alternate([jnp.sin]), (x, x), exact=2.0**-32))
    with pytest.warns(RuntimeWarning, match="too little for a grid"):
        jax.block_until_ready((run(jnp.full(2, 1e-9)), jax.effects_barrier()))


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("on_drift", ["nan", "ignore"])
def test_export_for_accelerators(on_jax, platform, on_drift):
    gradient = jax.jit(jax.grad(REPEAT.loss(jnp, memory=rc.Reverse(on_drift=on_drift))))
    text = jax.export.export(gradient, platforms=[platform])(
        *REPEAT.inputs(on_jax, "float32")
    ).mlir_module()
    assert "optimization_barrier" in text
    assert "f32>" in text
    assert "f64>" not in text
    # Not the bare word: the text's source locations hold other tests' names.
    assert not re.search(r"@\w*callback", text)


def layer_norm(x):
    return (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True) + 1e-5)


@jax.jit
def feed_forward(w, x):
    return jax.nn.gelu((layer_norm(x) * (1 + w[1][0])) @ w[0] + w[0][0]) @ w[1]


def attention(w, x):
    q, k, v, _ = jnp.split(layer_norm(x) @ w[0], 4, -1)
    return jax.nn.softmax(q @ k.mT / 8) @ v


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_xla_gives_a_transformers_replay_the_same_bits(on_jax, dtype):
    """With no spy in the branch, which would itself change how XLA fuses it."""
    w, x = on_jax.arrays(
        (
            normal(0, (6, 64, 256), (6, 256, 64), scale=1 / 16),
            normal(1, (4, 32, 64))[0],
        ),
        dtype,
    )

    def loss(w):
        steps = rc.Repeat(
            lambda w: rc.alternate([partial(attention, w), partial(feed_forward, w)]), w
        )
        return score(
            jnp,
            rc.forward(steps, (x, x), memory=rc.Reverse(tolerance=0, on_drift="nan")),
        )

    assert all(
        np.isfinite(g).all() for g in on_jax.gradients(loss, w, optimised=True)[0]
    )


def test_the_default_guard_leaves_the_dispatch_to_jaxs_cpp(on_jax):
    wrong = unsteady_below_zero()
    gradient = jax.jit(jax.grad(lambda x: rc.forward(wrong, x).sum()))
    good, bad, calls = jnp.ones(3), -jnp.ones(3), []
    gradient(good)
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame))
    try:
        gradient(good)
    finally:
        sys.setprofile(None)
    assert not [frame for frame in calls if "pjit" in frame.f_code.co_filename]
    with on_jax.raises_drift("Step 0"):
        gradient(bad).block_until_ready()
