"""Fine-tune pretrained GPT-2 in less memory, in full or with LoRA, on Torch.

The model is Hugging Face's, unmodified. `wrap` recomputes its layers, and `chunked`
keeps the logits from existing all at once. It needs `transformers`, and `peft` for
`--lora`; the first run downloads 550 MB.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers
from torch.nn.functional import cross_entropy

import revcore as rc
from revcore.torch import wrap

NAME = "openai-community/gpt2"


def load(lora):
    """The model, with its dropout on."""
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME)
    if lora:
        import peft

        config = peft.LoraConfig(
            target_modules=["c_attn"], lora_dropout=0.1, fan_in_fan_out=True
        )
        model = peft.get_peft_model(model, config)
    return model.train()


def tokenise(text, length):
    """The start of `text`, as a batch of one."""
    tokeniser = transformers.AutoTokenizer.from_pretrained(NAME)
    return tokeniser(
        text, truncation=True, max_length=length, return_tensors="pt"
    ).input_ids


def next_token_loss(model, ids, chunks):
    def head(hidden, targets):
        return cross_entropy(model.lm_head(hidden), targets, reduction="none")

    # A replay would write to the key-value cache again, so `wrap` refuses one.
    hidden = model.transformer(ids, use_cache=False).last_hidden_state
    losses = rc.chunked(head, chunks)(
        hidden[:, :-1].flatten(0, 1), ids[:, 1:].flatten()
    )
    return losses.mean()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lora", action="store_true", help="train only adapters")
    parser.add_argument("--text", type=Path, help="by default, from Python's manual")
    parser.add_argument("--length", type=int, default=256, help="tokens, 1024 at most")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--chunks", type=int, default=8, help="of the loss head")
    parser.add_argument("--budget", help="for the layers, such as 200MiB")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args(argv)

    torch.manual_seed(0)
    text = args.text.read_text(encoding="utf-8") if args.text else topics["execmodel"]
    ids = tokenise(text, args.length).to(args.device)
    model = load(args.lora).to(args.device)
    memory = rc.Budget(args.budget) if args.budget else rc.Checkpoint()
    wrap(model.transformer.h, memory=memory)

    trained = [p for p in model.parameters() if p.requires_grad]
    optimiser = torch.optim.AdamW(trained, lr=3e-3 if args.lora else 5e-5)
    losses = []
    for step in range(args.steps):
        loss = next_token_loss(model, ids, args.chunks)
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        losses.append(loss.item())
        print(f"step {step}: loss {losses[-1]:.3f}", flush=True)
    return losses


if __name__ == "__main__":
    main()
