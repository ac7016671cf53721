"""One budget for a whole step."""

import pytest
import torch
import transformers
from torch import nn

import revcore as rc
from revcore.torch import wrap
from tests.torch.models import count_calls
from tests.torch.wrap.models import Block, Model, assert_same, gradients, peak, tokens


class Translator(Model):
    def __init__(self):
        super().__init__(32, 1024, 8)
        self.encoder = nn.ModuleList(Block(32) for _ in range(8))

    def forward(self, ids, labels):
        context = self.embed(ids)
        for layer in self.encoder:
            context = layer(context)
        x = self.embed(labels) + context
        for layer in self.layers:
            x = layer(x)
        return nn.functional.cross_entropy(self.head(x + context).mT, labels)


MODELS = {
    "decoder": lambda: Model(32, 1024, 16),
    "tied": lambda: Model(32, 8192, 12, tied=True),
    "two stacks": Translator,
}


def count_layers(model):
    return count_calls(*(m.mix for m in model.modules() if isinstance(m, Block)))


@pytest.mark.parametrize("size", [5, 8, 20])
@pytest.mark.parametrize("name", MODELS)
def test_it_holds_from_the_first_step_at_any_length(name, size):
    model, budget = MODELS[name](), size * 2**20
    with wrap(model, memory=rc.Budget(budget)):
        peaks = [peak(model, tokens(2, length)) for length in (400, 90, 640)]
    assert 0.6 * budget < max(peaks) <= 1.05 * budget


@pytest.mark.parametrize("name", MODELS)
def test_gradients(name):
    model, ids = MODELS[name]().double(), tokens(2, 256)
    want = gradients(model, lambda: model(ids, ids))
    with wrap(model, memory=rc.Budget("5MiB")):
        assert_same(gradients(model, lambda: model(ids, ids)), want)


def test_a_new_length_costs_no_more_evaluations_than_a_known_one():
    model, counts = MODELS["decoder"](), []
    calls = count_layers(model)
    with wrap(model, memory=rc.Budget("6MiB")):
        for _ in range(2):
            model(ids := tokens(2, 512), ids).backward()
            counts.append(len(calls) - sum(counts))
    assert 16 < counts[0] <= counts[1]


def test_nothing_is_recomputed_if_all_fits():
    model, ids = MODELS["two stacks"](), tokens(2, 256)
    calls = count_layers(model)
    with wrap(model, memory=rc.Budget(2 * peak(model, ids))) as handle:
        calls.clear()
        model(ids, ids).backward()
        assert len(calls) == 16
        assert "the budget has room" in repr(handle)


def test_two_forwards_share_it():
    model, ids = MODELS["decoder"](), tokens(2, 256)
    with wrap(model, memory=rc.Budget("6MiB")):
        twice = peak(model, ids, lambda *a: model(*a) + model(*a))
    assert twice <= 1.05 * 6 * 2**20


def test_offloaded_states_are_not_charged(tmp_path):
    model, ids = Model(32, 1024, 24), tokens(2, 512)
    calls = count_layers(model)
    with wrap(model, memory=rc.Budget("3.5MiB", offload=tmp_path)):
        model(ids, ids).backward()
    assert len(calls) <= 2 * 24
    calls.clear()
    with wrap(model, memory=rc.Budget("3.5MiB")):
        model(ids, ids).backward()
    assert len(calls) > 2 * 24


def test_too_small_a_budget_raises_in_the_forward_and_spoils_nothing():
    model = MODELS["decoder"]()
    with wrap(model, memory=rc.Budget("1MiB")):
        with pytest.raises(ValueError, match=r"too small.*least possible"):
            model(ids := tokens(8, 512), ids)
        model(ids := tokens(1, 64), ids).backward()
    assert type(model.head(torch.ones(64, 32))) is torch.Tensor


@pytest.mark.parametrize(("tied", "size"), [(False, "0.9MiB"), (True, "1.9MiB")])
def test_an_embeddings_gradients_are_a_floor(tied, size):
    wrap(model := Model(32, 8192, tied=tied), memory=rc.Budget(size))
    with pytest.raises(ValueError, match=r"too small for .* embedding's"):
        model(tokens(), tokens())


def test_what_is_kept_outside_the_layers_counts():
    model = Model()
    model.norm = nn.Sequential(*(nn.Tanh() for _ in range(300)))
    wrap(model, memory=rc.Budget("1MiB"))
    with pytest.raises(ValueError, match="outside its layers"):
        model(tokens(2, 64))


@pytest.mark.parametrize("size", [34, 38, 44])
def test_it_counts_a_trained_bias_that_all_layers_share(size):
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 3, "num_heads": 4}
    config = transformers.T5Config(
        vocab_size=101, decoder_start_token_id=0, attn_implementation="eager", **sizes
    )
    model, ids = transformers.T5ForConditionalGeneration(config), tokens(2, 352)

    def run(ids, labels):
        return model(ids, attention_mask=ids > 5, labels=labels).loss

    with wrap(model, memory=rc.Budget(size * 2**20)):
        assert peak(model, ids, run) <= size * 2**20
