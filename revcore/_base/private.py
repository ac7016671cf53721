"""Reading a framework's private names, any of which a new release may have dropped.

A name that has gone raises an `AttributeError` which gives the versions. It does so where
the name is used, and never at import, so the features that do not need it keep working.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import import_module, metadata
from types import ModuleType
from typing import Any, NoReturn, Protocol, TypeVar, cast, final

T = TypeVar("T")


class _Decorator(Protocol):
    def __call__(self, fn: T, /) -> T: ...


@final
class GoneError(AttributeError):
    """The installed version of a framework lacks a private name."""


class _StandIn(type):
    """A class in the place of a name that has gone, which raises when it is used.

    Being a class, it can be listed in an `except`, or subclassed, without raising. A module
    may make an instance of its subclass at import, so that raises only when it is entered.
    """

    message: str

    def _refuse(cls, *args: object, **kwargs: object) -> NoReturn:
        raise GoneError(cls.message)

    def __call__(cls, *args: object, **kwargs: object) -> Any:
        if "message" in vars(cls):
            cls._refuse()
        return super().__call__(*args, **kwargs)

    __getattr__ = __instancecheck__ = _refuse
    __getitem__ = __setitem__ = __delitem__ = __iter__ = _refuse


def is_gone(x: object) -> bool:
    """Whether `Framework.found` gave a stand-in."""
    return isinstance(x, _StandIn)


@final
@dataclass(frozen=True)
class Framework:
    """The way to the private names of one package.

    Attributes:
        package: Its name on PyPI.
        tested: The versions that revcore's suite has passed on, in words.
    """

    package: str
    tested: str

    @contextlib.contextmanager
    def explained(self) -> Iterator[None]:
        """A block, or a decorator, in which a missing name raises `GoneError`."""
        try:
            yield
        except GoneError:
            raise
        except (AttributeError, ImportError) as error:
            installed = metadata.version(self.package)
            raise GoneError(
                f"This feature of revcore needs a private name that {self.package} "
                f"{installed} lacks: {error}. Install {self.package} {self.tested}, "
                "on which this release of revcore is tested, or a newer revcore."
            ) from error

    def found(self, read: Callable[[], T]) -> T:
        """`read()`, or a stand-in if a name has gone. This is for reading at import."""
        try:
            with self.explained():
                return read()
        except GoneError as error:
            stand_in: Any = _StandIn("Gone", (Exception,), {"message": str(error)})
            stand_in.__enter__ = stand_in.__exit__ = stand_in._refuse
            return cast(T, stand_in)

    def needs(self, read: Callable[[], object]) -> _Decorator:
        """A decorator that swaps a function for a stand-in, if `read()` misses a name."""
        needed = self.found(read)
        return lambda fn: cast(Any, needed) if is_gone(needed) else fn

    def view(self, module: str | ModuleType) -> Any:
        """A module with the attributes of this one, which are read as if `explained`.

        It keeps all but flags and counters, so a second read is as quick as any.
        """
        view = ModuleType(f"the view of {module}")

        def read(name: str) -> Any:
            if name.startswith("__"):
                raise AttributeError(name)
            try:
                source = import_module(module) if isinstance(module, str) else module
                x = getattr(source, name)
            except (AttributeError, ImportError):
                with self.explained():
                    raise
            if type(x) is ModuleType:
                x = self.view(x)
            if not isinstance(x, int):
                vars(view)[name] = x
            return x

        vars(view)["__getattr__"] = read
        return view
