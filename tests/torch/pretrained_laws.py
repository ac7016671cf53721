"""`wrap` on pretrained models, and with the libraries around them.

It downloads, so only `nox -s pretrained` runs it.
"""

import contextlib
import runpy
import warnings
from functools import partial
from pydoc_data.topics import topics

import pytest
import torch
import transformers

import revcore as rc
from revcore.torch import wrap
from tests.benchmarks import settings
from tests.examples import EXAMPLES
from tests.harness.on_torch import peak_bytes
from tests.torch.wrap import test_settings
from tests.torch.wrap.models import error, gradient

# The libraries warn of their own deprecations. revcore's warnings stay errors.
with warnings.catch_warnings(action="ignore"):
    import datasets
    import peft
    import sentence_transformers
    import trl
    from sentence_transformers.sentence_transformer import losses as st_losses
    from trl.kernels import chunked_logprob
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


def passages(count, length):
    text = topics["specialnames"]
    return [text[i * length : (i + 1) * length] for i in range(count)]


def preferences():
    chosen, rejected = passages(16, 2000)[::2], passages(16, 2000)[1::2]
    return {"prompt": ["Explain: "] * 8, "chosen": chosen, "rejected": rejected}


def reward(completions, **_):
    return [float(sum(map(ord, text)) % 7) for text in completions]


TRL = {
    "SFT": (lambda: {"text": passages(8, 2000)}, {}, {}),
    "DPO": (preferences, {"per_device_train_batch_size": 4}, {}),
    "GRPO": (
        lambda: {"prompt": passages(8, 2000)},
        {"max_completion_length": 8},
        {"reward_funcs": reward},
    ),
}


def first_step(name, folder, wrapped):
    """The peak of a TRL trainer's loss and backward, its gradient, and the handle."""
    data, options, arguments = TRL[name]
    model, found = load(["q_proj", "v_proj"], layers=2), {}
    handle = wrap(model) if wrapped else None

    class Measured(getattr(trl, f"{name}Trainer")):
        def training_step(self, model, inputs, *args):
            inputs = self._prepare_inputs(inputs)  # Generating is not ours to save on.
            self._prepare_inputs = lambda inputs: inputs
            step = partial(super().training_step, model, inputs, *args)
            found["peak"] = peak_bytes(lambda: found.update(loss=step()))
            trained = [p for p in model.parameters() if p.requires_grad]
            found["gradient"] = torch.cat([p.grad.flatten() for p in trained])
            return found["loss"]

    config = getattr(trl, f"{name}Config")(
        str(folder),
        max_steps=1,
        bf16=False,
        use_cpu=torch.get_default_device().type == "cpu",
        report_to=[],
        save_strategy="no",
        **options,
    )
    tokeniser = transformers.AutoTokenizer.from_pretrained(NAME)
    data = datasets.Dataset.from_dict(data())
    Measured(
        model, args=config, train_dataset=data, processing_class=tokeniser, **arguments
    ).train()
    return found["peak"], found["gradient"], handle


@pytest.mark.parametrize("name", TRL)
def test_trls_trainers_with_their_own_checkpointing(
    name, tmp_path, monkeypatch, capsys
):
    """TRL's own head gets small tiles here, so that the layers set the peak."""
    monkeypatch.setattr(chunked_logprob, "TOKEN_CHUNK_SIZE", 64)
    (theirs, want, _), (ours, got, handle) = (
        first_step(name, tmp_path, wrapped) for wrapped in (False, True)
    )
    with capsys.disabled():
        print(
            f"\n{name}: {theirs / 2**20:.0f} MiB, wrapped {ours / 2**20:.0f}\n{handle}"
        )
    assert error(got, want) < 1e-4
    assert ours <= 0.6 * theirs


@pytest.mark.parametrize("name", [k for k, x in settings.SETTINGS.items() if x.needs])
def test_settings_that_need_a_library(name):
    test_settings.holds(name)


def test_a_sentence_transformer(capsys):
    model = sentence_transformers.SentenceTransformer(
        "sentence-transformers/all-MiniLM-L6-v2", device=str(torch.get_default_device())
    ).train()
    pairs = [model.preprocess(passages(16, 1200)[i::2]) for i in range(2)]
    ranking = st_losses.MultipleNegativesRankingLoss(model)

    def loss(_):
        return ranking([dict(features) for features in pairs], None)

    settings.built_in(model)
    theirs, want = settings.step(model, loss)
    with wrap(model) as handle:
        ours, got = settings.step(model, loss)
        with capsys.disabled():
            print(f"\n{theirs / 2**20:.0f} MiB, wrapped {ours / 2**20:.0f}\n{handle}")
    assert error(got, want) < 1e-4
    assert ours <= 0.6 * theirs


@pytest.mark.parametrize("options", [[], ["--full"]], ids=["lora", "full"])
def test_the_example_trains(options):
    losses = EXAMPLE["main"](["--length", "24", "--steps", "3", *options])
    assert losses[-1] < losses[0]
