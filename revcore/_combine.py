"""Where pickles look for these names. See `stored_as`."""

# ruff: noqa: F401
from ._steps.combine import (
    Combine,
    _log_scale,
    _no_change_of_volume,
    _scale_and_shift,
    _unshift_and_unscale,
)
