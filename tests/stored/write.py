"""Store every kind of object in a new folder, with what each computes."""

import pickle
import sys
from pathlib import Path

import jax
import numpy as np
import torch
from flax import nnx

import revcore as rc
from tests.harness.on_torch import Harness
from tests.stored import objects, on_flax, on_torch


def main(folder):
    folder.mkdir()
    torch.manual_seed(0)

    def store(name, thing, outputs):
        (folder / f"{name}.pkl").write_bytes(pickle.dumps(thing))
        np.savez(folder / f"{name}.outputs.npz", *outputs)

    for name, (thing, use) in objects.computations().items():
        store(name, thing, objects.value_and_gradient(Harness(), use, thing))

    state = (torch.tensor(objects.X),) * 2
    reports = [
        rc.check(objects.pair(), state),
        rc.plan(objects.pair(), state),
        rc.Result((1.0, 2.0), None, ()),
        rc.ReconstructionError("Step 0"),
    ]
    (folder / "reports.pkl").write_bytes(pickle.dumps(reports))
    (folder / "reports.txt").write_text("\n".join(map(repr, reports)) + "\n")

    for name, model in {"plain": on_torch.plain(), "all": on_torch.container()}.items():
        torch.save(model, folder / f"torch_{name}.pt")
        torch.save(model.state_dict(), folder / f"torch_{name}.state.pt")
        np.savez(folder / f"torch_{name}.outputs.npz", *on_torch.outputs(model))

    model = on_flax.nnx_container(0)
    store("nnx", model, on_flax.nnx_outputs(model))
    np.savez(folder / "nnx.state.npz", **on_flax.by_path(nnx.state(model)))

    model = on_flax.linen_container()
    variables = jax.tree.map(
        lambda x: np.random.default_rng(x.size).normal(size=x.shape).astype(x.dtype),
        model.init(jax.random.key(0), jax.numpy.asarray(objects.X)),
    )
    store("linen", model, on_flax.outputs(model.apply, variables))
    np.savez(folder / "linen.state.npz", **on_flax.by_path(variables))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
