"""Where saved activations wait for the backward, and what can go wrong meanwhile."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias, final

from .._base.backend import describe
from .._base.pickles import stored_as

Offload: TypeAlias = str | os.PathLike[str] | None
"""What a user may pass as `offload=`."""


@stored_as("revcore._offload")
@final
@dataclass(frozen=True)
class Destination:
    """Scratch files in `folder`, an absolute path, or host memory if that is `None`."""

    folder: Path | None


def destination(owner: str, offload: object) -> Destination | None:
    """What `offload=` means. This creates nothing.

    A bare word that names no folder is refused, so that `"cpu"` does not become one.
    """
    if offload is None:
        return None
    if isinstance(offload, str) and offload == "host":
        return Destination(None)
    path = os.fspath(offload) if isinstance(offload, str | os.PathLike) else None
    if not isinstance(path, str):
        raise TypeError(
            f"{owner}: `offload` must be None, 'host' or the path of a folder, but got "
            f"{describe(offload)}."
        )
    folder = Path(os.path.expanduser(path)).absolute()
    is_word = isinstance(offload, str) and not os.path.dirname(path)
    if not path or (is_word and not os.path.exists(folder)):
        raise ValueError(
            f"{owner}: `offload` is {path!r}, which is neither 'host' nor an existing "
            f"folder. Pass 'host' for host memory, or a path such as "
            f"'./{path or 'scratch'}' to have a folder made."
        )
    if os.path.exists(folder) and not os.path.isdir(folder):
        raise NotADirectoryError(
            f"{owner}: `offload` is {str(folder)!r}, which is a file. Pass a folder."
        )
    return Destination(folder)


def no_folder(where: str, instead: str) -> ValueError:
    """The error for a folder that cannot be honoured."""
    return ValueError(
        f"`offload` cannot be a folder {where}. Pass `offload='host'`, or {instead}."
    )


def weight_changed(shape: tuple[int, ...]) -> RuntimeError:
    """The error for a weight that is no longer what the forward read."""
    return RuntimeError(
        f"A weight of shape {shape} has been modified in place since the forward, so "
        "the gradient would be wrong. Run the backward before the optimiser's step, "
        "or run the forward again."
    )


def array_changed(shape: tuple[int, ...]) -> RuntimeError:
    """The error for any other saved array that was written to."""
    return RuntimeError(
        f"An array of shape {shape} that the backward needs has been modified by an "
        "inplace operation since the forward saved it. If it is a weight, run the "
        "backward before the optimiser's step. Otherwise write to a copy."
    )
