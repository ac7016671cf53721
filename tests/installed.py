"""Run by `nox -s package`, outside the checkout: `installed.py SITE FRAMEWORK`."""

import sys
from pathlib import Path

site, framework = Path(sys.argv[1]), sys.argv[2]
sys.path.insert(0, str(site))

import revcore as rc  # noqa: E402

packages = ["revcore", "revcore_jax", "revcore_torch"]
assert Path(rc.__file__).is_relative_to(site)
assert sorted(p.name for p in site.iterdir() if p.suffix != ".dist-info") == packages
assert all((site / name / "py.typed").exists() for name in packages)
assert next(site.glob("*.dist-info")).name.startswith("revcore_autodiff-")


def loss(x):
    """With a = x + x^2 and b = x + a^2, the slope of b at 1 is 1 + 2 * 2 * 3."""
    return rc.forward(rc.alternate([lambda x: x * x] * 2), (x, x))[1]


if framework == "torch":
    import torch

    x = torch.ones((), requires_grad=True)
    (slope,) = torch.autograd.grad(loss(x), x)
else:
    import jax

    slope = jax.grad(loss)(jax.numpy.ones(()))
assert slope == 13, slope
print(f"The installed package runs on {framework}.")
