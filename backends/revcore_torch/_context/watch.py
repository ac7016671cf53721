"""Seeing what a step's code reads, writes and draws.

A function mode belongs to its thread, and costs a fraction of a dispatch mode. It does not
see inside compiled or scripted code, for which `modules.py` compares copies and versions.
"""

import functools
import re
import sys
import weakref
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Generator, Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from .. import _private
from .._arrays import graph_behind, leaves_of
from .draws import drawing
from .journal import Journal, Write
from .undo import can_shield

# These gather and free weights, and must see their own writes stay.
MANAGERS = "torch.distributed.", "deepspeed.", "accelerate.", "fairscale."

_ALIASING = frozenset(
    "data __getitem__ T H float double half bfloat16 type type_as cpu cuda".split()
)
_DESCRIPTIONS = frozenset(
    """size dim numel stride element_size is_floating_point is_complex is_contiguous
    __len__ __hash__ requires_grad_ share_memory_ detach_""".split()
)
_OPERATORS = re.compile(
    "__(setitem|i(add|sub|mul|div|truediv|floordiv|mod|pow|and|or|xor|lshift|rshift))__"
)
NESTS = frozenset({list, tuple})
_LINEAR_WRITES = frozenset(
    """__setitem__ __iadd__ __isub__ add_ sub_ copy_ fill_ zero_ index_put_ index_add_
    index_copy_ scatter_ scatter_add_ data batch_norm instance_norm""".split()
)
_NORMS = "batch_norm", "instance_norm", "native_batch_norm"
_PASSING = (
    "revcore",
    "torch._ops",
    "torch.overrides",
    "torch._tensor",
    "torch.utils._device",
)


# What a function may do, other than read its arguments and make a tensor. These are bits,
# since an enumeration's own operators would take longer than a small operation.
DESCRIBES = 1
ALIASES = 2
WRITES = 4
DRAWS = 8
DIFFERENTIATES = 16
SCALARS = frozenset({int, float, bool, slice, type(None), type(...)})


@functools.lru_cache(maxsize=4096)
def kind_of(func: Any) -> int:
    name = operation_name(func)
    is_attribute = getattr(func, "__name__", "") in ("__get__", "__set__")
    overloads = _private.overloads(func, name)
    if is_attribute and func.__name__ == "__set__":
        return WRITES if name == "data" else DESCRIBES
    if name in _ALIASING or any(op.is_view for op in overloads):
        return ALIASES
    if is_attribute or name in _DESCRIPTIONS:
        return DESCRIBES
    kind = DIFFERENTIATES * (name == "backward") | WRITES * (name in _NORMS)
    is_in_place = name.endswith("_") and not name.endswith("__")
    if is_in_place or _OPERATORS.fullmatch(name) or _private.written_by(func):
        kind |= WRITES
    if _may_draw(func, name):
        kind |= DRAWS
    return kind


def operation_name(func: Any) -> str:
    """The name of a function, a method, an operator or an attribute."""
    name: str = getattr(func, "__name__", "")
    if name in ("__get__", "__set__"):
        name = getattr(func.__self__, "__name__", name)
    return name.split(".")[0]


def _may_draw(func: Any, name: str) -> bool:
    """Whether `func` may draw. A Python function is judged by the names that it uses."""
    for own in (name, *getattr(getattr(func, "__code__", None), "co_names", ())):
        for op in _private.overloads(func if own is name else None, own):
            is_foreign = op.namespace not in _private.OWN_NAMESPACES
            if is_foreign or torch.Tag.nondeterministic_seeded in op.tags:
                return True
    return False


class Watch(TorchFunctionMode):
    """Watches one step. With no journal, it only stands where a forward's watch did.

    Args:
        own: The step's own tensors, which it is free to write.
        readers: Give the default generators' states.
        is_shared: Whether another thread may be using the CPU's generator.

    Attributes:
        read: The ids of what the step has read, and `written` the older tensors by theirs.
        generators: The generators that it has named, each with its state before that.
        has_drawn: Whether it has moved a default generator, if only for a while.
        drew_under: The saved-tensor hooks under which it may have drawn.
        leaves: The leaves to whose `.grad` a `backward` of its own has added.
        sees_all: False if the step is known to run compiled or scripted code.
    """

    has_drawn = False
    sees_all = True
    drew_under: frozenset[Any] = frozenset()
    leaves: Sequence[weakref.ref[Tensor]] = ()

    def __init__(
        self,
        journal: Journal | None = None,
        own: Sequence[Tensor] = (),
        readers: Sequence[Any] = (),
        is_shared: bool = False,
    ) -> None:
        self.journal = journal
        self.read: set[int] = set()
        self.written: dict[int, Tensor] = {}
        self.generators: dict[int, tuple[Generator, Tensor]] = {}
        self._made = set(map(id, own))
        self._aliases: dict[int, tuple[Tensor, Tensor]] = {}
        self._readers = readers
        self._is_shared = is_shared
        self._start = _private.next_node_number()

    @_private.never_traced
    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if is_dynamo_compiling() or self.journal is None:
            return func(*args, **(kwargs or {}))
        kind = kind_of(func)
        if kwargs or (kind and (kind != ALIASES or id(args[0]) not in self._made)):
            return self._closely(func, kind, args, kwargs or {})
        result = func(*args)
        self.read.update(map(id, args))
        for x in args:
            if type(x) in NESTS:
                self.read.update(map(id, x))
        if not args or result is not args[0]:
            self._made.add(id(result))
        return result

    def own(self, tensors: Sequence[Tensor]) -> None:
        """Count `tensors` among the step's own."""
        self._made.update(map(id, tensors))
        self.read.difference_update(map(id, tensors))

    def has_read(self, x: Tensor) -> bool:
        return id(x) in self.read

    def note_unseen(self, x: Tensor, old: Tensor | None) -> None:
        """The step has written `x` behind its back."""
        assert self.journal is not None
        history = self.journal.history_of(x)
        step = self.journal.step
        self.written[id(x)] = x
        history.steps.add(step)
        history.writes += [] if old is None else [Write(step, old)]

    def close(self) -> None:
        """End the step."""
        for key, (_, root) in self._aliases.items():
            if key in self.read:
                self.read.add(id(root))
        for key, x in self.written.items():
            if x.numel() == 1:  # As the bound of a slice, it is read unseen.
                self.read.add(key)
        assert self.journal is not None
        self.journal.end_step(self.read, self.written.values())
        self.journal = None
        self._aliases.clear()

    def _closely(self, func: Any, kind: int, args: Any, kwargs: dict[str, Any]) -> Any:
        if kind == DESCRIBES:
            return func(*args, **kwargs)
        given = [*args, *kwargs.values()]
        if not NESTS.isdisjoint(map(type, given)):
            given = list(_flat(given))
        if kind & WRITES or not _WRITING_KEYWORDS.isdisjoint(kwargs):
            for x in _targets(func, args, kwargs):
                self._before_write(x, func, args)
                if _needs_no_old_values(func, given, kwargs):
                    given.pop(list(map(id, given)).index(id(x)))
        if kind & DIFFERENTIATES:
            roots = [x for x in _flat(args[:1]) if isinstance(x, Tensor)]
            self.leaves = [
                *self.leaves,
                *map(weakref.ref, leaves_of(graph_behind(roots))),
            ]
        if kind & DRAWS:
            result = self._draw(func, args, kwargs, given)
        else:
            result = func(*args, **kwargs)
        if kind == ALIASES and self._are_aliases(result, given[0]):
            del given[0]
        elif id(result) not in map(id, (*args, *kwargs.values())):
            self._made.add(id(result))
        self.read.update(map(id, given))
        return result

    def _draw(self, func: Any, args: Any, kwargs: Any, given: list[Any]) -> Any:
        for x in given:
            if isinstance(x, Generator) and id(x) not in self.generators:
                self.generators[id(x)] = x, x.get_state()
        self.drew_under |= {_private.saved_tensor_hooks()}
        before = [] if self.has_drawn else [read() for read in self._readers]
        result = (
            drawing(func, *args, **kwargs) if self._is_shared else func(*args, **kwargs)
        )
        for state, read in zip(before, self._readers, strict=False):
            self.has_drawn |= not state.equal(read())
        return result

    def _older(self, x: Any) -> Tensor | None:
        """The tensor from before the step whose memory `x` is, if there is one."""
        if id(x) in self._aliases:
            return self._aliases[id(x)][1]
        if not can_shield(x):
            return None
        if id(x) in self.written:
            return self.written[id(x)]
        base = _private.viewed(x)
        if id(x) in self._made:
            return None if base is None else self._older(base)
        if base is not None and id(base) in self._made:
            return None
        node = x.grad_fn
        return x if node is None or _private.node_number(node) < self._start else None

    def _are_aliases(self, result: Any, x: Any) -> bool:
        """Note the results that are other names for an older tensor."""
        if result is x:
            return True
        results = result if type(result) is tuple and result else (result,)
        for y in results:
            if type(y) is not Tensor or y.requires_grad:
                return False
        root = self._older(x)
        if root is None or not _private.share_storage(results[0], root):
            return False
        for y in results:
            self._aliases[id(y)] = y, root
            self._made.discard(id(y))  # A dead tensor may have had its id.
            self.read.discard(id(y))
        return True

    def _before_write(self, x: Tensor, func: Any, args: Any) -> None:
        if (root := self._older(x)) is None or _is_managing(sys._getframe(1)):
            return
        assert self.journal is not None
        name = getattr(func, "__name__", "")
        if name == "__set__" and x is not root:
            return
        history = self.journal.history_of(root)
        self.written[id(root)] = root
        index = args[1] if name == "__setitem__" else ...
        with _private.without_overrides():
            # To copy each weight would cost too much, and one that is written before it is
            # read is being clamped or normalised, which can be done twice.
            is_read = id(root) in self.read or any(
                own is root and key in self.read
                for key, (_, own) in self._aliases.items()
            )
            is_weight = root.requires_grad and root.is_leaf
            is_skipped = is_weight and root.numel() > (_LARGE if is_read else _SMALL)
            history.note(
                self.journal.step, root, x, index, name == "__set__", is_skipped
            )


_SMALL = 2**12  # Elements.
_LARGE = 2**22  # Elements.
_WRITING_KEYWORDS = frozenset("out inplace max_norm".split())


def _targets(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """What the call will write."""
    found = [kwargs.get("out")]
    if operation_name(func) in _NORMS:
        # No schema says that they update their statistics.
        is_functional = hasattr(func, "__code__")
        flags = kwargs.get("training"), kwargs.get("use_input_stats"), *args[5:6]
        found += args[1:3] if is_functional else args[3:5]
        found = found if any(flags) else []
    elif places := _private.written_by(func):
        found += [args[i] if i < len(args) else kwargs.get(name) for i, name in places]
    elif kwargs.get("max_norm") is not None:
        found.append(args[1])
    elif kwargs.get("inplace") or kind_of(func) & WRITES:
        found.append(args[0] if args else kwargs.get("tensor"))
    return [x for x in _flat(found) if isinstance(x, Tensor)]


def _needs_no_old_values(func: Any, given: list[Any], kwargs: dict[str, Any]) -> bool:
    """Whether the target's old values bear on nothing but its new ones."""
    if "max_norm" in kwargs:  # An embedding reads its table too.
        return False
    if (
        "out" in kwargs
        or operation_name(func) in _LINEAR_WRITES
        or not torch.is_grad_enabled()
    ):
        return True
    return not any(isinstance(x, Tensor) and x.requires_grad for x in given)


def _flat(items: Sequence[Any]) -> Iterator[Any]:
    for x in items:
        yield from x if isinstance(x, list | tuple) else (x,)


def _is_managing(frame: FrameType | None) -> bool:
    while frame is not None:
        module: str = frame.f_globals.get("__name__", "")
        if not (
            module.startswith(_PASSING) or frame.f_code.co_name == "__torch_function__"
        ):
            return module.startswith(MANAGERS)
        frame = frame.f_back
    return False
