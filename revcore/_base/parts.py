"""The backends' modules, as attributes such as `torch_arrays`, imported at first use.

Torch's compiler follows a module's attribute, where it could not trace `importlib`.
"""

import importlib
from typing import Any

_MODULES = {"arrays": "._arrays", "engine": "", "rules": "._rule.lowering"}


def __getattr__(name: str) -> Any:
    framework, _, part = name.partition("_")
    if part not in _MODULES:
        raise AttributeError(name)
    module = importlib.import_module(f"revcore_{framework}{_MODULES[part]}")
    globals()[name] = module
    return module
