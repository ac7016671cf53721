"""`wrap` on models from timm and diffusers, which only `nox -s vision` installs."""

import diffusers
import pytest
import timm
import torch
import transformers

from revcore.torch import wrap
from tests.harness.on_torch import peak_bytes
from tests.torch.wrap.models import error, gradient

# The libraries warn of their own deprecations. revcore's warnings stay errors.
pytestmark = pytest.mark.filterwarnings("ignore", "error::RuntimeWarning")


def vision_tower():
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 4}
    sizes |= {"num_attention_heads": 2}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(
            image_size=64, patch_size=4, **sizes
        ),
        text_config=transformers.LlamaConfig(vocab_size=999, **sizes),
        image_token_index=998,
    )
    model, ids = (
        transformers.LlavaForConditionalGeneration(config),
        torch.randint(998, (2, 300)),
    )
    ids[:, :256], images = 998, torch.randn(2, 3, 64, 64)
    return model, lambda: model(input_ids=ids, pixel_values=images, labels=ids).loss


def from_timm(name):
    def build():
        model = timm.create_model(name, drop_path_rate=0.1)
        images = torch.randn(4, 3, 224, 224)
        return model, lambda: model(images).sin().sum()

    return build


def unet():
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(32, 32, 64, 64), cross_attention_dim=16, norm_num_groups=8
    )
    x, text = torch.randn(2, 4, 32, 32), torch.randn(2, 7, 16)
    return model, lambda: model(x, 5, text).sample.sin().sum()


def diffusion_transformer():
    model = diffusers.DiTTransformer2DModel(4, 16, num_layers=6, sample_size=32)
    x, labels = torch.randn(4, 4, 32, 32), torch.arange(4)
    return model, lambda: model(x, labels, labels).sample.sin().sum()


TIMM = (
    "vit_tiny_patch16_224 convnext_atto swin_tiny_patch4_window7_224 resnet26".split()
)
OTHERS = {name: from_timm(name) for name in TIMM} | {
    build.__name__: build for build in (vision_tower, unet, diffusion_transformer)
}


@pytest.mark.parametrize("name", OTHERS)
def test_models_of_other_libraries(name, capsys):
    torch.manual_seed(0)
    model, loss = OTHERS[name]()

    def peak():
        for p in model.parameters():
            p.grad = torch.zeros_like(p)
        return peak_bytes(lambda: loss().backward()) / 2**20

    want, plain = gradient(model.train(), loss), peak()
    with wrap(model) as handle:
        assert error(gradient(model, loss), want) < 1e-5
        ours, about = peak(), repr(handle)
    for enable in ("set_grad_checkpointing", "enable_gradient_checkpointing"):
        getattr(model, enable, lambda: None)()
    getattr(model, "activation_checkpointing_enable", lambda: None)()
    theirs = peak()
    with capsys.disabled():
        print(
            f"\n{name}: {plain:.1f} MiB, checkpointed {theirs:.1f}, wrapped {ours:.1f}"
        )
    assert ours <= 1.02 * theirs, about
