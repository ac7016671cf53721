"""`wrap` on pretrained models, and with the libraries around them.

It downloads, so only `nox -s pretrained` runs it.
"""

import contextlib
import runpy
from pydoc_data.topics import topics

import datasets
import peft
import pytest
import torch
import transformers
import trl

import revcore as rc
from revcore.torch import wrap
from tests.examples import EXAMPLES
from tests.harness.on_torch import peak_bytes
from tests.torch.wrap.models import error, gradient

# The libraries warn of their own deprecations. revcore's warnings stay errors.
pytestmark = pytest.mark.filterwarnings("ignore", "error::RuntimeWarning")

EXAMPLE = runpy.run_path(EXAMPLES / "finetune.py")
NAME = EXAMPLE["NAME"]


def load(lora, dtype=torch.float32, layers=4):
    """The pretrained model's first layers."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=dtype)
    model.model.layers = model.model.layers[:layers]
    model.config.num_hidden_layers = layers
    if lora:
        config = peft.LoraConfig(
            target_modules=lora, init_lora_weights=False, task_type="CAUSAL_LM"
        )
        model = peft.get_peft_model(model, config)
    return model.to(torch.get_default_device()).train()


def examples(count, length):
    ids = EXAMPLE["tokenise"](NAME, topics["specialnames"], count * length)[0]
    rows = [row[: length - 7 * i].tolist() for i, row in enumerate(ids.split(length))]
    return datasets.Dataset.from_dict({"input_ids": rows, "labels": rows})


def trained_weights(model):
    return torch.cat(
        [p.detach().flatten() for p in model.parameters() if p.requires_grad]
    )


@pytest.mark.parametrize("lora", [None, "all-linear", ["q_proj", "lm_head"]], ids=str)
@pytest.mark.parametrize("budget", [None, "260MiB"])
def test_gradients_are_the_unwrapped_models(lora, budget):
    model, ids = load(lora), torch.tensor([examples(1, 512)[0]["input_ids"]])

    def loss():
        return model(input_ids=ids, labels=ids).loss

    want = gradient(model, loss)
    with wrap(model, **{"memory": rc.Budget(budget)} if budget else {}) as handle:
        assert error(gradient(model, loss), want) < 1e-5
        assert "never made whole" in repr(handle)
        assert budget or "parts tiled" in repr(handle)


def test_bfloat16_weights_are_as_accurate_as_without():
    ids = torch.tensor([examples(1, 512)[0]["input_ids"]])
    exact, model = load(None), load(None, torch.bfloat16)
    want = gradient(exact, lambda: exact(ids, labels=ids).loss)
    plain = error(gradient(model, lambda: model(ids, labels=ids).loss), want)
    with wrap(model):
        ours = error(gradient(model, lambda: model(ids, labels=ids).loss), want)
    # The head's gradients are rounded twice: as products, and once they are scaled.
    assert ours < 2**0.5 * plain


def test_adapters_may_be_added_after_wrap():
    model, ids = load(None), torch.tensor([examples(1, 128)[0]["input_ids"]])
    handle = wrap(model)
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))
    model(input_ids=ids, labels=ids).loss.backward()
    assert "never made whole" in repr(handle)


def fit(trainer_type, config_type, model, folder, wrapped, length, **options):
    """The losses that a trainer logs, how far the weights moved, and the peak."""
    tokeniser = transformers.AutoTokenizer.from_pretrained(NAME)
    defaults = {
        "max_steps": 2,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "eval_strategy": "steps",
        "eval_steps": 1,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "optim": "sgd",
        "learning_rate": 0.1,
        "bf16": False,
        "use_cpu": torch.get_default_device().type == "cpu",
    }
    start = trained_weights(model)
    with wrap(model) if wrapped else contextlib.nullcontext() as handle:
        trainer = trainer_type(
            model=model,
            args=config_type(str(folder), **defaults | options),
            train_dataset=examples(8, length),
            eval_dataset=examples(1, 32),
            processing_class=tokeniser,
            data_collator=transformers.DataCollatorForSeq2Seq(tokeniser),
        )
        peak = peak_bytes(trainer.train)
        about = repr(handle)
    log = trainer.state.log_history
    losses = [row[key] for row in log for key in ("loss", "eval_loss") if key in row]
    return torch.tensor(losses), trained_weights(model) - start, peak, about


TRAINER = {
    "lora": ("all-linear", {}, 1e-4),
    "full": (None, {}, 1e-4),
    "fused AdamW": (
        ["q_proj"],
        {"optim": "adamw_torch_fused", "learning_rate": 1e-3},
        1e-2,
    ),
    "label smoothing": (["q_proj"], {"label_smoothing_factor": 0.1}, 1e-4),
    "bfloat16": (["q_proj"], {"bf16": True}, 5e-2),
}


@pytest.mark.parametrize("name", TRAINER)
def test_trainer_with_accumulation_and_evaluation_between_steps(name, tmp_path):
    """Adam and 16 bits magnify rounding, so their weights agree less closely."""
    lora, options, tolerance = TRAINER[name]
    kinds = transformers.Trainer, transformers.TrainingArguments
    want, got = (
        fit(*kinds, load(lora), tmp_path, wrapped, 192, **options)
        for wrapped in (False, True)
    )
    assert len(got[0]) == 4
    assert error(got[0], want[0]) < tolerance / 10
    assert error(got[1], want[1]) < tolerance
    assert got[2] < (0.6 if lora else 1) * want[2]


def test_sft_trainer(tmp_path, capsys):
    """Against TRL's own checkpointing. Both have its fused head."""
    options = {"max_steps": 1, "gradient_accumulation_steps": 1}
    want, got = (
        fit(
            trl.SFTTrainer,
            trl.SFTConfig,
            load(["q_proj", "v_proj"], layers=30),
            tmp_path,
            wrapped,
            512,
            gradient_checkpointing=not wrapped,
            **options,
        )
        for wrapped in (False, True)
    )
    with capsys.disabled():
        print(f"\nSFTTrainer: {want[2] / 2**20:.0f} MiB, wrapped {got[2] / 2**20:.0f}")
        print(got[3])
    assert error(got[0], want[0]) < 1e-5
    assert error(got[1], want[1]) < 1e-4
    assert got[2] <= 1.02 * want[2]


@pytest.mark.parametrize("options", [[], ["--full"]], ids=["lora", "full"])
def test_the_example_trains(options):
    losses = EXAMPLE["main"](["--length", "24", "--steps", "3", *options])
    assert losses[-1] < losses[0]
