"""One measured step of a wrapped model, for `revcore.check` and `revcore.plan`.

Start at `trial.py`. For `plan`, `recorder.py` follows each allocation, `sites.py` finds
where it was made, and `ledger.py` says what it is for.
"""

from .trial import trial_of

__all__ = ["trial_of"]
