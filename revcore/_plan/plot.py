"""How a plan is drawn."""

from collections.abc import Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from .._base.backend import require
from .._base.sizes import format_size
from . import text
from .peak import Breakdown

_Timeline: TypeAlias = Sequence[tuple[float, int]]

_LABELS = {"xlabel": "time, in forwards", "ylabel": "activations, MiB"}


def of_steps(axes: Any, timeline: _Timeline) -> Any:
    """One line."""
    axes = _new_axes() if axes is None else axes
    times, sizes = zip(*timeline, strict=True)
    axes.plot(times, [size / 2**20 for size in sizes])
    axes.set(**_LABELS)
    return axes


def of_model(axes: Any, breakdown: Breakdown, timeline: _Timeline) -> Any:
    """That line, over a band for each holding. The totals and the advice are below it."""
    if axes is None:
        axes = _new_axes(figsize=(11, 5.5), layout="constrained")
    times, sizes = np.array(timeline).T
    # A band that comes and goes would shake all those above it.
    holdings = sorted(breakdown.holdings, key=lambda x: np.abs(np.diff(x.band)).sum())
    bands = np.array([one.band for one in holdings]).reshape(-1, len(times))
    names = [f"{format_size(x.nbytes)}  {x.module}  {x.what}" for x in holdings]
    bands = np.vstack([bands, sizes - bands.sum(0)]) / 2**20
    colours = [*(f"C{i}" for i in range(len(holdings))), "0.8"]
    areas = axes.stackplot(
        times,
        bands,
        labels=[*names, f"{format_size(breakdown.rest)}  all else"],
        colors=colours,
        linewidth=0,
        step="post",
    )
    of_steps(axes, timeline)
    axes.lines[-1].set(color="0.4", linewidth=0.4, drawstyle="steps-post")
    # The peak may last no time at all, so a bar shows what is alive then.
    heights = bands[:, sizes.argmax()]
    axes.bar(
        times[sizes.argmax()],
        heights,
        width=times[-1] / 50,
        bottom=heights.cumsum() - heights,
        color=colours,
        edgecolor="black",
        linewidth=0.8,
        zorder=3,
    )
    axes.set_ylim(0, 1.05 * heights.sum())
    axes.axvline(1, color="0.4", linestyle=":", linewidth=1)
    axes.set(xlim=(0, times[-1]), xlabel="time, in forwards; the backward starts at 1")
    title = f"The peak of {format_size(breakdown.peak)} falls in {breakdown.place}"
    axes.set_title(title, loc="left", fontsize="medium")
    axes.legend(
        handles=areas[::-1],  # As they are stacked.
        title="Alive at the peak",
        loc="upper left",
        bbox_to_anchor=(1, 1),
        alignment="left",
        fontsize="small",
        frameon=False,
    )
    axes.annotate(
        "\n".join([*text.totals(breakdown), *text.advice(breakdown)]),
        xy=(0, 0),
        xycoords=("axes fraction", axes.xaxis.label),
        xytext=(0, -8),
        textcoords="offset points",
        verticalalignment="top",
        family="monospace",
        fontsize="small",
    )
    return axes


def _new_axes(**options: Any) -> Any:
    need = partial(require, extra="plot", by="Plan.plot")
    need("matplotlib")
    return need("matplotlib.pyplot").subplots(**options)[1]
