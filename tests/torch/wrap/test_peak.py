"""`plan` says what sets a wrapped model's peak. The tests read its text, as a user does.

Each size is checked against the allocator's own count, or against arithmetic on shapes.
"""

import re

import matplotlib.figure
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import revcore as rc
from revcore.torch import wrap
from tests.harness.on_torch import peak_bytes
from tests.torch.offload.test_store import LiveBytes

from .models import Model, peak, tokens

SIZE = r"[\d.]+ (?:B|KiB|MiB|GiB)"
ROUNDING = 0.01  # A size is printed with three digits.
WORKSPACE = 0.03  # Kernels' own temporaries, which only the allocator sees.
ESTIMATE = 0.2  # The share by which a saving may fall short of its estimate.


def nbytes(size):
    number, unit = size.split()
    return float(number) * 1024 ** ["B", "KiB", "MiB", "GiB"].index(unit)


def section(plan, heading):
    """The columns of each indented line under that heading."""
    lines = re.search(rf"{heading}.*\n((?: .*\n)*)", str(plan))
    rows = lines[1].splitlines() if lines else []
    return [re.split(" {2,}", row.strip()) for row in rows]


def alive(plan):
    """The bytes at the peak, by module and operation."""
    return {tuple(row[1:3]): nbytes(row[0]) for row in section(plan, "Alive then")}


def total(plan, name):
    (size,) = (size for size, what in section(plan, "Training") if name in what)
    return nbytes(size)


def advice(plan, words):
    """The least and the most that the advice with those words claims, and its text."""
    rows = [*section(plan, "To lower that"), *section(plan, "To lower the rest")]
    ((claim, action),) = (row for row in rows if words in row[1])
    sizes = list(map(nbytes, re.findall(SIZE, claim)))
    return 0 if claim.startswith("up to") else sizes[0], sizes[-1], action


def assert_saves(plan, words, before, after):
    least, most, _ = advice(plan, words)
    assert before - after > 0.05 * before
    assert (1 - ESTIMATE) * least <= before - after <= (1 + ESTIMATE) * most


def planned(model, ids, **options):
    return rc.plan(model, (ids, ids), **options)


def wrapped(model, **options):
    wrap(model, **options)
    return model


class Adapted(nn.Module):
    """An MLP with a narrow trained path beside it, as LoRA makes."""

    def __init__(self, width):
        super().__init__()
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.a, self.b = nn.Linear(width, 2, False), nn.Linear(2, 4 * width, False)

    def forward(self, x):
        return self.down(F.gelu(self.up(x) + self.b(self.a(x))))


def adapted(*sizes):
    model = Model(*sizes, part=Adapted)
    for name, weight in model.named_parameters():
        weight.requires_grad = name.endswith((".a.weight", ".b.weight"))
    return model


class Sorting(Model):
    """A model whose loss needs the logits whole, unless it `slices` them first."""

    slices = False

    def forward(self, ids, labels):
        logits = super().forward(ids)
        logits = logits[:, -1] if self.slices else logits
        return logits.sort(0).values.square().mean()


class Biased(nn.Module):
    """Its large arrays are the same for any batch."""

    def __init__(self, width):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, x):
        positions = torch.arange(x.shape[1]) * self.scale
        return (positions[:, None] - positions).cos().softmax(-1)[:, :1] * x


@pytest.mark.parametrize(
    ("make", "memory"),
    [
        (Model, rc.Reverse()),
        (Model, rc.Store()),
        (Model, rc.Checkpoint(2)),
        (Model, rc.Budget("6MiB")),
        (adapted, rc.Reverse()),
    ],
    ids=["default", "store", "checkpoint", "budget", "adapters"],
)
def test_the_listed_sizes_are_those_that_the_allocator_sees(make, memory):
    model, ids = wrapped(make(32, 1024, 4), memory=memory), tokens(2, 512)
    plan = planned(model, ids)
    assert plan.peak == pytest.approx(peak(model, ids), rel=WORKSPACE)
    assert sum(alive(plan).values()) == pytest.approx(plan.peak, rel=ROUNDING)
    assert total(plan, "activations") == pytest.approx(plan.peak, rel=ROUNDING)


@pytest.mark.parametrize("make", [Model, adapted])
def test_the_weights_gradients_and_optimiser_are_those_of_a_real_step(make):
    model, ids = wrapped(make(32, 512, 2)), tokens()
    plan = planned(model, ids)
    model(ids, ids).backward()
    trained = [p for p in model.parameters() if p.requires_grad]
    adam = torch.optim.Adam(trained)
    adam.step()
    for name, tensors in {
        "weights and": model.parameters(),
        "gradients": [p.grad for p in trained],
        "optimiser": [x for own in adam.state.values() for x in own.values() if x.ndim],
    }.items():
        want = sum(x.nbytes for x in tensors)
        assert total(plan, name) == pytest.approx(want, rel=ROUNDING)


class Quantised(nn.Parameter):
    """It has its scales beside its data, as the weights of bitsandbytes do."""


def test_tensors_that_are_made_of_several_are_counted_by_their_parts():
    model, ids = wrapped(Model()), tokens()
    before = total(planned(model, ids), "weights and")
    model.codes = Quantised(torch.zeros(4096, dtype=torch.uint8), requires_grad=False)
    model.codes.scales = torch.ones(512)
    jagged = torch.nested.nested_tensor([torch.ones(2048)], layout=torch.jagged)
    model.register_buffer("jagged", jagged)
    model.register_buffer("sparse", torch.eye(256).to_sparse())
    added = 4096 + 512 * 4 + 2048 * 4 + 256 * (4 + 2 * 8)
    got = total(planned(model, ids), "weights and")
    assert got == pytest.approx(before + added, rel=ROUNDING)


def test_a_step_that_starts_with_no_gradients_takes_as_much_less_as_is_said():
    model, ids = wrapped(Model(64, 512, 4)), tokens(2, 128)
    plan = planned(model, ids)
    less = nbytes(re.search(f"otherwise ({SIZE}) less", str(plan))[1])
    fresh = peak_bytes(lambda: model(ids, ids).backward())
    want = plan.peak + total(plan, "gradients") - less
    assert fresh == pytest.approx(want, rel=WORKSPACE)


def test_stored_activations_are_named_by_module_and_operation():
    model, ids = wrapped(Model(32, 1024, 4)), tokens(2, 256)
    plan = planned(model, ids, memory=rc.Store())
    wide, logits = 512 * 128 * 4, 512 * 1024 * 4
    assert "falls in the backward of the model itself, at `cross_entropy`" in str(plan)
    assert alive(plan).items() >= {
        (("(model)", "cross_entropy: whole logits"), logits),
        (("(model)", "cross_entropy backward: whole logits"), 2 * logits),
        (("layers.*.mlp.gate", "linear"), 4 * wide),
        (("layers.*.mlp", "silu"), 4 * wide),
    }


def test_kept_inputs_tiles_and_a_replay_are_named():
    model, ids = wrapped(Model(32, 101, 4)), tokens(2, 1024)
    plan = planned(model, ids)
    state = 2048 * 32 * 4
    assert "falls in the backward of layers.3" in str(plan)
    assert alive(plan)["layers.*", "kept inputs"] == 4 * state
    assert alive(plan)["layers.3.drop", "dropout"] == state
    assert alive(plan)["layers.3.mlp", "linear backward, in tiles"] > 0


def test_inputs_that_come_back_from_a_disk_are_named(tmp_path):
    model, ids = wrapped(Model(32, 101, 4)), tokens(2, 512)
    plan = planned(model, ids, memory=rc.Reverse(offload=tmp_path))
    (size,) = (size for key, size in alive(plan).items() if "offloading" in key)
    assert size == 3 * 1024 * 32 * 4  # The one in use, and two on their way.


@pytest.mark.slow
def test_compiled_code_is_named_as_such_and_casts_doubt_on_the_peak():
    model, ids = wrapped(Model(32, 101, 2)), tokens(2, 256)
    torch.compiler.reset()
    plan = planned(torch.compile(model, backend="aot_eager"), ids)
    assert "the backward of layers.1, at `compiled code`" in str(plan)
    assert "may be far off" in str(plan)
    assert "may be far off" not in str(planned(model, ids))


def live_peak(model, ids):
    """For a step in which another thread frees arrays, which `peak` would miss."""
    with LiveBytes() as live:
        model(ids, ids).backward()
    return live.peak


@pytest.mark.parametrize(
    ("words", "measure"), [("Checkpoint", peak), ("offload", live_peak)]
)
def test_the_strategy_that_is_advised_keeps_fewer_inputs(
    words, measure, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    model, ids = Model(16, 101, 24, part=nn.LayerNorm), tokens(2, 512)
    with wrap(model):
        plan, before = planned(model, ids), measure(model, ids)
    (code,) = re.findall("`memory=(.*)`", advice(plan, words)[2])
    with wrap(model, memory=eval(code)):
        assert_saves(plan, words, before, measure(model, ids))
        assert code not in str(planned(model, ids))


def test_fewer_slots_are_not_advised_where_each_input_must_be_kept():
    model, ids = Model(16, 101, 24, part=nn.LayerNorm), tokens(2, 512)
    layers = model.layers

    def forward(ids, labels):
        x = model.embed(ids)
        for layer in layers:
            x = layer(x) / 2
        return x.square().mean()

    wrap(layers)
    model.forward = forward
    plan = planned(model, ids)
    assert "Checkpoint" not in str(plan)
    assert "offload" in str(plan)


@pytest.mark.parametrize("memory", [rc.Store(), rc.Budget("8MiB")], ids=repr)
def test_the_default_is_advised_over_a_strategy_that_stores(memory):
    model, ids = Model(32, 512, 6), tokens(2, 256)
    with wrap(model, memory=memory):
        plan, before = planned(model, ids), peak(model, ids)
    with wrap(model):
        assert_saves(plan, "rc.Reverse()", before, peak(model, ids))


@pytest.mark.parametrize(
    ("batch", "words", "half"),
    [
        ((4, 256), "Halve the batch", (2, 256)),
        ((1, 1024), "Halve the length", (1, 512)),
    ],
)
def test_half_of_the_input_saves_what_is_said(batch, words, half):
    model, ids = wrapped(Model(32, 101, 3), memory=rc.Store()), tokens(*batch)
    plan = planned(model, ids)
    assert_saves(plan, words, peak(model, ids), peak(model, tokens(*half)))


def test_half_of_the_batch_is_not_advised_where_the_batch_does_not_matter():
    model, ids = wrapped(Model(4, 11, 2, part=Biased)), tokens(2, 512, 11)
    assert peak(model, ids[:1]) > 0.95 * peak(model, ids)
    assert "Halve" not in str(planned(model, ids))


def test_wrapping_the_whole_model_tiles_the_logits():
    model, ids = Model(16, 2048, 2), tokens(2, 256)
    with wrap(model.layers):
        plan, before = planned(model, ids), peak(model, ids)
    with wrap(model):
        assert_saves(plan, "Wrap the whole model", before, peak(model, ids))
        assert "whole" not in str(planned(model, ids))


def test_the_operation_that_needs_the_logits_whole_is_named():
    model, ids = wrapped(Sorting(16, 2048, 2)), tokens(2, 256)
    with pytest.warns(RuntimeWarning, match="`sort` needs"):
        plan, before = planned(model, ids), peak(model, ids)
    model.slices = True
    assert_saves(plan, "slice the logits before `sort`", before, peak(model, ids))


def test_a_weight_whose_gradient_sets_the_peak_is_named():
    model, ids = wrapped(Model(32, 8192, 2, tied=True)), tokens(2, 32)
    plan, before = planned(model, ids), peak(model, ids)
    assert "a weight's gradient" in next(iter(alive(plan)))[1]
    model.head.weight.requires_grad = False
    assert_saves(plan, "weights of shape [8192, 32]", before, peak(model, ids))


def held_for_training(model, ids, optimiser):
    """The bytes of the weights, the gradients and the optimiser's state after a step."""
    trained = [p for p in model.parameters() if p.requires_grad]
    model(ids, ids).backward()
    (optimiser := optimiser(trained)).step()
    state = [x for own in optimiser.state.values() for x in own.values()]
    held = [*model.parameters(), *(p.grad for p in trained), *state]
    return sum(x.nbytes for x in held)


def test_the_advice_on_weights_saves_what_is_said():
    ids, adam = tokens(1, 8), torch.optim.Adam
    full, frozen = wrapped(Model(64, 512, 2, Adapted)), wrapped(adapted(64, 512, 2))
    plan, before = planned(full, ids), held_for_training(full, ids, adam)
    factored = held_for_training(full, ids, torch.optim.Adafactor)
    assert_saves(plan, "Adafactor", before, factored)
    with_adapters = held_for_training(frozen, ids, adam)
    assert_saves(plan, "LoRA", before, with_adapters)

    plan = planned(frozen, ids)
    assert "LoRA" not in str(plan)
    for weight in frozen.parameters():
        weight.data = weight.data if weight.requires_grad else weight.data.bfloat16()
    with torch.autocast(ids.device.type, torch.bfloat16):
        narrow = held_for_training(frozen, ids, adam)
    assert_saves(plan, "bfloat16", with_adapters, narrow)


def test_the_plot_shows_what_the_text_lists():
    model, ids = wrapped(Model(32, 1024, 4), memory=rc.Store()), tokens(2, 128)
    plan = planned(model, ids)
    axes = plan.plot(matplotlib.figure.Figure().subplots())
    labels = {text.get_text() for text in axes.get_legend().get_texts()}
    assert labels == {"  ".join(row[:3]) for row in section(plan, "Alive then")}
    heights = sorted(bar.get_height() * 2**20 for bar in axes.patches)
    assert heights == pytest.approx(sorted(alive(plan).values()), rel=ROUNDING)
    assert set(axes.texts[0].get_text().splitlines()) < set(str(plan).splitlines())


def test_the_copies_that_autocast_makes_of_weights_are_named():
    model, ids = wrapped(Model(64, 101, 3), memory=rc.Store()), tokens(1, 8)
    model.requires_grad_(False).embed.requires_grad_()
    with torch.autocast(ids.device.type, torch.bfloat16):
        plan = planned(model, ids)
    assert alive(plan)["layers.*.mlp.up", "linear: a weight's copy"] == 3 * 256 * 64 * 2


def test_a_model_on_the_meta_device_is_counted_as_a_real_one_is():
    want = planned(wrapped(Model(32, 1024, 2), memory=rc.Store()), tokens(2, 128))
    with torch.device("meta"):
        model, ids = wrapped(Model(32, 1024, 2), memory=rc.Store()), tokens(2, 128)
    got = planned(model, ids)
    assert section(got, "Training") == section(want, "Training")


def test_a_trial_leaves_the_handle_as_it_was():
    model, ids = Model(32, 1024, 2), tokens(2, 128)
    before = str(handle := wrap(model))
    planned(model, ids)
    rc.check(model, (ids, ids))
    assert str(handle) == before
    model(ids, ids).backward()
    assert str(handle) != before


def test_a_model_with_no_loss_is_said_to_have_been_given_one():
    model, ids = wrapped(Model()), tokens()
    assert "gave no loss" in str(rc.plan(model, ids))
    assert "gave no loss" not in str(planned(model, ids))
