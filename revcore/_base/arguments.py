"""Checks of the arguments that users pass."""

import operator
from typing import Any


def require_callable(owner: str, **arguments: object) -> None:
    """Refuse an argument of `owner` that cannot be called."""
    for name, argument in arguments.items():
        if not callable(argument):
            raise TypeError(
                f"{owner}: `{name}` must be callable, but got "
                f"{type(argument).__name__}. Pass the function or module itself, "
                "not the result of calling it."
            )


def natural(owner: str, name: str, value: Any, least: int = 0) -> int:
    """`value` as an `int`, if it is a whole number of at least `least`."""
    wanted = (
        f"{owner}: `{name}` takes whole numbers from {least} up, but got {value!r}."
    )
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(wanted)
    if value < least:
        raise ValueError(wanted)
    return operator.index(value)
