import array_api_compat.torch
import numpy as np
import optree
import pytest
import torch
from torch.utils.checkpoint import checkpoint


def select_device(device):
    torch.set_num_threads(1)  # The suite runs a process per core.
    if device == "cpu":
        return
    if device != "gpu" or not torch.cuda.is_available():
        raise pytest.UsageError(f"Torch has no {device} device here.")
    torch.set_default_device("cuda")
    # cuBLAS takes a workspace for each thread at its first product, and keeps it.
    layer, x = torch.nn.Linear(64, 64), torch.ones(64, 64, requires_grad=True)
    checkpoint(lambda x: layer(x @ x).tanh(), x, use_reentrant=False).sum().backward()


def thread_state():
    """What a test that leaked it would spoil for all later ones."""
    return (
        torch._C._autograd._top_saved_tensors_default_hooks(True),
        torch._C._len_torch_function_stack(),
        torch._C._len_torch_dispatch_stack(),
        torch.is_grad_enabled(),
    )


def allocations():
    return torch.cuda.memory_stats()["allocation.all.allocated"]


def peak_bytes(work):
    """How far the bytes asked of the allocator rise above their level before `work()`."""
    if torch.get_default_device().type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        start = torch.cuda.memory_stats()["requested_bytes.all.current"]
        work()
        return torch.cuda.memory_stats()["requested_bytes.all.peak"] - start
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        # Noting each operation too would more than double the time.
        torch.autograd._enable_record_function(False)
        try:
            work()
        finally:
            torch.autograd._enable_record_function(True)
    events = [e for e in profile.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return int(np.cumsum([0, *(event.nbytes() for event in events)]).max())


class Harness:
    name = "torch"
    xp = array_api_compat.torch

    def __enter__(self):
        torch.manual_seed(0)
        return self

    def __exit__(self, *_):
        pass

    def arrays(self, tree, dtype="float64"):
        def convert(x):
            x = torch.tensor(np.asarray(x))
            if x.is_complex():
                return x.to(torch.complex128 if dtype == "float64" else torch.complex64)
            return x.to(getattr(torch, dtype)) if x.is_floating_point() else x

        return optree.tree_map(convert, tree)

    def register(self, cls):
        torch.export.register_dataclass(cls, serialized_type_name=cls.__name__)

    def trainable(self, tree):
        return optree.tree_map(lambda x: x.detach().requires_grad_(), tree)

    def numpy(self, tree):
        def convert(x):
            x = x.detach().cpu().resolve_conj()
            return (x.float() if x.dtype == torch.bfloat16 else x).numpy().copy()

        return optree.tree_map(convert, tree)

    def gradients(self, loss, *args, optimised=False):
        args = self.trainable(args)
        leaves, structure = optree.tree_flatten(args)
        found = torch.autograd.grad(loss(*args), leaves, materialize_grads=True)
        return self.numpy(structure.unflatten(found))

    def grad(self, fn):
        def gradient(x):
            x = x if x.requires_grad else x.detach().requires_grad_()
            return torch.autograd.grad(fn(x), x, create_graph=True)[0]

        return gradient

    def peak(self, loss, weights, state):
        weights = self.trainable(weights)
        for w in optree.tree_leaves(weights):
            w.grad = torch.zeros_like(w)
        return peak_bytes(lambda: loss(weights, state).backward())

    def spy(self, fn, log):
        def spied(x, *rest):
            log.append(self.numpy(x))
            return fn(x, *rest)

        return spied

    def from_host(self, fn, x):
        return float(fn())

    def raises_drift(self, match):
        from revcore import ReconstructionError

        return pytest.raises(ReconstructionError, match=match)
