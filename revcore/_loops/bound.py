"""A loop with all its arguments but `init` bound, as `check` and `plan` take it."""

from functools import partial
from typing import Any

from .._base.state import Streams
from .._base.types import Tree
from .._program.program import Program
from .._program.spans import Strategy
from .scan import bind_scan, scan
from .while_loop import bind_while_loop, while_loop


def program_of(
    subject: Any, init: Tree, memory: Strategy | None
) -> tuple[Program, Streams] | None:
    """`None` if `subject` is no such loop. With no `memory`, it has its own."""
    if not isinstance(subject, partial) or subject.func not in (scan, while_loop):
        return None
    options: Any = (
        subject.keywords
        | {"init": init, "progress": None}
        | ({"memory": memory} if memory else {})
    )
    if subject.func is scan:
        return bind_scan(*subject.args, **options)[:2]
    return bind_while_loop(*subject.args, **options)[:2]
