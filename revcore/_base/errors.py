"""How revcore names a step, raises and warns."""

import sys
import warnings
from dataclasses import dataclass
from types import FrameType
from typing import final


class ReconstructionError(RuntimeError):
    """A replay or an inverse did not give back what the forward saw.

    The gradients of the backward that raised it are wrong and must be discarded.
    """

    __module__ = "revcore"


@final
class MisshapenError(ReconstructionError):
    """An inverse gave arrays of other shapes. That is no drift, and is not repaired."""


@final
@dataclass(frozen=True, slots=True)
class Label:
    """Where a step stands in the user's list.

    Attributes:
        path: Its position in the flattened list, after those of the `Repeat`s that
            hold it, outermost first. Empty for a function that is not a step.
        name: What the user would call it.
        passes: The slice of each of those `Repeat`s, where known.
        through: For a group of the innermost one's passes, the last of them.
    """

    path: tuple[int, ...]
    name: str
    passes: tuple[int, ...] = ()
    through: int | None = None

    def __str__(self) -> str:
        if not self.path:
            return self.name
        *outer, position = self.path
        text = f"Step {position} ({self.name})"
        for depth, repeat in reversed(list(enumerate(outer))):
            if depth == len(self.passes) - 1 and self.through is not None:
                text += f" in passes {self.passes[depth]} to {self.through} of"
            elif depth < len(self.passes):
                text += f" in pass {self.passes[depth]} of"
            else:
                text += " in"
            text += f" the Repeat at step {repeat}"
        return text


def warn(message: str) -> None:
    """Warn at the innermost line that is neither revcore's nor Torch's."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and _is_ours(frame):
        frame = frame.f_back
        level += 1
    warnings.warn(message, RuntimeWarning, stacklevel=level)


def _is_ours(frame: FrameType) -> bool:
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    return package in ("revcore", "revcore_torch", "revcore_jax", "torch")
