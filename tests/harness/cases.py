"""Which cases of a costly law wait for `--exhaustive`.

Every law runs by default, on each backend. Compiling makes a case cost more on JAX.

- A law with several options runs enough cases to try each value of each, if it is slow or
  runs on JAX.
- A law with one option runs half of its cases if it is slow and needs one framework. If
  both backends run it, Torch runs every case and JAX a third. Laws that go through the
  same list take turns.
"""

import math
from collections import Counter, defaultdict


def spared(items):
    """The cases that the default run leaves out."""
    files = defaultdict(lambda: defaultdict(list))
    for item in filter(_is_costly, items):
        file = item.path, item.callspec.params.get("backend")
        files[file][item.originalname].append(item)
    for laws in files.values():
        yield from _spared_in_file(laws.values())


def _options(item):
    marks = (mark.args[0] for mark in item.iter_markers("parametrize"))
    return [x.replace(",", " ").split() if isinstance(x, str) else x for x in marks]


def _is_costly(item):
    if not (options := _options(item)) or item.get_closest_marker("exhaustive"):
        return False
    if item.get_closest_marker("gpu"):  # A card is too seldom at hand to spare it any.
        return False
    is_shared, is_own = _is_shared(item), item.nodeid.startswith("tests/jax/")
    is_slow = item.get_closest_marker("slow") is not None
    if len(options) > 1:
        return is_shared or is_own or is_slow
    return is_shared or (
        is_slow and item.nodeid.startswith(("tests/jax/", "tests/torch/"))
    )


def _is_shared(item):
    """Whether it is the JAX half of a law that both backends run."""
    return item.callspec.params.get("backend") == "jax"


def _values(*items):
    def key(x):
        return x if isinstance(x, str | int) else id(x)

    return {
        tuple((name, key(item.callspec.params[name])) for name in names)
        for item in items
        for names in _options(item)
    }


def _spared_in_file(laws):
    tried = Counter()
    for cases in laws:
        needed, left, quota = _values(*cases), list(cases), 0
        if len(_options(cases[0])) == 1:
            needed = set()
            quota = math.ceil(len(cases) / (3 if _is_shared(cases[0]) else 2))
        while needed or len(cases) - len(left) < quota:
            ranks = [
                (-len(values & needed), sum(tried[x] for x in values))
                for values in map(_values, left)
            ]
            values = _values(left.pop(ranks.index(min(ranks))))
            needed -= values
            tried.update(values)
        yield from left
