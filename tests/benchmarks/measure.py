"""Timing and reporting, the same for both frameworks."""

import ctypes
import platform
import statistics
import time


def keep_freed_memory():
    """Have glibc keep its pages, so that no contender is timed faulting them in."""
    trim_threshold, mmap_max = -1, -4
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        assert mallopt(trim_threshold, 2**31 - 1)
        assert mallopt(mmap_max, 0)


def interleaved(steps, seconds, least=7):
    """Each step's times, taken in turn, in a different order each round."""
    times, names = {name: [] for name in steps}, list(steps)
    for step in steps.values():
        step()
    end, rounds = time.perf_counter() + seconds, 0
    while rounds < least or time.perf_counter() < end:
        for name in names[rounds % len(names) :] + names[: rounds % len(names)]:
            start = time.perf_counter()
            steps[name]()
            times[name].append(time.perf_counter() - start)
        rounds += 1
    return times


def relative_times(times, base):
    """The median and the quartiles of each round's ratio to `base`."""
    quartiles = {
        name: statistics.quantiles(
            [a / b for a, b in zip(own, times[base], strict=True)], n=4
        )
        for name, own in times.items()
    }
    return {
        name: f"{mid:.2f} ({low:.2f}-{high:.2f})"
        for name, (low, mid, high) in quartiles.items()
    }


def ratio(times, ours, rivals):
    """Our median ratio to the fastest of `rivals`."""
    best = min(rivals, key=lambda name: statistics.median(times[name]))
    return statistics.median(
        a / b for a, b in zip(times[ours], times[best], strict=True)
    )


def table(title, columns):
    """Print `{heading: {row: cell}}` as Markdown."""
    lines = [["", *columns], ["---"] * (len(columns) + 1)]
    for row in next(iter(columns.values())):
        lines.append([row, *(column.get(row, "") for column in columns.values())])
    print(f"\n### {title}\n")
    for cells in lines:
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


def verdict(what, value, most):
    outcome = "met" if value <= most else f"MISSED by {value / most - 1:.0%}"
    print(f"- {what}: {value:.2f} (target {most}, {outcome})", flush=True)
