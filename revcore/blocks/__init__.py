"""Ready-made invertible steps for flows, vision, graphs and simulation.

Each is a plain function that takes your arrays or callables and returns steps, for
either framework. A block owns no weights, and reads yours each time that it runs.

Two options recur. `axis` is the channel axis: the last by default, and 1 for Torch's
convolutions. `stream` picks one stream out of a tuple, and leaves the others alone.
"""

from ._couplings import affine_coupling, grouped, leapfrog, momentum
from ._linear import actnorm, actnorm_init, lu_init, lu_linear
from ._rearrange import join, permute, split, squeeze, unsqueeze
from ._residual import residual

__all__ = [
    "actnorm",
    "actnorm_init",
    "affine_coupling",
    "grouped",
    "join",
    "leapfrog",
    "lu_init",
    "lu_linear",
    "momentum",
    "permute",
    "residual",
    "split",
    "squeeze",
    "unsqueeze",
]
