"""`chunked` on its own: each slice is a span that is recomputed."""

from revcore._base.errors import Label
from revcore._base.types import Tree
from revcore._program.slices import SlicedCall
from revcore._run import REVERSE
from revcore._strategies.keeping import Keeping

from . import _private
from ._context.forward import interruptible
from ._execute import can_replay
from ._replay.options import CallOptions
from ._wrap.layer_call import LayerCall
from ._wrap.run import LayerRun


@_private.never_compiled
@interruptible
def over_slices(call: SlicedCall) -> Tree:
    slices = zip(*(x.split(call.sizes, call.axis) for x in call.arrays), strict=True)
    if not can_replay(REVERSE):
        return call.join([call.piece(i, own) for i, own in enumerate(slices)])
    options = CallOptions(REVERSE.guard, REVERSE, call.arrays)
    results = []
    for i, own in enumerate(slices):
        label = Label((i,), call.piece.title)
        one = LayerCall(label, call.piece, call.piece, (i, own), {})
        results.append(LayerRun(options, Keeping()).extend(one))
    return call.join(results)
