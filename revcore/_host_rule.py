"""Where pickles look for these names. See `stored_as`."""

from ._rule.host_rule import HostRule

__all__ = ["HostRule"]
