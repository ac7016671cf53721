"""`wrap`, on models that run their own loops, against their own gradients."""

import copy
import gc
import math
import operator
import pickle
import weakref
from collections import OrderedDict, UserDict
from dataclasses import dataclass
from functools import partial

import pytest
import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import revcore as rc
from revcore.torch import wrap
from tests.harness.on_torch import peak_bytes
from tests.torch.models import WIDTH, count_calls, data, grads, mlp

STRATEGIES = {
    "Reverse": rc.Reverse(),
    "Checkpoint": rc.Checkpoint(),
    "slots": rc.Checkpoint(2),
    "roomy": rc.Budget("1GB"),
}
strategies = pytest.mark.parametrize("name", [*STRATEGIES, "tight"])


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.f = mlp(nn.Dropout(0.2), nn.BatchNorm1d(16))

    def forward(self, x, context=None, *, extras=None):
        y = self.f(x if context is None else x * context)
        return x + y * (extras or {"gain": 1})["gain"], y.square().mean(), "label"


def chained(model, x):
    for layer in model.layers:
        x = layer(x)[0]
    return x.sin().sum()


def with_arguments_and_side_outputs(model, x):
    context, total = model.stem(x), 0
    for layer in model.layers:
        x, aux, label = layer(
            x, context.tanh(), extras={"gain": context[:, :1], "name": "x"}
        )
        total = total + aux
        assert label == "label"
    return x.sin().sum() + total


def skipping_layers(model, x):
    for layer in model.layers:
        if torch.rand(()) < 0.6:
            x = layer(x=x)[0]
    return x.sin().sum()


def with_code_between(model, x):
    for i, layer in enumerate(model.layers):
        x = layer(x)[0]
        x = [x, x.roll(1, 0), x][i % 3]
        if i % 3 == 2:
            x.mul_(0.5)
    return x.sin().sum()


def densely_connected(model, x):
    older = x
    for layer in model.layers:
        x, older = layer(x, older.tanh() if older is x else older)[0].tanh(), x
    return x.sin().sum()


def looping_twice_and_in_two_towers(model, x):
    towers = []
    for x in (x, -x):  # noqa: B020
        for layer in [*model.layers, *model.layers[:3]]:
            x = layer(x)[0]
        towers.append(x)
    return (towers[0] * towers[1]).sin().sum()


def only_an_early_side_output(model, x):
    losses = []
    for layer in model.layers:
        x, aux, _ = layer(x)
        losses.append(aux)
    return losses[3]


LOOPS = [
    chained,
    with_arguments_and_side_outputs,
    skipping_layers,
    with_code_between,
    densely_connected,
    looping_twice_and_in_two_towers,
    only_an_early_side_output,
]


class Model(nn.Module):
    def __init__(self, loop=chained, depth=9):
        super().__init__()
        torch.manual_seed(0)
        self.loop, self.stem = loop, mlp()
        self.layers = nn.ModuleList(Layer() for _ in range(depth))

    def forward(self, x):
        return self.loop(self, x)


def train(model, lengths=(50, 60, 50, 50)):
    torch.manual_seed(1)
    for rows in lengths:
        model(data(rows)[0]).backward()
    return grads(model), model.state_dict(), torch.rand(2)


@pytest.mark.slow
@strategies
@pytest.mark.parametrize("loop", LOOPS)
def test_dynamic_graphs_bit_for_bit(loop, name):
    model = Model(loop)
    wrap(model.layers, memory=STRATEGIES.get(name, rc.Budget(150_000)))
    torch.testing.assert_close(train(model), train(Model(loop)), rtol=0, atol=0)


def peak(model, x):
    for p in model.parameters():
        p.grad = torch.zeros_like(p)
    return peak_bytes(lambda: model(x).backward())


def test_memory():
    x, stored = data(4096)[0], peak(Model(depth=36), data(4096)[0])
    for memory, most in [
        (rc.Checkpoint(), 0.25),
        (rc.Checkpoint(3), 0.08),
        (rc.Reverse(), 0.2),
    ]:
        with wrap((model := Model(depth=36)).layers, memory=memory):
            assert peak(model, x) < most * stored


@pytest.mark.slow
@pytest.mark.parametrize("loop", [chained, skipping_layers, with_code_between])
@pytest.mark.parametrize("share", [0.2, 0.6])
def test_a_budget_holds_from_the_first_call(loop, share):
    x, model = data(4096)[0], Model(loop, 24)
    budget = int(share * peak(Model(depth=24), x))
    with wrap(model.layers, memory=rc.Budget(budget)):
        assert max(peak(model, x) for _ in range(3)) <= 1.05 * budget


class Conditioned(nn.Module):
    def __init__(self):
        super().__init__()
        self.f = mlp()

    def forward(self, time, x, rest):
        return self.f(x * time) + rest, rest.tanh()


def conditioned(model, x):
    time, rest = x[:1, :1], -x
    for layer in model.layers:
        x, rest = layer(time, x, rest)
        x = x / 2
    return x.sum()


def test_a_budget_counts_the_arguments_that_it_holds():
    x, model = data(4096)[0], Model(conditioned)
    model.layers = nn.ModuleList(Conditioned() for _ in range(16))
    budget = peak(model, x) // 2
    with wrap(model.layers, memory=rc.Budget(budget)):
        assert max(peak(model, x) for _ in range(2)) <= 1.05 * budget


def recurrent(model, x):
    for _ in range(model.turns):
        x = model.layers[0](x)[0]
    return x.sum()


def test_one_layer_called_many_times():
    x, model = data(4096)[0], Model(recurrent, 1)
    model.turns = 24
    stored = peak(model, x)
    with wrap(model.layers):
        assert peak(model, x) < 0.25 * stored
    with wrap(model.layers, memory=rc.Budget(stored // 3)):
        model.turns = 1
        peak(model, x)
        model.turns = 24
        assert max(peak(model, x) for _ in range(2)) <= 1.05 * stored / 3


def test_autocast_may_differ_from_layer_to_layer():
    def loop(model, x):
        for i, layer in enumerate(model.layers):
            with torch.autocast(x.device.type, torch.bfloat16, enabled=i != 1):
                x = layer(x)[0]
        return x.sum()

    plain, wrapped = Model(loop).float(), Model(loop).float()
    wrap(wrapped.layers)
    for model in (plain, wrapped):
        torch.manual_seed(0)
        model(data(dtype=torch.float32)[0]).backward()
    torch.testing.assert_close(grads(wrapped), grads(plain), rtol=0, atol=0)


def test_a_cache_that_is_a_bare_tensor_is_refused_by_name():
    class Caching(nn.Module):
        def forward(self, x, cache):
            return x * cache.add_(1)

    wrap([layer := Caching()])
    with pytest.raises(TypeError, match="`cache`, a Tensor"):
        layer(data()[0].requires_grad_(), torch.zeros(WIDTH))


def test_an_impossible_budget_raises_in_the_forward():
    with (
        wrap((model := Model()).layers, memory=rc.Budget(1000)),
        pytest.raises(ValueError, match="least possible"),
    ):
        model(data(50)[0])


def calls(model):
    count = count_calls(model.layers[0].f)
    train(model, [5])
    del model.layers[0].f.forward
    return len(count)


def test_the_handle_undoes_it_and_pickles_are_plain():
    model = Model()
    keys, handle = list(model.state_dict()), wrap(model.layers)
    assert list(model.state_dict()) == keys
    assert [
        calls(m)
        for m in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model)))
    ] == [2, 2, 1]
    with pytest.raises(ValueError, match=r"Layer 0 \(Layer\) is wrapped already"):
        wrap(model.layers)
    loss = model(data()[0])
    handle.remove()
    handle.remove()
    loss.backward()
    assert calls(model) == 1


@pytest.mark.parametrize("layers", [abs, [], [abs], None])
def test_what_is_not_a_list_of_layers(layers):
    with pytest.raises(TypeError, match="list of modules"):
        wrap(layers)


@strategies
@pytest.mark.parametrize("loop", [with_arguments_and_side_outputs, densely_connected])
def test_a_forward_that_is_dropped_leaks_nothing(loop, name):
    model = Model(loop)
    wrap(model.layers, memory=STRATEGIES.get(name, rc.Budget(150_000)))
    gc.disable()
    try:
        for _ in range(2):
            x = data(50)[0].requires_grad_()
            model(x)
            alive, x = weakref.ref(x), None
            assert alive() is None
    finally:
        gc.enable()


def test_layers_that_write_their_input_or_take_integers():
    def gradients(wrapped):
        torch.manual_seed(0)
        model = nn.Sequential(
            nn.Embedding(5, WIDTH).double(),
            nn.ReLU(True),
            mlp(),
            nn.ELU(inplace=True),
            mlp(),
        )
        if wrapped:
            wrap(model, memory=rc.Reverse())
        model(torch.arange(5)).sum().backward()
        return grads(model)

    torch.testing.assert_close(gradients(True), gradients(False), rtol=0, atol=0)


def hugging_face(name):
    torch.manual_seed(0)
    ids = torch.randint(50, (2, 12))
    text = {
        "input_ids": ids,
        "labels": ids,
        "attention_mask": (torch.arange(12) < torch.tensor([[12], [9]])).long(),
        "use_cache": False,
    }
    sizes = {"hidden_size": 16, "num_hidden_layers": 5, "num_attention_heads": 2}
    if name == "gpt2":
        config = transformers.GPT2Config(
            vocab_size=50, bos_token_id=0, eos_token_id=0, **sizes
        )
        model = transformers.GPT2LMHeadModel(config)
        return model, model.transformer.h, text
    if name == "llama":
        config = transformers.LlamaConfig(
            vocab_size=50, intermediate_size=32, attention_dropout=0.1, **sizes
        )
        model = transformers.LlamaForCausalLM(config)
        return model, model.model.layers, text
    config = transformers.ViTConfig(
        image_size=8,
        patch_size=2,
        intermediate_size=32,
        hidden_dropout_prob=0.1,
        **sizes,
    )
    model = transformers.ViTForImageClassification(config)
    layers = next(m for m in model.modules() if isinstance(m, nn.ModuleList))
    return (
        model,
        layers,
        {"pixel_values": torch.randn(2, 3, 8, 8), "labels": torch.tensor([0, 1])},
    )


@pytest.mark.slow
@strategies
@pytest.mark.parametrize("architecture", ["gpt2", "llama", "vit"])
def test_hugging_face_models_with_dropout(architecture, name):
    def gradients(wrapped):
        model, layers, batch = hugging_face(architecture)
        if wrapped:
            wrap(layers, memory=STRATEGIES.get(name, rc.Budget(130_000)))
        for _ in range(2):
            model.train()(**batch).loss.backward()
        return grads(model)

    torch.testing.assert_close(gradients(True), gradients(False), rtol=0, atol=0)


@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_a_key_value_cache_is_filled_once_and_generation_works(architecture):
    def gradients():
        torch.manual_seed(0)
        output = model.train()(**batch | {"use_cache": True})
        found = torch.autograd.grad(output.loss, list(model.parameters()))
        assert output.past_key_values.get_seq_length() == 12
        return found

    model, layers, batch = hugging_face(architecture)
    want = gradients()
    wrap(layers, memory=rc.Checkpoint(2))
    torch.testing.assert_close(gradients(), want, rtol=0, atol=0)
    with torch.no_grad():
        assert (
            model.eval()(
                batch["input_ids"], use_cache=True
            ).past_key_values.get_seq_length()
            == 12
        )


def test_an_argument_that_has_every_attribute():
    class Config:
        def __getattr__(self, name):
            return None

    class Layer(nn.Linear):
        def forward(self, x, config):
            return super().forward(x)

    rc.torch.wrap([layer := Layer(2, 2)], memory=rc.Reverse())
    layer(torch.ones(2), Config()).sum().backward()
    assert torch.equal(layer.bias.grad, torch.ones(2))


@dataclass(frozen=True, slots=True)
class Features:
    hidden: torch.Tensor
    name: str = "x"


class Carrying(nn.Linear):
    """Takes a dataclass, files a tensor in a mapping, and passes a bias through."""

    def forward(self, features, shared, bias):
        x = super().forward(features.hidden)
        shared["keys"] = x.tanh() + shared.get("keys", 0) * (len(shared) < 3)
        shared[len(shared)] = None
        return Features(x.sin() * shared["keys"] + bias[: len(x), :WIDTH]), bias


def carrying(model, x):
    features, shared, bias = Features(x), model.mapping(), model.stem(x).repeat(1, 32)
    for layer in model.layers:
        features, bias = layer(features, shared, bias)
    return features.hidden.sum() + shared["keys"].sum() * len(shared)


@strategies
@pytest.mark.parametrize("mapping", [dict, UserDict, OrderedDict])
def test_dataclasses_updated_mappings_and_tensors_passed_through(mapping, name):
    def build():
        model = Model(carrying)
        model.layers = nn.ModuleList(Carrying(WIDTH, WIDTH).double() for _ in range(9))
        model.mapping = mapping
        return model

    wrap((model := build()).layers, memory=STRATEGIES.get(name, rc.Budget(800_000)))
    torch.testing.assert_close(train(model), train(build()), rtol=0, atol=0)


class Biased(nn.Linear):
    def forward(self, x, bias):
        return torch.softmax(x @ x.mT + bias, -1) @ super().forward(x), bias


def transformer_layers():
    make = partial(nn.TransformerEncoderLayer, 64, 4, 256, batch_first=True)
    return [make() for _ in range(12)], (torch.randn(4, 64, 64, requires_grad=True),)


def biased_layers():
    x = torch.randn(512, 8, requires_grad=True)
    return [Biased(8, 8) for _ in range(24)], (x, torch.zeros(512, 512))


@pytest.mark.parametrize("memory", [{}, {"memory": rc.Checkpoint()}], ids=str)
@pytest.mark.parametrize("build", [transformer_layers, biased_layers])
def test_no_more_memory_than_checkpointing_each_layer(build, memory):
    def step(call):
        state = inputs
        for layer in layers:
            state = call(layer, *state)
            state = state if isinstance(state, tuple) else (state,)
        state[0].sum().backward()

    layers, inputs = build()
    built_in = partial(step, partial(checkpoint, use_reentrant=False))
    built_in()
    theirs = peak_bytes(built_in)
    with wrap(layers, **memory):
        ours = peak_bytes(lambda: step(operator.call))
    # The margin is for the guard's sketches.
    assert ours <= 1.02 * theirs


@pytest.mark.parametrize(
    "start", [Features, lambda x: x + 0j], ids=["dataclass", "complex"]
)
def test_slots_hold_for_other_kinds_of_state(start):
    class Block(nn.Linear):
        def forward(self, x):
            if isinstance(x, Features):
                return Features(super().forward(x.hidden).tanh())
            return (x * self.bias).sin()

    def step():
        state = start(x)
        for layer in layers:
            state = layer(state)
        getattr(state, "hidden", state).abs().sum().backward()

    layers, x = (
        [Block(8, 8) for _ in range(36)],
        torch.randn(1024, 8, requires_grad=True),
    )
    stored = peak_bytes(step)
    with wrap(layers, memory=rc.Checkpoint(2)):
        assert peak_bytes(step) < 0.3 * stored


def test_jagged_states_are_right_and_said_to_be_kept():
    def gradients():
        state = torch.nested.nested_tensor_from_jagged(x, torch.tensor([0, 3, 9]))
        return torch.autograd.grad(
            model(state).values().sum(), [x, *model.parameters()]
        )

    model = nn.Sequential(
        *(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(4))
    )
    x = torch.randn(9, 8, requires_grad=True)
    want = gradients()
    with (
        wrap(model, memory=rc.Checkpoint(2)),
        pytest.warns(RuntimeWarning, match="nested"),
    ):
        torch.testing.assert_close(gradients(), want, rtol=0, atol=0)


def test_code_after_a_layer_may_write_its_input():
    def loop(model, x):
        x = model.stem(x)
        for layer in model.layers:
            x += layer(x)
        return x.sum()

    def build():
        model = Model(loop)
        model.stem = nn.Linear(WIDTH, WIDTH).double()
        model.layers = nn.ModuleList(nn.Sequential(nn.Tanh(), mlp()) for _ in range(4))
        return model

    wrap((model := build()).layers)
    torch.testing.assert_close(train(model), train(build()), rtol=0, atol=0)


def test_a_budget_is_not_charged_for_a_constant_table():
    table = torch.randn(50_000, WIDTH, dtype=torch.float64)

    def loop(model, x):
        for layer in model.layers:
            x = layer(x, table[: len(x)])[0]
        return x.sum()

    x, model = data(512)[0], Model(loop)
    with wrap(model.layers, memory=rc.Budget(2 * peak(model, x))):
        assert calls(model) == 1


@pytest.mark.parametrize("slots", [1, 2, 3, 5])
def test_slots_take_the_fewest_evaluations(slots):
    model = Model(depth=24)
    count = count_calls(*(layer.f for layer in model.layers))
    with wrap(model.layers, memory=rc.Checkpoint(slots)):
        train(model, [5])
    # Griewank and Walther's optimum, and then one recording of each layer.
    r = next(r for r in range(24) if math.comb(slots + r, r) >= 24)
    fewest = r * 24 - math.comb(slots + r, slots + 1) + 24
    assert len(count) == fewest


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_scripted_and_lazy_layers():
    def build():
        torch.manual_seed(0)
        scripted = torch.jit.script(nn.Sequential(nn.Linear(4, 4), nn.Tanh()))
        return nn.Sequential(scripted, nn.LazyLinear(4), nn.Linear(4, 4))

    def gradients(model):
        model(torch.ones(2, 4))
        model(torch.ones(2, 4)).sum().backward()
        return grads(model)

    want = gradients(build())
    with wrap(model := build()):
        torch.testing.assert_close(gradients(model), want, rtol=0, atol=0)
        assert b"revcore" not in pickle.dumps(model[1])
    assert type(model[1]) is nn.Linear


def test_a_call_that_fails_can_be_made_again():
    def loop(model, x):
        for layer in model.layers:
            with pytest.raises(TypeError):
                layer(x, "no tensor")
            x = layer(x)[0]
        return x.sum()

    wrap((model := Model(loop)).layers, memory=rc.Budget(150_000))
    torch.testing.assert_close(train(model), train(Model(loop)), rtol=0, atol=0)


@pytest.mark.parametrize(
    "block",
    [
        lambda: [nn.Linear(64, 64), nn.ReLU()],
        lambda: [nn.Conv1d(64, 64, 1), nn.BatchNorm1d(64), nn.ReLU(inplace=True)],
    ],
    ids=["linear", "convolutional"],
)
def test_a_flat_sequence_of_operations_is_within_a_state_of_the_tuned_built_in(block):
    model = nn.Sequential(*(layer for _ in range(16) for layer in block()))
    x = torch.randn(32, 64, 64, requires_grad=True)
    want = torch.autograd.grad(model(x).square().sum(), x)
    built_in = partial(checkpoint_sequential, model, 4, use_reentrant=False)
    model(x).sum().backward()
    theirs = peak_bytes(lambda: built_in(x).sum().backward())
    with wrap(model):
        assert torch.autograd.grad(model(x).square().sum(), x)[0].equal(want[0])
        assert peak_bytes(lambda: model(x).sum().backward()) <= theirs + x.nbytes
