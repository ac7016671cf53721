"""A forward now, and its backward later."""

import sys
from typing import Any, Self, final

from ._base.backend import Backend, describe, framework_of, frameworks_in, load
from ._base.callables import name_of
from ._base.types import Array, Function, Tree
from ._engine import Recording, engine_of
from ._offload.destination import Offload, destination


@final
class Tape:
    """A forward that waits for its backward. `record` makes one.

    A tape is spent by its backward, by an error in it, by `close`, or at the end of a
    `with` block. It then holds no activations and no files.
    """

    __module__ = "revcore"

    def __init__(self, backend: Backend, recording: Recording) -> None:
        self._backend = backend
        self._output = recording.output
        self._recording: Recording | None = recording
        self._spent = ""

    @property
    def output(self) -> Tree:
        """What the function returned. On Torch its tensors are detached."""
        return self._output

    @property
    def nbytes(self) -> int:
        """The size of the saved activations, wherever they are. Zero once spent.

        What would be alive without the tape is neither counted nor offloaded: weights,
        arguments and the output.
        """
        return 0 if self._recording is None else self._recording.nbytes

    def backward(
        self, cotangent: Tree = 1.0, *, keep: bool = False
    ) -> tuple[Tree, ...]:
        """Run the backward. On Torch, also accumulate into the parameters' `.grad`.

        Args:
            cotangent: Shaped like `output`, with `None` for a leaf that has none. A
                number serves for a scalar, so a loss needs no argument.
            keep: Whether to keep the tape for another backward.

        Returns:
            One cotangent for each argument, in its structure. It is `None` for a leaf
            that is not a floating or complex array.

        Raises:
            RuntimeError: If the tape is spent, or a weight has changed.
            OSError: If a scratch file is missing, cut or altered.
        """
        if (recording := self._recording) is None:
            raise RuntimeError(f"This tape is spent: {self._spent}")
        cotangents = self._checked(recording, cotangent)
        try:
            result = tuple(recording.backward(cotangents, keep))
        except BaseException:
            self._spend("its backward failed. Record the forward again.")
            raise
        if not keep:
            self._spend(
                "its backward has run. To run another, pass `keep=True` to the first."
            )
        return result

    def close(self) -> None:
        """Free the activations and remove their files. Closing twice is harmless."""
        self._spend(
            "it was closed. Run the backward first, or inside the `with` block."
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        status = "spent" if self._recording is None else f"{self.nbytes:,} bytes"
        return f"<revcore.Tape on {self._backend.name}, {status}>"

    def __reduce__(self) -> Any:
        raise TypeError(
            "A tape cannot be pickled or copied: its graph lives in this process. To "
            "run two backwards, pass `keep=True` to the first."
        )

    def _spend(self, how: str) -> None:
        recording, self._recording = self._recording, None
        if recording is not None:
            self._spent = how
            recording.close()

    def _checked(self, recording: Recording, cotangent: Tree) -> list[Array | None]:
        try:
            given = recording.match(cotangent)
        except ValueError as error:
            raise ValueError(
                f"The cotangent is {describe(cotangent)}, which does not have the "
                f"structure of `tape.output`, {describe(self._output)}. Nest it the "
                f"same way, with None for a leaf that has no cotangent. ({error})"
            ) from None
        cotangents = [
            None if leaf is None or x is None else self._fitted(x, leaf, index)
            for index, (x, leaf) in enumerate(zip(given, recording.leaves, strict=True))
        ]
        if all(x is None for x in cotangents):
            raise ValueError(
                "The cotangent is None for every floating output. If it is a `.grad`, "
                "call `requires_grad_()` on the output before you use it."
            )
        return cotangents

    def _fitted(self, x: Any, leaf: Array, index: int) -> Array:
        if isinstance(x, int | float) and leaf.ndim == 0:
            return self._backend.xp.full_like(leaf, x)
        ours = framework_of(x) == self._backend.name
        if ours and (x.shape, x.dtype) == (leaf.shape, leaf.dtype):
            return x
        place = "`tape.output`" if leaf is self._output else f"output leaf {index}"
        got = f"the number {x}" if isinstance(x, int | float) else describe(x)
        raise (ValueError if ours else TypeError)(
            f"The cotangent of {place} must be {describe(leaf)}, but got {got}. Pass "
            "the gradient of the loss with respect to that output: only a scalar needs "
            "none."
        )


def record(fn: Function, *args: Tree, offload: Offload = None) -> Tape:
    """Run `fn(*args)` now, and keep what its backward needs for later.

    The gradients are those of an immediate backward, bit for bit on Torch. Any number
    of tapes may be open, and run in any order.

    Args:
        fn: Any function or module. It need not use revcore. Bind keywords and
            constants to it with `functools.partial`.
        args: Pytrees. Every floating or complex array in them is differentiated. The
            backward stops at them, and does not enter a graph that they came from.
        offload: Where the saved activations wait: `None` for where they are, `"host"`
            for host memory, or a folder, which is made if need be. They leave during
            the forward on Torch, and after it on JAX. A folder is refused under `jit`.

    Raises:
        OSError: If the folder is not writable, or its disk is full.
    """
    if not callable(fn):
        raise TypeError(
            f"record: `fn` must be a function or a module, but got {describe(fn)}. "
            "Write `record(model, x)`, not `record(model(x))`."
        )
    where = destination("record", offload)
    backend = _backend_for(args)
    recording = engine_of(backend).record(fn, args, where)
    if all(leaf is None for leaf in recording.leaves):
        recording.close()
        raise TypeError(
            f"record: {name_of(fn)} returned {describe(recording.output)}, in which "
            f"there is no floating {backend.name} array to differentiate. Pass and return "
            "arrays of one framework, in tuples, lists, dicts or registered pytrees."
        )
    return Tape(backend, recording)


def _backend_for(args: tuple[Tree, ...]) -> Backend:
    found = list(frameworks_in(args))
    if len(found) > 1:
        raise TypeError(
            "record: the arguments hold both torch and jax arrays, and one call cannot "
            "mix frameworks. Convert them all to one."
        )
    if found:
        return load(found[0])
    if "torch" in sys.modules:  # Only there can what `fn` closes over have a gradient.
        return load("torch")
    raise TypeError(
        "record: the arguments hold no torch.Tensor or jax.Array, so there is nothing "
        "to differentiate. Pass the weights and inputs as arrays of one framework."
    )
