"""Each private Torch call still does what we rely on."""

import ast
import collections
import copy
import functools
import pickle
import re
import sys
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from revcore_torch import _private
from tests.harness.stores import python


def in_backward(ask, **options):
    """What `ask()` gives during one backward."""
    answers, x = [], torch.ones((), requires_grad=True)
    x.register_hook(lambda _: answers.append(ask()))
    x.sin().backward(**options)
    return answers[0]


def test_each_backward_has_its_own_id():
    ids = [in_backward(_private.backward_id) for _ in range(2)]
    assert _private.backward_id() is None
    assert len({None, *ids}) == 3


@pytest.mark.parametrize("retain", [True, False])
def test_a_backward_knows_whether_its_graph_is_retained(retain):
    assert in_backward(_private.graph_is_retained, retain_graph=retain) is retain
    assert _private.graph_is_retained()


def test_a_callback_waits_for_the_end_of_the_backward():
    log, x = [], torch.ones((), requires_grad=True)
    y = x.sin()
    y.register_hook(lambda _: _private.after_backward(lambda: log.append("end")))
    x.register_hook(lambda _: log.append("leaf"))
    y.backward()
    assert log == ["leaf", "end"]


@pytest.mark.parametrize("transform", [torch.func.grad, torch.vmap])
def test_func_transforms_are_noticed(transform):
    seen = []
    transform(lambda x: seen.append(_private.in_func_transform()) or x.sum())(
        torch.ones(2)
    )
    assert (seen, _private.in_func_transform()) == ([True], False)


def test_meta_and_fake_tensors_hold_no_data():
    x = torch.ones(2)
    assert _private.holds_data(x)
    assert not _private.holds_data(x.to("meta"))
    assert not _private.holds_data(FakeTensorMode().from_tensor(x))


def test_an_inference_tensor_has_a_version_too():
    with torch.inference_mode():
        x = torch.ones(2)
    assert _private.version(x) == 0


def test_views_lead_to_their_base():
    x = torch.ones(4)
    assert _private.base(x[1:][1:]) is _private.base(x) is x


def test_writing_a_modules_tables_rebinds_its_attributes():
    norm, x = nn.BatchNorm1d(2), torch.ones(2)
    _private.parameters(norm)["weight"] = _private.buffers(norm)["running_var"] = x
    assert norm.weight is norm.running_var is x


def test_fsdp_marks_every_module_that_it_manages_and_reshards_when_asked():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    model = nn.Sequential(nn.Linear(2, 2))
    assert not _private.is_fully_sharded(model[0])
    torch.distributed.init_process_group(
        "fake", rank=0, world_size=1, store=FakeStore()
    )
    try:
        fully_shard(model, mesh=init_device_mesh(torch.get_default_device().type, (1,)))
        sharded = model[0].weight
        assert type(_private.local(sharded)) is torch.Tensor
        model.unshard()
        assert _private.local(model[0].weight) is model[0].weight is not sharded
        _private.reshard(model)
        assert model[0].weight is sharded
    finally:
        torch.distributed.destroy_process_group()
    assert _private.is_fully_sharded(model[0])


def test_a_hook_in_the_global_table_sees_every_call(monkeypatch):
    seen, module = [], nn.Identity()
    monkeypatch.setitem(_private.GLOBAL_PRE_HOOKS, "key", lambda m, _: seen.append(m))
    module(1)
    assert seen == [module]


def test_compiled_things_lead_to_their_sources():
    def f(x):
        return x

    module = nn.Linear(2, 2)
    assert _private.compiled_source(torch.compile(f, backend="eager")) is f
    assert _private.compiled_source(f) is None
    assert _private.uncompiled(torch.compile(module, backend="eager")) is module
    assert _private.uncompiled(module) is module


def test_the_compiler_is_known_by_its_module(monkeypatch):
    torch.compile(abs, backend="eager")
    assert _private.compiler_is_loaded()
    monkeypatch.delitem(sys.modules, "torch._dynamo")
    assert not _private.compiler_is_loaded()


def test_the_compiler_leaves_a_function_alone_when_asked():
    def traced(x):
        return x + torch.compiler.is_compiling()

    eager = _private.never_compiled(traced)
    both = torch.compile(lambda x: (traced(x), eager(x)), backend="eager")
    assert both(torch.zeros(())) == (1, 0)


def test_nodes_are_numbered_in_order():
    x, first = torch.ones((), requires_grad=True), _private.next_node_number()
    assert [_private.node_number(x.sin().grad_fn) for _ in range(2)] == [
        first,
        first + 1,
    ]


def test_a_node_may_be_put_off_while_the_backward_runs():
    x, order = torch.ones((), requires_grad=True), []
    first, second = (x * 1).sin(), x.cos()
    first.grad_fn.register_prehook(lambda _: order.append("first"))
    second.grad_fn.register_prehook(lambda _: order.append("second"))
    total = first + second
    total.grad_fn.register_prehook(lambda _: _private.renumber(second.grad_fn, 0))
    total.backward()
    assert order == ["first", "second"]


def test_an_override_takes_the_call_outside_the_hooks_and_is_not_copied():
    module = nn.Identity()
    assert _private.call_override(module) is None
    with module.register_forward_hook(lambda _, args, y: y + 1):
        _private.set_call_override(
            module, lambda x: 10 * getattr(module, _private.OWN_CALL)(x)
        )
        assert module(1) == _private.call_override(module)(1) == 20
    assert copy.deepcopy(module)(1) == pickle.loads(pickle.dumps(module))(1) == 1


def test_pytrees_include_torchs_own_containers():
    tree = collections.OrderedDict(a=torch.ones(2).max(0))
    leaves, structure = _private.tree_flatten(tree)
    assert leaves == [1, 0]
    assert _private.tree_unflatten([2, 3], structure)["a"].indices == 3


def test_a_dispatch_mode_sees_the_backward_too():
    seen = []

    class Listening(_private.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op)
            return op(*args, **(kwargs or {}))

    x = torch.ones((), requires_grad=True)
    with Listening():
        x.sin().backward()
    assert {torch.ops.aten.sin.default, torch.ops.aten.cos.default} <= set(seen)


def test_grad_hooks():
    weight = torch.ones(1, requires_grad=True)
    assert not _private.grad_hooks(weight)
    weight.register_post_accumulate_grad_hook(print)
    assert _private.grad_hooks(weight)


def test_a_storage_is_abandoned_when_its_last_tensor_goes():
    x = torch.ones(4)
    storage, alias = x.untyped_storage(), x.data[1:]
    del x
    assert not _private.is_abandoned(storage)
    del alias
    assert _private.is_abandoned(storage)


def test_a_watcher_counts_writes_and_holds_no_memory():
    x = torch.ones(4)
    watcher, storage = (
        _private.version_watcher(x),
        weakref.ref(x.untyped_storage()),
    )
    assert _private.version(watcher) == _private.version(x) == 0
    x[1:].add_(1)
    del x
    assert _private.version(watcher) == 1
    assert storage() is None


def test_a_negated_view_shares_its_storage():
    x = torch.ones(2)
    view = _private.negated_view(x)
    assert view.data_ptr() == x.data_ptr()
    assert (view + 0).tolist() == [-1, -1]


def test_virtual_zeros_are_told_from_real_ones():
    assert _private.is_virtual_zero(torch._efficientzerotensor(2))
    assert not _private.is_virtual_zero(torch.zeros(2))


def test_a_leaf_is_found_from_its_node():
    x = torch.ones(2, requires_grad=True)
    node = x.sin().grad_fn
    assert _private.leaf_of(node) is None
    assert _private.leaf_of(node.next_functions[0][0]) is x


def test_a_node_is_opened_one_level_down():
    node = {"a": [1], "b": None}
    kind = _private.node_kind(node)
    parts, context = kind.flatten_fn(node)
    assert (parts, kind.unflatten_fn([2, 3], context)) == (
        [[1], None],
        {"a": 2, "b": 3},
    )
    assert _private.node_kind(torch.ones(1)) is None


def test_a_view_owns_its_base_and_an_alias_its_storage():
    x = torch.ones(2)
    storage = x.untyped_storage()
    tensor, shared = _private.owners(x), _private.storage_owners(storage)
    held = [x.detach()]
    assert _private.storage_owners(storage) == shared + 1
    held.append(x[:1])
    assert _private.owners(x) > tensor


def test_storage_questions_do_not_raise_for_sparse_tensors():
    x = torch.ones(2)
    assert _private.share_storage(x, x[1:])
    assert not _private.share_storage(x, x.to_sparse())
    assert _private.has_storage(x)
    assert not _private.has_storage(x.to_sparse())


def test_the_innermost_hooks_are_visible():
    assert _private.saved_tensor_hooks() is None
    with saved_tensors_hooks(abs, abs), saved_tensors_hooks(abs, print):
        assert _private.saved_tensor_hooks() == (abs, print)


def test_pushed_hooks_are_saved_tensor_hooks():
    x = torch.zeros((), requires_grad=True)
    _private.push_hooks(lambda _: None, lambda _: torch.tensor(7.0))
    y = x.exp()
    _private.pop_hooks()
    assert torch.autograd.grad(y + x.exp(), x) == (8,)


def test_writes_are_counted_through_views_and_beside_inference_tensors():
    x = torch.ones(4)
    view = x[1:].add_(1)
    assert (_private.viewed(view), _private.viewed(x)) == (x, None)
    assert _private.counter(x) == 1
    with torch.inference_mode():
        frozen = torch.ones(2)
    assert _private.versions([x, frozen]) == [1, 0]


def test_a_modules_tables_and_children():
    norm = nn.BatchNorm1d(2)
    parameters, buffers = _private.tables(norm)
    assert parameters["bias"] is norm.bias
    assert buffers["running_var"] is norm.running_var
    assert _private.children(nn.Sequential(norm)) == {"0": norm}


def test_settings_are_read_as_their_contexts_set_them():
    with torch.enable_grad():
        _private.set_grad_enabled(False)
        assert not torch.is_grad_enabled()
    with torch.device("meta"):
        modes = _private.function_modes()
        assert _private.count_function_modes() == len(modes) > 0
        _private.set_function_modes([])
        assert not torch.ones(()).is_meta
        _private.set_function_modes(modes)
        assert torch.ones(()).is_meta
    names = "MATH", "FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"
    for name in names:
        with sdpa_kernel(getattr(SDPBackend, name)):
            on = [switch() for switch in _private.switch_readers[:4]]
        assert on == [other == name for other in names]


def test_a_dual_level_is_noticed():
    with torch.autograd.forward_ad.dual_level():
        assert _private.in_dual_level()
    assert not _private.in_dual_level()


def test_the_compiler_counts_its_frames():
    torch.compiler.reset()
    assert not _private.has_compiled()
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(()))
    assert _private.has_compiled()


def test_the_compiler_skips_a_hook_that_is_never_traced():
    def compiles(mark):
        seen = []

        def hook(g):
            return g + 1

        x = torch.ones((), requires_grad=True)
        torch.compiler.reset()
        x.register_hook(mark(hook))
        run = torch.compile(
            lambda x: x.backward(), backend=lambda g, _: seen.append(g) or g
        )
        run(x)
        return bool(seen)

    assert compiles(lambda hook: hook)
    assert not compiles(_private.never_traced)


def test_a_bare_apply_makes_the_functions_node():
    class Double(torch.autograd.Function):
        forward = backward = staticmethod(lambda ctx, x: 2 * x)

    x = torch.ones((), requires_grad=True)
    assert torch.autograd.grad(_private.bare_apply(Double)(x), x) == (2,)


def test_each_switch_is_written_as_it_is_read():
    def read():
        return [reader() for reader in _private.switch_readers]

    before, older = read(), _private.older_switches()
    with (
        sdpa_kernel([SDPBackend.CUDNN_ATTENTION], set_priority=True),
        torch.backends.cudnn.flags(enabled=False, benchmark=True, deterministic=True),
    ):
        changed = [*read()[:8], *["ieee"] * 6, True]
    assert sum(a != b for a, b in zip(before, changed, strict=True)) == len(before) - 1
    for wanted in (changed, before):
        for write, value in zip(_private.switch_writers, wanted, strict=True):
            write(value)
        assert read() == wanted
    for write in older:
        write()


def test_the_older_switches_come_back_and_set_the_newer():
    older, card = _private.older_switches(), torch.device("cuda")
    torch.set_float32_matmul_precision("high")
    assert _private.float32_precision(card, "matmul") == "tf32"
    for write in older:
        write()
    assert torch.get_float32_matmul_precision() == "highest"
    assert _private.float32_precision(card, "matmul") != "tf32"


def test_a_function_can_name_the_source_that_it_runs_compiled():
    assert _private.compiled_source(_private.as_compiled(lambda: None, abs)) is abs


def test_subclasses_can_be_let_in_again():
    class Marked(torch.Tensor):
        pass

    x = torch.ones(()).as_subclass(Marked)
    with _private.without_subclasses(), _private.with_subclasses():
        assert type(x + 1) is Marked


def test_a_version_can_be_put_back():
    x = torch.ones(2).add_(1)
    _private.set_version(x, 0)
    assert _private.version(x) == 0


def test_a_constant_is_known_by_who_saved_it():
    class Keeps(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(torch.ones(2))
            return x.clone()

    seen, x = [], torch.ones(2, requires_grad=True)

    def pack(tensor):
        seen.append(_private.saver(_private.references(tensor)))

    def keeps(x):
        return Keeps.apply(x)

    def save():
        with saved_tensors_hooks(pack, torch.clone), Functions():  # As in a step.
            return x * torch.ones(2), x.max(0), Keeps.apply(x)

    save()
    # While one thread is under the compiler, no thread's calls are inlined.
    with ThreadPoolExecutor(1) as other:
        elsewhere = _private.never_traced(lambda: other.submit(save).result())
        torch.compile(lambda: elsewhere(), backend="eager")()
    assert seen == ["argument", "internal", "custom"] * 2


def test_forward_hooks_are_in_their_tables():
    module = nn.Identity()
    assert not any(_private.hook_tables(module))
    module.register_forward_pre_hook(print, with_kwargs=True)
    module.register_forward_hook(print, with_kwargs=True, always_call=True)
    assert all(_private.hook_tables(module))


def test_a_batched_backward_may_draw_when_allowed():
    x, drawn = torch.ones(2, requires_grad=True), []

    def draw(_):
        with _private.allowing_draws():
            drawn.append(torch.rand(3))

    (y := x.sin()).register_hook(draw)
    torch.autograd.grad(y, x, torch.eye(2), is_grads_batched=True)
    assert drawn[0].shape == (3,)


def test_a_tracer_is_noticed():
    from torch.fx.experimental.proxy_tensor import make_fx

    seen = []

    def fn(x):
        seen.append(_private.is_recorded())
        return x + 1

    fn(x := torch.ones(2))
    make_fx(fn)(x)
    torch.vmap(fn)(x)
    with warnings.catch_warnings(action="ignore"):  # It is deprecated.
        torch.jit.trace(fn, x, check_trace=False)
    assert seen == [False, True, True, True]


def test_a_card_is_in_use_once_it_holds_a_tensor():
    x = torch.ones(())
    assert _private.cuda_devices_in_use() == ([x.device] if x.is_cuda else [])


class Hollow(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        return "overridden"

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func is _private.DEVICE:
            return vars(args[0]).get("_device", torch.device("cpu"))
        return torch.tensor(_private.writes_argument(func))


class Functions(torch.overrides.TorchFunctionMode):
    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.count += 1
        return func(*args, **(kwargs or {}))


class Operations(_private.TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += 1
        return func(*args, **(kwargs or {}))


def test_a_wrapper_has_a_shape_and_no_data():
    with Operations() as mode:
        like = _private.hollow((2, 3), (1, 2))
    assert (like.is_meta, mode.count) == (True, 0)
    x = _private.wrapper(Hollow, like, torch.float64, "cpu")
    assert x.sin() == "overridden"
    with _private.without_subclasses():
        assert (x.shape, x.stride(), x.dtype) == ((2, 3), (1, 2), torch.float64)
        assert not x.sin()
        with pytest.raises(RuntimeError, match="data pointer"):
            x.data_ptr()
    assert _private.writes_argument(torch.ops.aten.sin_.default)


class Asked(torch.Tensor):
    """Notes what is dispatched to it, and lives where `device_of_storage` says."""

    __torch_function__ = _private.no_torch_function

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        vars(args[0]).setdefault("asked", []).append(func)
        if func is _private.DEVICE:
            return _private.device_of_storage(args[0])
        with _private.without_dispatch():
            return func(*args, **(kwargs or {}))


def filled(values):
    x = _private.wrapper(Asked, values, values.dtype, values.device)
    _private.give_storage(x, values.untyped_storage())
    return x


def test_a_wrapper_can_be_given_data_and_native_code_asks_for_its_device():
    values = torch.arange(6.0)[2:]
    x = filled(values)
    assert (x._version, x.data_ptr()) == (0, values.data_ptr())
    x.asked = []
    exported = torch.utils.dlpack.to_dlpack(x)
    assert _private.DEVICE in x.asked
    assert torch.equal(torch.from_dlpack(exported), values)
    assert type(x + 1) is torch.Tensor


def test_two_objects_can_exchange_their_tensors():
    x, y = torch.zeros(2), torch.ones(3, requires_grad=True).sin()
    identity, node = _private.identity(y), y.grad_fn
    _private.exchange(x, y)
    assert (_private.identity(x), x.grad_fn, y.tolist()) == (identity, node, [0, 0])


def test_a_filled_wrapper_can_become_a_plain_tensor():
    x, y = filled(torch.zeros(2)), torch.ones(3)
    _private.swap(x, y)
    assert (type(x), x.tolist()) == (torch.Tensor, [1, 1, 1])
    assert (type(y), y.shape) == (Asked, (2,))


def test_an_empty_wrapper_has_no_elements():
    x = _private.empty_wrapper(Asked)
    assert (type(x), x.numel()) == (Asked, 0)


@pytest.mark.slow
def test_an_assignment_to_data_is_heard_and_a_light_mode_needs_no_compiler():
    script = """if True:
        import sys, torch
        from revcore_torch import _private
        from revcore_torch._lazy import tensor

        class Mode(_private.LightDispatchMode):
            def __torch_dispatch__(self, func, types, args=(), kwargs=None):
                return func(*args, **(kwargs or {}))

        with Mode():
            torch.ones(2).sin()
        assert "torch._dynamo" not in sys.modules

        heard = []
        tensor.hollow_among = lambda *trees: heard.extend(trees[0]) or []
        x, y = torch.ones(2), torch.zeros(2)
        x.data = y
        assert not heard  # Ordinary tensors never reach it.
        y = _private.wrapper(tensor.Real, y, y.dtype, y.device)
        _private.give_storage(y, torch.ones(2).untyped_storage())
        x.data = y
        assert any(z is y for z in heard)

        del tensor._ASSIGNMENTS  # Its callback goes with it.
        sides = []
        listening = _private.on_data_assignment(sides.extend)
        heard.clear()
        (x := torch.ones(2)).data = y
        assert not heard and {id(x), id(y)} <= set(map(id, sides))
    """
    result = python("-c", script)
    assert result.returncode == 0, result.stderr


WRITES = {
    "in place": lambda x: x.add_(1),
    "data": lambda x: x.data.add_(1),
    "fused": lambda x: torch._foreach_add_([x], 1),
    "resized": lambda x: (
        x.untyped_storage().resize_(0),
        x.untyped_storage().resize_(x.nbytes),
        x.fill_(1),
    ),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_clone_shares_memory_until_a_write(write):
    x = torch.zeros(64)
    with Operations() as mode:
        clone = _private.copy_on_write(x)
    assert (_private.address(clone), mode.count) == (_private.address(x), 0)
    WRITES[write](x)
    assert _private.address(clone) != _private.address(x)
    assert (clone.sum(), x.sum()) == (0, 64)


@pytest.mark.on_cpu("NumPy")
def test_memory_that_is_not_torchs_cannot_be_shared():
    values = torch.ones(4, device="cpu").numpy().copy()
    assert _private.copy_on_write(torch.from_numpy(values)) is None


def test_the_forward_of_a_custom_function_is_noticed():
    seen = []

    class Asks(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            seen.append(_private.in_custom_forward())
            with _private.outside_custom_forward():
                seen.append(_private.in_custom_forward())
            return x.clone()

    Asks.apply(torch.ones(2))
    for mode in torch.no_grad, torch.inference_mode:
        with mode():
            seen.append(_private.in_custom_forward())
    assert seen == [True, False, False, False]


def test_an_operator_that_writes_has_a_twin_that_does_not():
    aten = torch.ops.aten
    assert _private.without_write(aten.mul_.Scalar) is aten.mul.Scalar
    assert _private.without_write(aten.mul.out) is None


@pytest.mark.parametrize("kind", [Functions, Operations])
def test_a_mode_can_be_lifted(kind):
    x = torch.ones(2)
    with kind() as mode:
        with _private.lifted(mode):
            x.sin()
        with _private.lifted(None):
            x.sin()
        with _private.without_overrides():
            x.sin()
    assert mode.count == (1 if kind is Functions else 2)


def test_hooks_can_be_set_aside():
    x, packed = torch.ones(2, requires_grad=True), []
    with (
        saved_tensors_hooks(packed.append, abs),
        saved_tensors_hooks(packed.append, abs),
    ):
        with _private.no_saved_tensor_hooks():
            x.sin()
        assert not packed
        x.sin()
    assert len(packed) == 1


def test_the_hook_of_fsdp_is_told_from_others():
    from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState
    from torch.distributed.fsdp._runtime_utils import _pre_backward_hook

    assert _private.is_sharding_hook(FSDPState()._pre_backward)
    assert _private.is_sharding_hook(functools.partial(_pre_backward_hook, None))
    assert not _private.is_sharding_hook([].append)


@pytest.mark.slow
def test_leaving_the_compiler_and_entering_it_again():
    torch.compiler.reset()
    graphs, callbacks = [], []

    def backend(graph, _):
        graphs.append([node.target for node in graph.graph.nodes])
        return graph

    def inner(x):
        return x.cos()

    @_private.outside_graph
    def outside(callback, x):
        callbacks.append(callback)
        assert _private.compiler_callback() is None
        return _private.compiled_by(callback, inner, x.tan())

    compiled = torch.compile(lambda x: outside(x), backend=backend)
    x = torch.ones(2)
    assert torch.equal(compiled(x), outside(x))
    assert callbacks == [_private.callback_of(compiled), None]
    assert callbacks[0] is not None
    assert [("cos" in graph, "tan" in graph) for graph in graphs] == [(True, False)]


@pytest.mark.slow
@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_trace_knows_whether_it_may_break(fullgraph):
    torch.compiler.reset()
    ask = _private.run_while_tracing(lambda: _private.must_trace_whole())
    fn = torch.compile(lambda x: x + ask(), backend="eager", fullgraph=fullgraph)
    assert fn(torch.zeros(())) == fullgraph


@pytest.mark.slow
def test_a_traced_checkpoint_may_have_a_side_effect_once():
    torch.compiler.reset()
    log = []

    def layer(x):
        log.append(None)
        return x.sin()

    def model(x):
        return checkpoint(_private.with_side_effects, layer, x, use_reentrant=False)

    x = torch.zeros((), requires_grad=True)
    torch.compile(model, backend="aot_eager", fullgraph=True)(x).backward()
    assert (x.grad, log) == (1, [None])


def test_compiling_is_not_exporting():
    class Asks(nn.Module):
        def forward(self, x):
            return x + int(_private.is_exporting())

    x = torch.zeros(())
    assert torch.compile(Asks(), backend="eager", fullgraph=True)(x) == 0
    assert torch.export.export(Asks(), (x,)).module()(x) == 1


def test_the_threads_state_can_be_put_back():
    restore, x = _private.thread_state(), torch.ones(2, requires_grad=True)
    for context in (
        Functions(),
        Operations(),
        saved_tensors_hooks(abs, abs),
        torch.no_grad(),
    ):
        context.__enter__()
    _private.push_dispatch_mode(Operations())
    restore()
    assert (_private.count_function_modes(), _private.count_dispatch_modes()) == (
        len(_private.function_modes()),
        0,
    )
    assert not any(isinstance(mode, Functions) for mode in _private.function_modes())
    assert (_private.saved_tensor_hooks(), x.sin().requires_grad) == (None, True)


def test_operators_say_what_they_write_and_which_generator_they_take():
    aten = torch.ops.aten
    assert aten.add.Tensor in _private.overloads(torch.add, "add")
    assert not _private.overloads(None, "no such name")
    assert _private.written_by(aten.add_.Tensor) == [(0, "self")]
    assert _private.written_by(aten.add) == _private.written_by(torch.add) == []
    assert _private.with_generator(aten.rand.default) is aten.rand.generator
    assert _private.with_generator(aten.normal_.default) is aten.normal_.default
    assert _private.with_generator(aten.native_dropout.default) is None


def test_a_tensor_that_only_a_graph_holds_is_not_held():
    def is_held():
        x = reference()
        references = sys.getrefcount(x) - 2
        return _private.is_held(x, references)

    kept = [torch.ones(2, requires_grad=True) * 2]
    reference = weakref.ref(kept[0])
    assert is_held()
    y = kept[0].sin()
    assert is_held()
    kept.clear()
    assert not is_held()
    assert y.grad_fn._saved_self is reference()


def test_a_transforms_tensor_can_be_unwrapped_and_left():
    x, seen = torch.ones(()), []

    def fn(y):
        with _private.outside_func_transforms():
            outside = torch.ones(())
        seen.extend([_private.is_wrapped(y), _private.is_wrapped(outside)])
        seen.append(_private.unwrapped(y) is x)
        return y

    torch.func.grad(fn)(x)
    assert seen == [True, False, True]


def test_a_backward_knows_which_nodes_it_needs():
    x, y = (torch.ones((), requires_grad=True) for _ in range(2))
    a, b, seen = x.sin(), y.sin(), []
    (total := a + b).register_hook(
        lambda _: seen.extend(_private.will_run(z.grad_fn) for z in (a, b))
    )
    torch.autograd.grad(total, x)
    assert seen == [True, False]
    assert _private.tensor_hooks(total)
    assert not _private.tensor_hooks(a)


def test_global_hooks_of_buffers_and_forwards_are_in_their_tables():
    module = torch.nn.modules.module
    with (
        module.register_module_buffer_registration_hook(print),
        module.register_module_forward_hook(repr),
    ):
        assert print in _private.GLOBAL_BUFFER_HOOKS.values()
        assert repr in _private.GLOBAL_FORWARD_HOOKS.values()


@pytest.mark.slow
@pytest.mark.parametrize(
    "call",
    [
        "rc.forward(rc.alternate([torch.sin]), (x, x), memory=rc.Store())[0]",
        "rc.scan(lambda c, _: (c.sin(), None), x, length=2, memory=rc.Store())[0]",
    ],
    ids=["forward", "scan"],
)
def test_the_compiler_can_be_the_first_to_load_the_backend(call):
    script = (
        "import torch, revcore as rc\n"
        f"torch.compile(lambda x: {call}, backend='eager', fullgraph=True)(torch.ones(2))"
    )
    result = python("-c", script)
    assert result.returncode == 0, result.stderr


def test_a_custom_node_can_be_made_to_hand_out_the_very_weight():
    seen, weight = [], nn.Parameter(torch.ones(2))

    class Keeps(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.clone()

    def pack(x):
        seen.append(_private.is_custom_save())
        return x.detach()

    def by_another_name(function):
        return function(weight)

    with saved_tensors_hooks(pack, lambda x: x), Functions():
        y, _, _ = Keeps.apply(weight), weight.sin(), by_another_name(Keeps.apply)
    assert seen == [True, False, True]
    assert y.grad_fn.saved_tensors[0] is not weight
    y.grad_fn.__class__ = _private.with_own_weights(type(y.grad_fn))
    assert y.grad_fn.saved_tensors[0] is weight


def test_modes_can_be_pushed_and_popped_without_entering_them():
    x, functions, operations = torch.ones(2), Functions(), Operations()
    _private.push_function_mode(functions)
    _private.push_dispatch_mode(operations)
    x.sin()
    _private.pop_dispatch_modes(0)
    _private.pop_function_mode()
    x.sin()
    assert (functions.count, operations.count) == (1, 1)


def test_compiling_a_module_in_place_sets_its_override():
    module = nn.Identity()
    module.compile(backend="eager")
    assert vars(module)[_private.CALL_OVERRIDE] is _private.call_override(module)


def test_torchs_own_operators_tag_their_draws():
    rand = torch.ops.aten.rand.default
    assert rand.namespace in _private.OWN_NAMESPACES
    assert torch.Tag.nondeterministic_seeded in rand.tags


@pytest.mark.slow
def test_a_traced_checkpoint_can_be_made_an_ordinary_call():
    torch.compiler.reset()
    inside, outside = [], []

    @_private.run_while_tracing
    def uncheck():
        node, graph = _private.traced_checkpoint()
        inside.extend(x.target for x in graph.nodes)
        _private.leave_unchecked(node)

    def model(x):
        y = checkpoint(lambda x: x.sin(), x, use_reentrant=False)
        uncheck()
        return y

    def backend(graph, _):
        outside.extend(x.target for x in graph.graph.nodes)
        return graph

    x = torch.zeros((), requires_grad=True)
    torch.compile(model, backend=backend, fullgraph=True)(x).backward()
    assert x.grad == 1
    assert "sin" in inside
    assert torch.ops.higher_order.wrap in outside
    assert torch.ops.higher_order.tag_activation_checkpoint not in outside


def test_collectives_are_counted_by_group():
    dist = torch.distributed
    assert _private.collectives_made() == {}
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        other, before = dist.new_group(), _private.collectives_made()
        dist.all_reduce(torch.ones(1, device="cpu"), group=other)
        after = _private.collectives_made()
        assert [group for group in after if after[group] != before[group]] == [other]
    finally:
        dist.destroy_process_group()


def test_a_node_shows_what_it_has_saved():
    x = torch.ones(2, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda _: "packed", lambda _: x):
        node = x.clamp(min=0.5).grad_fn
    assert _private.saved_by(node, "self") == "packed"
    assert [_private.saved_by(node, k) for k in ("min", "max", "mask")] == [
        0.5,
        None,
        None,
    ]


def test_a_reductions_node_shows_its_axes():
    node = torch.ones(2, 3, 4, requires_grad=True).amax((0, -1)).grad_fn
    assert _private.reduced_axes(node, 3) == {0, 2}


def test_a_call_can_be_made_outside_the_running_transforms():
    seen = []

    def look(x):
        _private.untransformed(lambda: seen.append(_private.in_func_transform()))
        seen.append(_private.in_func_transform())
        return x

    torch.vmap(look)(torch.ones(2))
    assert seen == [False, True]


def test_a_mode_can_look_into_a_python_function():
    seen = []

    class Looking(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func.__name__)
            return func(*args, **(kwargs or {}))

    x, weight = torch.ones(3, 1, 2), torch.ones(6, 2)
    rest = None, None, None, False, 0.0, weight[:2], None
    attend = _private.looked_into(torch.nn.functional.multi_head_attention_forward)
    with Looking():
        attend(x, x, x, 2, 1, weight, *rest, need_weights=False)
    assert "scaled_dot_product_attention" in seen


def test_attention_says_whether_it_will_make_its_scores():
    q = torch.ones(1, 2, 16, 16)
    assert _private.attention_is_fused(q, q, q)
    with sdpa_kernel(SDPBackend.MATH):
        assert not _private.attention_is_fused(q, q, q)


def defined_in(path):
    for statement in ast.parse(path.read_text()).body:
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            yield statement.name
        elif isinstance(statement, ast.AnnAssign):
            yield statement.target.id
        elif isinstance(statement, ast.Assign):
            target = statement.targets[0]
            yield from (x.id for x in getattr(target, "elts", [target]))


def test_every_name_is_defined_once_and_used_and_tested():
    folder = Path(_private.__file__).parent
    files = set(folder.glob("*.py")) - {folder / "names.py"}
    names = [name for path in files for name in defined_in(path)]
    assert len(names) == len(set(names))
    offered = {name for name in names if not name.startswith("_")} - {"F"}
    for paths in folder.parent.rglob("*.py"), [Path(__file__)]:
        text = "".join(path.read_text() for path in paths)
        assert not offered - set(re.findall(r"_private\.(\w+)", text))
