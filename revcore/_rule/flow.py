"""The data flow of a rule's forward, and which of its derivatives that puts in doubt."""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple, TypeAlias

# A `stepped` operation compares or rounds, and a `stopped` one detaches.
Kind: TypeAlias = Literal["smooth", "stepped", "stopped"]


class Operation(NamedTuple):
    """One that depends on the arguments, and the earlier ones whose results it reads."""

    kind: Kind
    reads: frozenset[int]


class Flow(NamedTuple):
    """The operations of one forward, apart from views, copies and casts.

    Attributes:
        outputs: For each output, the operations that made it. An argument has none.
        kept: The same for each residual.
        epsilon: That of the coarsest dtype that it computes in.
        escapes: Whether Python read a value, which may then have reached anything.
    """

    operations: Sequence[Operation]
    outputs: Sequence[frozenset[int]]
    kept: Sequence[frozenset[int]]
    epsilon: float
    escapes: bool

    def is_smooth(self, residual: int) -> bool:
        """Whether the derivative of this residual's code must be that of its values."""
        made = self._ancestors(self.kept[residual])
        return not self.escapes and all(
            self.operations[i].kind == "smooth" for i in made
        )

    def entangles(self, residual: int, output: int) -> bool:
        """Whether a wrong derivative in the output's code may be in the residual's too.

        It is not if they share nothing, or if all that they share comes before a step,
        as the input of a rounding does.
        """
        ends = self.outputs[output]
        shared = self._ancestors(self.kept[residual]) & self._ancestors(ends)
        if any(self.operations[i].kind == "stepped" for i in shared):
            return True
        return not shared.isdisjoint(self._ancestors(ends, barrier="stepped"))

    def _ancestors(self, ends: Iterable[int], barrier: Kind | None = None) -> set[int]:
        found: set[int] = set()
        pending = list(ends)
        while pending:
            index = pending.pop()
            if index not in found and self.operations[index].kind != barrier:
                found.add(index)
                pending += self.operations[index].reads
        return found
