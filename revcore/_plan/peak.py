"""What is alive at the peak of a measured step."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple, TypeAlias

from .._base.pickles import stored_as
from .._engine import Allocation, Ledger, Site
from .._program.spans import Strategy
from .advice import ADAM_COPIES, Remedy, for_peak, for_weights
from .curves import Curve, curve_of, outline

_MOST_OPERATIONS = 6
_OTHERS = "other operations"
_LEAST_SHARE = 0.02  # Of the peak, for a holding to be listed.
_MOST = 0.95  # Of a holding's bytes, for one name or shape to stand for all.
_TIMELINE_PARTS = 1000

_Kind: TypeAlias = tuple[str, str]
"""What like arrays share: their module, in whichever layer, and what they are."""

_Groups: TypeAlias = dict[_Kind, list[Allocation]]


@stored_as("revcore._plan")
class Holding(NamedTuple):
    """Like arrays that are alive at the peak.

    Attributes:
        module: The module that allocated them. A `*` stands for several layers.
        arrays: How many of them are as large as the largest, which has that `shape`.
        has_smaller: Whether the others are worth a mention.
        band: The bytes of such arrays, in any layer, at each point of the plan's timeline.
    """

    nbytes: int
    module: str
    what: str
    arrays: int
    shape: tuple[int, ...]
    dtype: str
    has_smaller: bool
    band: tuple[int, ...]


@stored_as("revcore._plan")
class Breakdown(NamedTuple):
    """The bytes of a training step, and how to lower them.

    Attributes:
        unaccumulated: By how much the total falls if the step starts with no gradients.
        peak: The most that the step allocates, and `place` is where it does.
        holdings: The largest things alive then.
        for_peak: What would lower the peak, and `for_weights` the rest of the total.
        doubts: Sentences on why a real step may differ.
    """

    weights: int
    gradients: int
    unaccumulated: int
    optimiser: int
    peak: int
    place: str
    holdings: tuple[Holding, ...]
    for_peak: tuple[Remedy, ...]
    for_weights: tuple[Remedy, ...]
    doubts: tuple[str, ...]

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.optimiser + self.peak

    @property
    def rest(self) -> int:
        """The bytes at the peak that are in none of the `holdings`."""
        return self.peak - sum(holding.nbytes for holding in self.holdings)


def breakdown_of(
    ledger: Ledger, memory: Strategy
) -> tuple[Breakdown, list[tuple[float, int]]]:
    """The breakdown of a step under `memory`, and a timeline that has its peak."""
    total = curve_of(ledger, ledger.allocations)
    top = int(total.argmax())
    peak = int(total[top])
    events = outline(total, _TIMELINE_PARTS)

    def alive(group: Iterable[Allocation]) -> list[Allocation]:
        return [one for one in group if one.start <= top < one.stop]

    def largest(groups: _Groups) -> _Groups:
        sizes = {kind: _nbytes(alive(group)) for kind, group in groups.items()}
        ranked = sorted(sizes, key=lambda kind: -sizes[kind])[:_MOST_OPERATIONS]
        return {k: groups[k] for k in ranked if sizes[k] >= _LEAST_SHARE * peak}

    kinds = _grouped(ledger.allocations, _kind_of)
    listed = largest(kinds)
    others = (x for k in kinds if k not in listed for x in kinds[k] if x.site.layer)
    listed |= largest(_grouped(others, lambda one: (_any_layer(one.site), _OTHERS)))
    holdings = [
        _holding(kind, alive(group), curve_of(ledger, group)[events].tolist())
        for kind, group in listed.items()
    ]
    breakdown = Breakdown(
        ledger.weights,
        ledger.gradients,
        _unaccumulated(ledger, total),
        ADAM_COPIES * ledger.trained,
        peak,
        _place(next(one.site for one in ledger.allocations if one.start == top)),
        tuple(holdings),
        for_peak(ledger, memory, total),
        for_weights(ledger, peak),
        tuple(_doubts(ledger)),
    )
    return breakdown, [(ledger.times[i], int(total[i])) for i in events]


def _unaccumulated(ledger: Ledger, total: Curve) -> int:
    """With no `.grad` yet, each gradient takes memory only from when it is made."""
    end = len(ledger.times)
    grads = (one for one in ledger.allocations if one.is_grad)
    waiting = curve_of(
        ledger, (one._replace(start=one.stop, stop=end) for one in grads)
    )
    return max(int(total.max() + ledger.gradients - (total + waiting).max()), 0)


def _doubts(ledger: Ledger) -> Iterator[str]:
    yield "Not counted: kernels' workspaces, the allocator's cache, the optimiser's step."
    if not ledger.has_loss:
        yield "The model gave no loss, so a weighted sum stood in. Yours may take more."
    if ledger.has_compiled:
        yield "Compiled code ran. Inductor hides its arrays, so the peak may be far off."


def _nbytes(allocations: Sequence[Allocation]) -> int:
    return sum(one.nbytes for one in allocations)


def _grouped(
    allocations: Iterable[Allocation], key: Callable[[Allocation], _Kind]
) -> _Groups:
    groups: _Groups = defaultdict(list)
    for one in allocations:
        groups[key(one)].append(one)
    return groups


def _kind_of(one: Allocation) -> _Kind:
    site = one.site
    if one.purpose == "kept input":
        return _any_layer(site), "kept inputs"
    what = site.operation
    if one.purpose == "weight gradient":
        what += ": a weight's gradient"
    elif one.purpose == "weight copy":
        what += ": a weight's copy"
    else:
        what += " backward" * (site.phase == "backward")
        what += {"tile": ", in tiles", "logits": ": whole logits"}.get(one.purpose, "")
    return _in_any_layer(site), what


def _any_layer(site: Site) -> str:
    """The name of its layer, with a `*` for the last part."""
    holder, dot, _ = (site.layer or "").rpartition(".")
    return f"{holder}{dot}*"


def _in_any_layer(site: Site) -> str:
    """The name of its module, with a `*` for the layer, and for an expert's number."""
    if site.layer is None or not site.module.startswith(site.layer):
        return site.module
    inside = site.module.removeprefix(site.layer)
    return _any_layer(site) + re.sub(r"\.\d+(?=\.)", ".*", inside)


def _holding(kind: _Kind, alive: Sequence[Allocation], band: Sequence[int]) -> Holding:
    module, what = kind
    largest = max(alive, key=lambda one: one.nbytes)
    name = attrgetter("site.layer" if what == _OTHERS else "site.module")
    beside = [one for one in alive if name(one) == name(largest)]
    if largest.purpose != "kept input" and _nbytes(beside) >= _MOST * _nbytes(alive):
        module = name(largest)
    arrays = sum(one.nbytes == largest.nbytes for one in alive)
    return Holding(
        _nbytes(alive),
        module or "(model)",
        what,
        arrays,
        largest.shape,
        largest.dtype,
        arrays * largest.nbytes < _MOST * _nbytes(alive),
        tuple(band),
    )


def _place(site: Site) -> str:
    module = site.module or "the model itself"
    return f"the {site.phase} of {module}, at `{site.operation}`"
