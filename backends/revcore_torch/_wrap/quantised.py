"""Modules that multiply by a quantised weight in a way of their own."""

import copy
from functools import partial
from typing import Any

from torch import Tensor, nn

from revcore._base.types import Function

from .. import _private
from .._lazy.mode import current_source
from .._lazy.opaque import by_rows
from .._lazy.tensor import is_plain
from .._lazy.trial import Opaque
from .setup import ProductRole


def is_quantised(module: nn.Module) -> bool:
    """Whether it has the sizes of a `Linear`, its own code, and weights that are codes."""
    sizes = [getattr(module, name, None) for name in ("in_features", "out_features")]
    if not all(type(size) is int for size in sizes) or _private.children(module):
        return False
    is_coded = any(
        not (is_plain(x) and x.is_floating_point() and x.element_size() > 1)
        for x in _tensors(module)
    )
    return is_coded and type(module).forward is not nn.Linear.forward


def call_product(role: ProductRole, module: Any, own: Function, x: Any) -> Any:
    """`own(module, x)`. Tiles call a twin, which later changes to `module` do not reach."""
    source = current_source()
    # A hook or another `forward` may be lending it its weights for this call alone.
    is_alone = not any(_private.hook_tables(module)) and "forward" not in vars(module)
    if source is None or not is_alone or not isinstance(x, Tensor):
        return own(module, x)
    twin = object.__new__(type(module))
    for name, value in vars(module).items():
        is_container = isinstance(value, dict | list | set)
        vars(twin)[name] = copy.copy(value) if is_container else value
    shape = module.out_features, module.in_features
    product = Opaque(partial(own, twin), shape, _tensors(module), twin, role.verdicts)
    with _private.without_overrides():
        result = by_rows(source, x, product)
    return own(module, x) if result is None else result


def _tensors(module: nn.Module) -> list[Tensor]:
    tables = (*_private.tables(module), vars(module))
    return [x for table in tables for x in table.values() if isinstance(x, Tensor)]
