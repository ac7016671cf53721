"""Every use of Torch's private interface. `tests/torch/test_private.py` pins each.

Callers write `_private.name`, whichever file has the name. What runs many times in each
step is an alias or an `attrgetter`, and not a Python function.
"""

# ruff: noqa: F403
from .attention import *
from .autograd import *
from .compiler import *
from .modes import *
from .modules import *
from .operators import *
from .ranks import *
from .subclasses import *
from .switches import *
from .tensors import *
from .trees import *
