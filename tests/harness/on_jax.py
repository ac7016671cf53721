import contextlib
import functools
import hashlib
import os
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src import compiler, core, tree_util
from jax._src.interpreters import mlir

UNOPTIMISED = {
    "xla_backend_optimization_level": 0,
    "xla_llvm_disable_expensive_passes": True,
    "xla_llvm_enable_alias_scope_metadata": False,
    "xla_llvm_enable_invariant_load_metadata": False,
    "xla_llvm_enable_noalias_metadata": False,
}
"""Slow machine code that is quick to make. The buffers are laid out before it."""
OPTIMISED = {"xla_backend_optimization_level": 3}
"""XLA's default, said aloud so that `hurried` leaves the program alone."""
# The options of a program that names none. `hurried` sets them.
_unless_named = {}


def select_device(device):
    jax.config.update("jax_num_cpu_devices", 4)  # For the sharding tests.
    if device == "cpu":
        jax.config.update("jax_platforms", "cpu")
        # Compiling in parts is more work in all, and the suite runs a process per core.
        flags = os.environ.get("XLA_FLAGS", "")
        os.environ["XLA_FLAGS"] = f"--xla_cpu_parallel_codegen_split_count=1 {flags}"
        return
    # Or the first process would take three quarters of the card.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if jax.default_backend() != device:
        raise pytest.UsageError(f"JAX has no {device} device here.")


def let_nnx_import():
    """Give Flax 0.12.12 a name that JAX 0.12.2 has dropped, since many tests import NNX.

    The `flax` extra keeps users off that pair, and `newest(flax)` needs none of this.
    """

    class Registry:
        def __contains__(self, kind):
            return tree_util.default_registry.is_node(kind)

    vars(tree_util).setdefault("_registry", Registry())


def share_checks():
    """Have JAX's own checks look at each jaxpr and each simple equation only once.

    It would check one again with each jaxpr around it, for two fifths of the suite's time.
    """
    check, checked = core._check_jaxpr, weakref.WeakSet()

    def once(context, jaxpr):
        if jaxpr not in checked:
            check(context, jaxpr)
            checked.add(jaxpr)

    @functools.cache
    def simple(primitive, types, params, *_):
        return check_equation(primitive, types, dict(params))

    def remembered(primitive, types, params):
        if any(core.jaxprs_in_params(params)) or not _is_plain(tuple(params.values())):
            return check_equation(primitive, types, params)
        context = jax.config.jax_enable_x64, jax.sharding.get_abstract_mesh()
        return simple(primitive, tuple(types), tuple(params.items()), *context)

    check_equation = core.check_eqn
    core._check_jaxpr, core.check_eqn = once, remembered


def set_checks(on):
    jax.config.update("jax_enable_checks", on)


def share_compilations():
    """Compile a program that several tests make only once, and a lone operation quickly."""
    compile_and_load, recent = compiler.backend_compile_and_load, {}
    # Only a profiler reads the stack that JAX would copy into each operation.
    jax.config.update("jax_traceback_in_locations_limit", 0)

    # Making a context takes longer than lowering a small program in it.
    mlir.make_ir_context = functools.cache(mlir.make_ir_context)

    def shared(backend, module, devices, options, host_callbacks=()):
        text = module.operation.get_asm()
        if not options.env_option_overrides:
            own = quick_compile() if text.count("\n") < 12 else _unless_named
            options.env_option_overrides = list(own.items())
        arguments = backend, module, devices, options, host_callbacks
        if host_callbacks:
            return compile_and_load(*arguments)
        key = (
            hashlib.sha256(text.encode() + options.SerializeAsString()).digest(),
            devices,
        )
        recent[key] = recent.pop(key, None) or compile_and_load(*arguments)
        if len(recent) > 1000:
            del recent[next(iter(recent))]
        return recent[key]

    compiler.backend_compile_and_load = shared


def hurried(monkeypatch):
    """Compile quickly in this test, unless a program names its own options.

    The buffers are those that users get, but for the few bytes of a scatter's loop.
    """
    monkeypatch.setitem(globals(), "_unless_named", quick_compile())


def _is_plain(x):
    if isinstance(x, tuple):
        return all(map(_is_plain, x))
    return x is None or isinstance(x, int | str | np.dtype)


def allocations():
    return jax.devices()[0].memory_stats()["num_allocs"]


def quick_compile():
    """Compiling is most of this suite's time, and these options cut it to a quarter."""
    if jax.default_backend() != "cpu":
        return {}
    if jax.__version_info__ < (0, 11):
        return UNOPTIMISED | {"xla_cpu_use_fusion_emitters": False}
    return UNOPTIMISED


class Harness:
    """JAX as users have it: 32-bit, until a test asks for a float64 array."""

    name = "jax"
    xp = jnp

    def __enter__(self):
        return self

    def __exit__(self, *_):
        jax.config.update("jax_enable_x64", False)

    def arrays(self, tree, dtype="float64"):
        if dtype == "float64":
            jax.config.update("jax_enable_x64", True)

        def convert(x):
            x = np.asarray(x)
            pair = "complex128" if dtype == "float64" else "complex64"
            return jnp.asarray(x, {"f": dtype, "c": pair}.get(x.dtype.kind))

        return jax.tree.map(convert, tree)

    def register(self, cls):
        jax.tree_util.register_dataclass(cls)

    def trainable(self, tree):
        return tree

    def numpy(self, tree):
        return jax.tree.map(
            lambda x: np.array(x, "float32" if x.dtype == jnp.bfloat16 else None), tree
        )

    def gradients(self, loss, *args, optimised=False):
        gradient = jax.grad(lambda args: loss(*args))
        options = OPTIMISED if optimised else quick_compile()
        return self.numpy(jax.jit(gradient, compiler_options=options)(args))

    def grad(self, fn):
        return jax.grad(fn)

    def peak(self, loss, weights, state):
        options = _unless_named or (
            UNOPTIMISED if jax.default_backend() == "cpu" else {}
        )
        compiled = jax.jit(jax.grad(loss)).lower(weights, state).compile(options)
        return compiled.memory_analysis().temp_size_in_bytes

    def spy(self, fn, log):
        def spied(x, *rest):
            jax.debug.callback(lambda x: log.append(self.numpy(x)), x, ordered=True)
            return fn(x, *rest)

        return spied

    def from_host(self, fn, x):
        like = jax.ShapeDtypeStruct((), x.dtype)
        anchor = jax.lax.stop_gradient(x).sum()
        return jax.pure_callback(lambda _: np.asarray(fn(), x.dtype), like, anchor)

    @contextlib.contextmanager
    def raises_drift(self, match):
        """Under `jit` the error arrives inside JAX's own."""
        from revcore import ReconstructionError

        errors = (ReconstructionError, jax.errors.JaxRuntimeError, ValueError)
        with pytest.raises(errors, match=match) as caught:
            yield caught
        assert "ReconstructionError" in caught.exconly()
