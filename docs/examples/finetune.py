"""Fine-tune a pretrained language model in a fraction of the memory, on Torch.

The model is Hugging Face's, unmodified, and so is its loss. One line is revcore's. This
needs `transformers`, and `peft` unless `--full`; the first run downloads 270 MB.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers

import revcore as rc

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def load(name, lora):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    if lora:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig())
    return model.train()


def tokenise(name, text, length):
    """The start of `text`, as a batch of one."""
    tokeniser = transformers.AutoTokenizer.from_pretrained(name)
    batch = tokeniser(text, truncation=True, max_length=length, return_tensors="pt")
    return batch.input_ids


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=NAME, help="any causal language model")
    parser.add_argument("--full", action="store_true", help="train all, not adapters")
    parser.add_argument("--text", type=Path, help="by default, from Python's manual")
    parser.add_argument("--length", type=int, default=512, help="in tokens")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--budget", help="for a step's activations, such as 90MiB")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args(argv)

    torch.manual_seed(0)
    text = args.text.read_text(encoding="utf-8") if args.text else topics["execmodel"]
    ids = tokenise(args.model, text, args.length).to(args.device)
    model = load(args.model, lora=not args.full).to(args.device)
    options = {"memory": rc.Budget(args.budget)} if args.budget else {}

    handle = rc.torch.wrap(model, **options)

    trained = [p for p in model.parameters() if p.requires_grad]
    optimiser = torch.optim.AdamW(trained, lr=5e-5 if args.full else 3e-3)
    losses = []
    for step in range(args.steps):
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        losses.append(loss.item())
        print(f"step {step}: loss {losses[-1]:.3f}", flush=True)
    print(handle)
    return losses


if __name__ == "__main__":
    main()
