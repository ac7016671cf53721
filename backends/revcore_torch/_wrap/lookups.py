"""Making all gradients of one embedding at the same point of a backward.

Each is as large as the table. In a step with several forwards, that of the last would
otherwise wait for the others while their layers are replayed.
"""

import weakref
from collections.abc import Sequence
from typing import Any, final

from revcore._base.errors import warn
from revcore._base.private import GoneError

from .. import _private


@final
class Lookup:
    """The node that an embedding has made."""

    def __init__(self, node: Any) -> None:
        self._node = node
        self._number = _private.node_number(node)
        table, output = node.next_functions[0]
        self._alike = table.metadata.setdefault(
            ("revcore", output), weakref.WeakValueDictionary()
        )
        self._alike[id(self)] = self

    def put_off(self) -> None:
        """Have it run with the first lookup in its table that this backward needs.

        The table's hooks then run when they would have, and so on every rank alike.
        """
        needed = (x for x in self._alike.values() if _private.will_run(x._node))
        _private.renumber(self._node, next(needed, self)._number)


def put_off(lookups: Sequence[Lookup], later: Any) -> None:
    """Put them off once the backward has come to a `later` node, which keeps them alive.

    Until then their nodes keep the numbers by which a step tells its own from others.
    """

    def hook(_: object) -> None:
        try:
            for lookup in lookups:
                lookup.put_off()
        except GoneError as error:
            warn(f"An embedding's gradient may wait in memory. {error}")

    later.register_prehook(hook)
