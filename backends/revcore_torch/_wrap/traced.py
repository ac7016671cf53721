"""A wrapped layer under `fullgraph=True`, which the compiler's own checkpoint replays."""

from typing import Any

from torch import Tensor
from torch.fx import Graph, Node
from torch.utils.checkpoint import checkpoint

from revcore._base.errors import warn
from revcore._base.types import Function

from .. import _private


def checkpointed(fn: Function, args: Any) -> Any:
    result = checkpoint(fn, *args, use_reentrant=False)
    _keep_if_stateful()
    return result


@_private.run_while_tracing
def _keep_if_stateful() -> None:
    """Undo a stateful layer's checkpoint, whose replay would see the updated state."""
    node, graph = _private.traced_checkpoint()
    if _updates_what_it_reads(graph):
        _private.leave_unchecked(node)
        warn(
            "Under `fullgraph=True`, a layer that updates a tensor which it also reads, as "
            "spectral norm does, keeps its activations. Leave `fullgraph` out to have it "
            "recomputed."
        )


def _updates_what_it_reads(graph: Graph) -> bool:
    state: dict[Node, Node] = {}  # The argument whose memory each is.
    read = set[Node]()
    written = set[Node]()
    for node in graph.nodes:
        value = node.meta.get("example_value")
        if node.op == "placeholder" and isinstance(value, Tensor) and value.is_leaf:
            state[node] = node
        target = _target(node)
        for given in filter(state.__contains__, node.all_input_nodes):
            origin = state[given]
            if given in target:
                written.add(origin)
            if isinstance(value, Tensor) and _private.share_storage(
                value, origin.meta["example_value"]
            ):
                state[node] = origin
            elif given not in target and node.op != "output":
                read.add(origin)
    return not read.isdisjoint(written)


def _target(node: Node) -> list[Any]:
    """The nodes that it writes."""
    name = str(getattr(node.target, "__name__", node.target)).split(".")[0]
    is_in_place = (
        (name.endswith("_") and not name.endswith("__"))
        or name in ("setitem", "iadd", "isub", "imul", "itruediv")
        or node.kwargs.get("inplace")
    )
    found = node.args[0] if is_in_place and node.args else node.kwargs.get("out")
    return list(found) if isinstance(found, list | tuple) else [found]
