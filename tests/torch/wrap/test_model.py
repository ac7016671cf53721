"""What `wrap` finds in a model, what it says, and that it stays on."""

import copy
import io
import itertools

import pytest
import torch
import transformers
from torch import nn

import revcore as rc
from revcore.torch import wrap
from tests.torch.wrap import zoo
from tests.torch.wrap.models import (
    Block,
    Logits,
    Model,
    assert_same,
    gradients,
    peak,
    tokens,
)
from tests.torch.wrap.zoo import llama


class Holder(nn.Module):
    def __init__(self, **children):
        super().__init__()
        for name, child in children.items():
            self.add_module(name, child)

    def forward(self, x):
        return x


def blocks(count, width=8):
    return [Block(width) for _ in range(count)]


def stage(width):
    return Holder(blocks=nn.Sequential(*blocks(3, width)), down=nn.Linear(width, width))


def routed():
    return Holder(mix=nn.Linear(8, 8), experts=nn.ModuleList(blocks(4)))


STRUCTURES = {
    "towers": (
        lambda: Holder(
            a=Holder(h=nn.ModuleList(blocks(2))), b=Holder(h=nn.ModuleList(blocks(3)))
        ),
        ["stack a.h: 2 x Block", "stack b.h: 3 x Block"],
    ),
    "stages": (
        lambda: Holder(stages=nn.ModuleList([stage(8), stage(16)])),
        ["stack stages.0.blocks: 3 x Block", "stack stages.1.blocks: 3 x Block"],
    ),
    "experts": (
        lambda: Holder(h=nn.ModuleList([routed(), routed()])),
        ["stack h: 2 x Holder"],
    ),
    "pairs": (
        lambda: Holder(h=nn.ModuleList(nn.ModuleList(blocks(2)) for _ in range(2))),
        ["stack h.0: 2 x Block", "stack h.1: 2 x Block"],
    ),
    "sequence": (
        lambda: nn.Sequential(nn.Linear(8, 8), nn.Sequential(*blocks(3))),
        ["stack: 1 x Linear, 3 x Block"],
    ),
    "attributes": (
        lambda: Holder(stem=nn.Linear(8, 8), one=Block(8), two=Block(8)),
        ["stack: 2 x Block"],
    ),
    "torch": (
        lambda: nn.Transformer(8, 2, 2, 3, 16, batch_first=True),
        [
            "stack encoder.layers: 2 x TransformerEncoderLayer",
            "stack decoder.layers: 3 x TransformerDecoderLayer",
        ],
    ),
}


@pytest.mark.parametrize("name", STRUCTURES)
def test_the_stacks_that_it_finds(name):
    build, want = STRUCTURES[name]
    lines = repr(wrap(build())).splitlines()
    assert [line.split(";")[0].strip() for line in lines if "  stack" in line] == want


def test_the_handle_prints_what_was_done_and_left_alone():
    handle = wrap(model := Model(32))
    model(ids := tokens(2, 512), ids)
    assert repr(handle).splitlines() == [
        "Model: keeps each layer's input",
        "  stack layers: 3 x Block; token-wise parts tiled",
        "  head head: 101 scores for each token, never made whole",
        "  left alone, as they are in no stack: embed, norm",
    ]


def test_it_says_when_nothing_can_be_saved():
    with pytest.warns(RuntimeWarning, match="saves nothing"):
        assert "Nothing can be saved" in repr(wrap(nn.Linear(2, 2)))


class Outer(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x)


def test_a_sequential_language_model_has_its_head_found():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(101, 8), *blocks(3), nn.Linear(8, 101)).double()
    model, ids = Outer(model), tokens()

    def loss():
        return nn.functional.cross_entropy(model(ids).mT, ids)

    want = gradients(model, loss)
    with wrap(model), Logits(101, 24) as logits:
        assert_same(gradients(model, loss), want)
    assert not logits.were_made


def test_remove_restores_everything():
    model = Model()
    before = [(type(m), set(vars(m))) for m in model.modules()]
    with wrap(model):
        model(tokens(), tokens()).backward()
        for part in (model, model.layers):
            with pytest.raises(ValueError, match="wrapped already"):
                wrap(part)
    assert [(type(m), set(vars(m))) for m in model.modules()] == before


def test_a_copy_is_wrapped_has_its_own_weights_and_can_be_wrapped_afresh():
    model, ids = Model(32, 2048), tokens(2, 256)
    plain = peak(model, ids)
    with wrap(model):
        twin = copy.deepcopy(model)
    want = gradients(model, lambda: model(ids, ids))
    nn.init.zeros_(model.layers[0].mix.weight)
    assert_same(gradients(twin, lambda: twin(ids, ids)), want, 1e-5)
    assert peak(twin, ids) < 0.2 * plain
    wrap(twin.layers).remove()
    wrap(twin).remove()
    assert peak(twin, ids) == plain


def test_a_replica_runs_its_own_weights_and_is_wrapped():
    def replicate(module):
        """What `nn.DataParallel` does for each device. Doubling stands for the copy."""
        replica = module._replicate_for_data_parallel()
        replica._modules = {k: replicate(child) for k, child in module._modules.items()}
        for name, p in module._parameters.items():
            setattr(replica, name, p if p is None else 2 * p)
        return replica

    model, ids = Model(16, 2048).double(), tokens(2, 256)
    want = gradients(model, lambda: replicate(model)(ids, ids))
    plain = peak(model, ids, replicate(model))
    with wrap(model):
        assert_same(gradients(model, lambda: replicate(model)(ids, ids)), want)
        assert peak(model, ids, replicate(model)) < 0.2 * plain


def test_pickles_and_saved_models_do_not_name_revcore(tmp_path):
    model, ids = llama(), tokens()
    keys = list(model.state_dict())
    wrap(model)
    model(ids, labels=ids).loss.backward()
    assert list(model.state_dict()) == keys
    torch.save(model, file := io.BytesIO())
    model.save_pretrained(tmp_path)
    for data in (file.getvalue(), *(path.read_bytes() for path in tmp_path.iterdir())):
        assert b"revcore" not in data
    file.seek(0)
    for loaded in (
        torch.load(file, weights_only=False),
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(ids.device),
    ):
        assert type(loaded) is transformers.LlamaForCausalLM
        assert_same(loaded.train()(ids).logits, model(ids).logits + 0, 1e-6)


def test_only_a_training_steps_cache_is_turned_off():
    model, ids = llama(), tokens()
    options = {"max_new_tokens": 3, "do_sample": False, "pad_token_id": 100}
    want = model.generate(ids, **options)
    wrap(model)
    assert "no cache" in repr(model(ids).past_key_values)
    assert "no cache" in repr(model.model(ids).past_key_values)
    assert model(ids, use_cache=True).past_key_values.get_seq_length() == 11
    assert torch.equal(model.generate(ids, **options), want)
    assert model.eval()(ids).past_key_values.get_seq_length() == 11


def test_hidden_states_and_attentions_are_captured_once():
    def loss():
        output = model(
            ids, labels=ids, output_hidden_states=True, output_attentions=True
        )
        sides = *output.hidden_states, *output.attentions
        assert len(sides) == 5
        return output.loss + sum(x.square().mean() for x in sides)

    model, ids = llama(), tokens(4, 160)
    model.set_attn_implementation("eager")
    want = gradients(model, loss)
    with wrap(model, memory=rc.Checkpoint(1)):
        assert_same(gradients(model, loss), want, 1e-5)


def whole(model, **options):
    return torch.compile(model, backend="aot_eager", **options)


def in_place(model):
    model.compile(backend="aot_eager")
    return model


def layers_in_place(model):
    for layer in model.layers:
        layer.compile(backend="aot_eager")
    return model


def each_layer(model):
    model.layers = nn.ModuleList(map(whole, model.layers))
    return model


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The .grad attribute")
@pytest.mark.parametrize("order", ["wrap first", "compile first"])
@pytest.mark.parametrize("how", [whole, in_place, layers_in_place, each_layer])
def test_it_stays_on_under_the_compiler(how, order):
    torch.compiler.reset()
    model, ids = Model(16, 2048, 8).double(), tokens(2, 256)
    want, plain = gradients(model, lambda: model(ids, ids)), peak(model, ids)
    for layer in model.layers:
        layer.norm.forward = lambda x, f=layer.norm.forward: (
            f(x) + (not torch.compiler.is_compiling())
        )  # Shows if a layer, or its replay, is not compiled.
    if order == "wrap first":
        wrap(model)
        compiled = how(model)
    else:
        wrap(compiled := how(model))
    assert_same(gradients(model, lambda: compiled(ids, ids)), want)
    assert peak(model, ids, compiled) < 0.15 * plain
    torch.manual_seed(1)
    with torch.no_grad():
        assert_same(compiled(ids, ids), want[0])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The .grad attribute")
def test_a_full_graph_checkpoints_each_layer_and_says_so():
    torch.compiler.reset()
    model, ids = Model(16, depth=6).double(), tokens(2, 256)
    want, plain = gradients(model, lambda: model(ids, ids)), peak(model, ids)
    wrap(model)
    compiled = whole(model, fullgraph=True)
    with pytest.warns(RuntimeWarning, match="fullgraph"):
        assert_same(gradients(model, lambda: compiled(ids, ids)), want)
    assert peak(model, ids, compiled) < 0.5 * plain


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The .grad attribute")
def test_a_compiled_loss_gets_the_logits():
    torch.compiler.reset()
    model, ids = Model().double(), tokens()
    loss = whole(lambda z: z.sin().sum())
    want = gradients(model, lambda: loss(model(ids)))
    with wrap(model):
        assert_same(gradients(model, lambda: loss(model(ids))), want)


@pytest.mark.parametrize("labels", [True, False], ids=["loss", "logits"])
def test_check_and_plan_take_a_wrapped_model(labels):
    model, ids = Model(32, 2048, 6), tokens(2, 512)
    inputs = {"ids": ids, "labels": ids} if labels else ids
    wrap(model)
    before = torch.get_rng_state()
    report, plan = rc.check(model, inputs), rc.plan(model, inputs)
    assert torch.equal(torch.get_rng_state(), before)
    assert all(p.grad is None for p in model.parameters())
    assert report.ok
    assert len(report.steps) == len(plan.steps) == 6
    assert report.peak < 0.2 * report.stored_peak
    assert plan.steps[5][1:] == ("recomputed from its input, tiled", 2 * 512 * 32 * 4)
    assert plan.peak == pytest.approx(peak(model, ids), rel=0.3)
    roomy = rc.plan(model, inputs, memory=rc.Budget("1GB"))
    assert roomy.extra_compute == 0 < plan.extra_compute < 1
    assert {row.treatment for row in roomy.steps} == {"stored"}


def test_check_finds_a_layer_that_does_not_repeat_itself():
    model, gains = Model(), itertools.count(1)
    model.layers[1].drop.forward = lambda x: x * next(gains)
    wrap(model)
    report = rc.check(model, (tokens(), tokens()))
    assert not report.ok
    assert [r.step for r in report.steps if r.error > r.tolerance] == [
        "Step 1 (Block in layers)"
    ]


def test_check_and_plan_take_a_container():
    steps = rc.alternate(nn.Linear(4, 4) for _ in range(6))
    container = rc.torch.Sequential(steps, memory=rc.Checkpoint(2), split_axis=1)
    x = torch.randn(3, 8)
    assert rc.check(container, x).ok
    assert rc.plan(container, x) == rc.plan(
        steps, x.chunk(2, 1), memory=rc.Checkpoint(2)
    )
    assert rc.plan(container, x, memory=rc.Reverse()) == rc.plan(steps, x.chunk(2, 1))


SAMPLE = """Llama Gemma2 Gemma3n Gemma4 Granite Cohere Mixtral Mamba OPT""".split()


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        *(f"{name}ForCausalLM" for name in SAMPLE),
        "GPT2LMHeadModel",
        "T5ForConditionalGeneration",
        "BartForConditionalGeneration",
        "BertForMaskedLM",
    ],
)
def test_a_sample_of_transformers(name):
    verdict, about = zoo.trial(name)
    assert verdict == "tiled", about
