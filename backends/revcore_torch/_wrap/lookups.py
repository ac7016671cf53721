"""Making the gradients of embeddings at the end of a backward.

Each is as large as its table. In a step with several forwards, that of the last would
otherwise wait while the layers of the others are replayed.
"""

import itertools
from collections.abc import Sequence
from typing import Any

from revcore._base.errors import warn
from revcore._base.private import GoneError

from .. import _private

# Far below Torch's own numbers. Neither a tie nor a batch's size may decide the order,
# because the ranks of a sharded model must gather their tables in the same one.
_NUMBERS = itertools.count()


def put_off(lookups: Sequence[Any], later: Any) -> None:
    """Have these nodes run last, once the backward has come to a `later` one.

    Until then they keep their numbers, by which a step tells its own nodes from others.
    """
    numbered = [(node, next(_NUMBERS)) for node in lookups]

    def renumber(_: object) -> None:
        try:
            for node, number in numbered:
                _private.renumber(node, number)
        except GoneError as error:
            warn(f"An embedding's gradient may wait in memory. {error}")

    later.register_prehook(renumber)
