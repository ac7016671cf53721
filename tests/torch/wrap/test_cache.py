"""A training step leaves out a cache that nobody asked for, but never in silence."""

import copy
import pickle

import pytest
import torch
from torch.nn.parallel.scatter_gather import gather
from torch.utils._pytree import tree_map_only

from revcore.torch import wrap
from tests.torch.wrap.models import assert_same, gradients, tokens
from tests.torch.wrap.zoo import llama

# The newest name of the argument is `cache`, and most programs use the older one.
pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")

USES = {
    "newest name": lambda model, ids, cache: model(ids, cache=cache),
    "forward": lambda model, ids, cache: model(ids, past_key_values=cache),
    "by position": lambda model, ids, cache: model(ids, None, None, cache),
    "inner model": lambda model, ids, cache: model.model(ids, past_key_values=cache),
    "no_grad": torch.no_grad()(
        lambda model, ids, cache: model.eval()(ids, past_key_values=cache)
    ),
    "copied": lambda model, ids, cache: model(
        ids, past_key_values=copy.deepcopy(cache)
    ),
    "generate": lambda model, ids, cache: model.generate(
        ids, past_key_values=cache, max_new_tokens=1, pad_token_id=0
    ),
    "length": lambda model, ids, cache: cache.get_seq_length(),
    "layer": lambda model, ids, cache: cache[0],
    "layers": lambda model, ids, cache: list(cache),
    "gathered": lambda model, ids, cache: len(gather([cache, cache], "cpu")),
    "pickled": lambda model, ids, cache: len(pickle.loads(pickle.dumps(cache))),
    "from a tuple": lambda model, ids, cache: model(
        ids, cache=model(ids, return_dict=False)[1]
    ),
}


@pytest.mark.parametrize("use", USES)
def test_using_a_cache_that_was_left_out_names_the_way_to_have_one(use):
    wrap(model := llama())
    cache = model(ids := tokens()).past_key_values
    with pytest.raises(RuntimeError, match="use_cache=True"):
        USES[use](model, ids, cache)


@pytest.mark.parametrize("options", [{"use_cache": True}, {"return_dict": False}])
def test_a_second_forward_sees_the_first_ones_cache(options):
    model, ids = llama().double(), tokens()

    def loss():
        cache = model.model(ids[:, :5], **options)[1]
        return model(ids[:, 5:], past_key_values=cache).logits.logsumexp(-1).sum()

    want = gradients(model, loss)
    with wrap(model):
        assert_same(gradients(model, loss), want)


def test_the_output_has_the_plain_models_items_and_can_be_passed_on():
    model, ids = llama(), tokens()
    want = list(model(ids, labels=ids))
    with wrap(model):
        output = model(ids, labels=ids)
    assert list(output) == want
    assert list(tree_map_only(torch.Tensor, torch.detach, output)) == want
    cache = output.past_key_values
    for passed in gather([cache, cache], "cpu"), pickle.loads(pickle.dumps(cache)):
        assert type(passed) is type(cache)


def test_what_a_subclass_adds_to_the_output_stays():
    plain = llama()

    class Own(type(plain)):
        def forward(self, input_ids, use_cache=None):
            output = super().forward(input_ids, use_cache=use_cache)
            output["aux_loss"], output.note = 1, 2
            return output

    wrap(model := Own(plain.config))
    output = model(tokens())
    assert (output["aux_loss"], output.note) == (1, 2)


def test_a_model_whose_config_has_no_cache_gives_none():
    wrap(model := llama())
    model.config.use_cache = False
    assert model(tokens()).past_key_values is None
