"""Making a primitive, and entering its rules in JAX's tables."""

from typing import Any

from revcore._base.private import GoneError
from revcore._base.types import Function

from .names import JAX, ad, batching, core, mlir, partial_eval


def define(
    name: str,
    impl: Function,
    abstract_eval: Function,
    *,
    lowering: Function | None = None,
    multiple_results: bool = False,
    cacheable: bool = True,
    jvp: Function | None = None,
    transpose: Function | None = None,
    batch: Function | None = None,
    split: Function | None = None,
) -> Any:
    """A primitive with these rules. With no `lowering`, it is lowered as `impl` is.

    If a table has gone, this is a stand-in that raises when it is bound. If only the table
    of `vmap` has, the primitive works elsewhere, and JAX's refusal gives the versions.
    """
    try:
        batchers = batching.fancy_primitive_batchers
    except GoneError as error:
        name, batch = f"{name} ({error})", None

    def registered() -> Any:
        primitive = core.Primitive(name)
        primitive.multiple_results = multiple_results
        primitive.def_impl(impl)
        primitive.def_abstract_eval(abstract_eval)
        rule = lowering or mlir.lower_fun(impl, multiple_results=multiple_results)
        mlir.register_lowering(primitive, rule, cacheable=cacheable)
        if jvp:
            ad.primitive_jvps[primitive] = jvp
        if transpose:
            ad.primitive_transposes[primitive] = transpose
        if batch:
            batchers[primitive] = batch
        if split:
            partial_eval.custom_partial_eval_rules[primitive] = split
        return primitive

    return JAX.found(registered)
