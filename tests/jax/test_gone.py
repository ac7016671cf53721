"""A private name that JAX or Flax has dropped disables only the feature that needs it."""

import importlib.metadata

import pytest
from flax import linen as nn

from revcore_jax import _private
from tests.harness.gone import run_without_names

pytestmark = pytest.mark.on_cpu("another process")


@pytest.mark.slow
def test_training_outlives_the_names_of_other_features():
    script = """
        import jax, jax.extend.random, jax.numpy as jnp, numpy as np
        drop("jax.extend.random.threefry2x32_p")
        drop("jax.interpreters.batching.fancy_primitive_batchers")
        import revcore as rc, revcore.jax
        from revcore_jax import _private

        def reversible(w, x):
            f = lambda x: jnp.sin(w * x)
            return jnp.multiply(*rc.forward(rc.alternate([f, f]), (x, x))).sum()

        def plain(w, x):
            a = x + jnp.sin(w * x)
            return (a * (x + jnp.sin(w * a))).sum()

        x = np.arange(3, dtype="float32")
        got, want = (jax.jit(jax.grad(run))(0.5, x) for run in (reversible, plain))
        np.testing.assert_allclose(got, want, rtol=1e-5)

        message = f"jax {jax.__version__} lacks: .*fancy_primitive_batchers.*Install jax"
        with pytest.raises(NotImplementedError, match=message):
            jax.make_jaxpr(jax.vmap(jax.grad(reversible), (0, None)))(x, x)
        with refused("threefry2x32_p"):
            _private.bits_at(jax.random.key(0), x.astype("uint32"), np.dtype("uint32"))
    """
    run_without_names("jax", script)


@pytest.mark.slow
def test_the_backend_imports_with_every_private_name_gone():
    script = """
        import jax, jax.extend, revcore as rc
        from jax.interpreters import ad, batching, mlir, partial_eval
        x = jax.numpy.ones(2)
        drop("jax._src.core.ShardingTypeError")
        extend = jax.extend.core, jax.extend.random, jax.extend.source_info_util
        for module in ad, batching, mlir, partial_eval, *extend:
            for name in [name for name in vars(module) if not name.startswith("__")]:
                delattr(module, name)
        import revcore.jax, revcore_jax._rule.lowering
        with refused(""):
            jax.grad(lambda x: rc.forward(rc.alternate([abs]), (x, x))[0].sum())(x)
    """
    run_without_names("jax", script)


def test_a_name_that_flax_has_dropped_is_reported_with_its_version(monkeypatch):
    monkeypatch.delattr(nn.module, "_context")
    message = (
        f"flax {importlib.metadata.version('flax')} lacks: .*_context.*Install flax"
    )
    with pytest.raises(AttributeError, match=message):
        _private.linen_scope()
