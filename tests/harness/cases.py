"""Which cases of a costly law wait for `--exhaustive`.

Every law runs by default, on each backend, and so does every value of every option.

- A law with several options runs enough cases to try each value of each.
- Slow laws on JAX that go through the same long list, such as that of the blocks, share
  it out. Each takes half, and on Torch each takes all.
"""

from collections import Counter, defaultdict

LONG_LIST = 4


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
    backend = item.callspec.params.get("backend")
    is_jax = backend == "jax" or item.nodeid.startswith("tests/jax/")
    is_slow = item.get_closest_marker("slow") is not None
    return is_jax or is_slow if len(options) > 1 else is_jax and is_slow


def _values(*items):
    def key(x):
        return x if isinstance(x, str | int) else id(x)

    return {
        tuple((name, key(item.callspec.params[name])) for name in names)
        for item in items
        for names in _options(item)
    }


def _spared_in_file(laws):
    to_come = Counter(value for cases in laws for value in _values(*cases))
    tried = Counter()
    for cases in laws:
        needed, left, quota = _values(*cases), list(cases), 0
        to_come.subtract(needed)
        if len(_options(cases[0])) == 1 and len(cases) >= LONG_LIST:
            needed = {x for x in needed if not (tried[x] or to_come[x])}
            quota = len(cases) / 2
        while needed or len(cases) - len(left) < quota:
            ranks = [
                (-len(values & needed), sum(tried[x] for x in values))
                for values in map(_values, left)
            ]
            values = _values(left.pop(ranks.index(min(ranks))))
            needed -= values
            tried.update(values)
        yield from left
