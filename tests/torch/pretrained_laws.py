"""`wrap` on pretrained GPT-2. It downloads, so only `nox -s pretrained` runs it."""

import runpy
from functools import partial

import pytest
import torch

import revcore as rc
from revcore.torch import wrap
from tests.examples import EXAMPLES
from tests.harness import ROUNDING

EXAMPLE = runpy.run_path(EXAMPLES / "gpt2.py")
TEXT = (
    "A reversible network rebuilds the input of each layer from its output, and so on."
)


@pytest.fixture(scope="module", params=[False, True], ids=["full", "lora"])
def model(request):
    torch.manual_seed(0)
    model = EXAMPLE["load"](lora=request.param).to(torch.get_default_device())
    for name, p in model.named_parameters():
        if "lora_B" in name:  # At zero, it would give `lora_A` no gradient to compare.
            torch.nn.init.normal_(p, std=0.02)
    return model


@pytest.fixture(scope="module")
def ids():
    return EXAMPLE["tokenise"](TEXT, 16).to(torch.get_default_device())


def own_loss(model, ids):
    return model(input_ids=ids, labels=ids, use_cache=False).loss


def gradients(model, loss, seed=1):
    torch.manual_seed(seed)
    return torch.autograd.grad(
        loss(), [p for p in model.parameters() if p.requires_grad]
    )


@pytest.fixture(scope="module")
def unwrapped(model, ids):
    return gradients(model, lambda: own_loss(model, ids))


def test_dropout_is_on_and_every_weight_has_a_gradient(model, ids, unwrapped):
    other = gradients(model, lambda: own_loss(model, ids), seed=2)
    assert not any(map(torch.equal, other, unwrapped))


@pytest.mark.parametrize(
    "memory",
    [rc.Checkpoint(), rc.Checkpoint(3), rc.Budget("16MiB")],
    ids=["Checkpoint", "slots", "Budget"],
)
def test_gradients_are_the_unwrapped_models_bit_for_bit(model, ids, unwrapped, memory):
    layers, calls = model.transformer.h, []
    with (
        wrap(layers, memory=memory),
        layers[0].mlp.register_forward_hook(lambda *_: calls.append(None)),
    ):
        got = gradients(model, lambda: own_loss(model, ids))
    assert len(calls) > 1
    assert all(map(torch.equal, got, unwrapped))


def sliced_by_hand(model, ids):
    hidden = model.transformer(ids, use_cache=False).last_hidden_state[0, :-1]
    logits = torch.cat([model.lm_head(part) for part in hidden.tensor_split(4)])
    return torch.nn.functional.cross_entropy(logits, ids[0, 1:])


def test_a_chunked_head_is_the_models_own_sliced_by_hand(model, ids):
    """Slicing changes how logits near -100 round, and the gradients by 2e-4 with it."""
    chunked = partial(EXAMPLE["next_token_loss"], model, ids, 4)
    want = gradients(model, lambda: sliced_by_hand(model, ids))
    with wrap(model.transformer.h):
        got = gradients(model, chunked)
    for ours, theirs in zip(got, want, strict=True):
        assert (ours - theirs).norm() <= ROUNDING["float32"] * theirs.norm()
    torch.manual_seed(1)
    loss = chunked().item()
    torch.manual_seed(1)
    assert loss == pytest.approx(own_loss(model, ids).item(), rel=ROUNDING["float32"])


@pytest.mark.parametrize("options", [[], ["--lora"]], ids=["full", "lora"])
def test_the_example_trains(options):
    losses = EXAMPLE["main"](["--length", "24", "--steps", "5", *options])
    assert losses[-1] < losses[0]
