"""A private name that Torch has dropped disables only the feature that needs it."""

import pytest

from tests.harness.gone import run_without_names

pytestmark = [pytest.mark.slow, pytest.mark.on_cpu("another process")]


def test_training_outlives_the_names_of_other_features():
    script = """
        import torch, torch._dynamo
        guard = torch._C._set_throw_on_mutable_data_ptr
        drop(
            "torch._C._dynamo.eval_frame.get_eval_frame_callback",
            "torch._C._get_cudnn_benchmark",
            "torch._C._set_throw_on_mutable_data_ptr",
            "torch._C._will_engine_execute_node",
            "torch._C._functorch.get_unwrapped",
        )
        with pytest.warns(RuntimeWarning, match="cudnn_benchmark.*Install torch"):
            import revcore as rc, revcore.torch
        torch._C._get_cudnn_benchmark = lambda: False  # Torch reads it itself.

        f, x = torch.nn.Linear(4, 4).double(), torch.randn(3, 4).double()

        def reversible(x):
            return torch.mul(*rc.forward(rc.alternate([f, f]), (x, x))).sum()

        def plain(x):
            a = x + f(x)
            return (a * (x + f(a))).sum()

        got, want = (torch.autograd.grad(run(x), f.weight) for run in (reversible, plain))
        torch.testing.assert_close(got, want)

        class Model(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.layers = torch.nn.ModuleList(torch.nn.Linear(4, 4) for _ in range(3))
                self.head = torch.nn.Linear(4, 2**14)

            def forward(self, x):
                for layer in self.layers:
                    x = layer(x)
                return self.head(x).logsumexp(-1).sum()

        model, rows = Model(), torch.randn(2048, 4)
        with rc.torch.wrap(model), refused("_set_throw_on_mutable_data_ptr"):
            model(rows)

        torch._C._set_throw_on_mutable_data_ptr = guard  # The compiler needs it.
        with refused("get_eval_frame_callback"):
            torch.compile(reversible, backend="eager")(x)
    """
    run_without_names("torch", script)


def test_the_backend_imports_with_its_private_names_gone():
    script = """
        import pathlib, re, torch, revcore as rc
        import torch._dynamo, torch.utils.flop_counter  # They import these names too.
        folder = pathlib.Path(rc.__file__).parent.parent / "backends/revcore_torch"
        text = "".join(path.read_text() for path in folder.glob("_private/*.py"))
        words, dropped = set(re.findall(r"\\.(\\w+)", text)), 0
        words.remove("_get_sequence_nr")  # Every step needs it, so the import refuses.
        for module in (
            torch._C._autograd,
            torch._C._dynamo.eval_frame,
            torch._C._functorch,
            torch._C,
            torch.autograd,
            torch.nn.modules.module,
            torch.overrides,
            torch.utils._pytree,
            torch.utils._python_dispatch,
        ):
            is_private = "._" in module.__name__
            for word in words & set(vars(module)):
                if not word.startswith("__") and (is_private or word.startswith("_")):
                    delattr(module, word)
                    dropped += 1
        assert dropped > 50
        with pytest.warns(RuntimeWarning, match="will not restore"):
            import revcore.torch, revcore_torch._rule.lowering
        with refused(""):
            rc.forward(rc.alternate([torch.sin]), (torch.ones(2),) * 2)
    """
    run_without_names("torch", script)
