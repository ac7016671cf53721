"""Where pickles look for these names. See `stored_as`."""

# ruff: noqa: F401
from ._rule.host_rule import HostRule
