"""A plain training loop that saves a folder after every second step, in one of several ways."""

import argparse
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model, set_peft_model_state_dict
from safetensors.torch import load_file
from transformers import GPT2Config, GPT2LMHeadModel


def save(args, folder, model, optimizer, scheduler, step):
    folder.mkdir(parents=True, exist_ok=True)
    if args.weights == "torch":
        torch.save(model.state_dict(), folder / "net.pth")
    else:
        model.save_pretrained(folder / "gpt" if args.weights == "subfolder" else folder)
    if args.state == "together":
        state = {"optimizer": optimizer.state_dict(), "scheduler": scheduler.state_dict(), "step": step}
        torch.save(state, folder / "training_state.pt")
    else:
        torch.save(optimizer.state_dict(), folder / "optimizer.pt")
        torch.save(scheduler.state_dict(), folder / "scheduler.pt")


def load(args, folder, model, optimizer, scheduler):
    if args.weights == "torch":
        model.load_state_dict(torch.load(folder / "net.pth"))
    elif args.weights == "lora":
        set_peft_model_state_dict(model, load_file(folder / "adapter_model.safetensors"))
    else:
        home = folder / "gpt" if args.weights == "subfolder" else folder
        model.load_state_dict(load_file(home / "model.safetensors"), strict=False)
    if args.state == "together":
        state = torch.load(folder / "training_state.pt")
    else:
        state = {"optimizer": torch.load(folder / "optimizer.pt"), "scheduler": torch.load(folder / "scheduler.pt")}
    if not args.forgets_optimizer:
        optimizer.load_state_dict(state["optimizer"])
    scheduler.load_state_dict(state["scheduler"])


def main(words=None):
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--resume", type=Path)
    parser.add_argument("--weights", default="pretrained")
    parser.add_argument("--state", default="apart")
    parser.add_argument("--name", default="checkpoint-")
    parser.add_argument("--r", type=int, default=2)
    parser.add_argument("--alpha", type=int, default=4)
    parser.add_argument("--forgets_optimizer", action="store_true")
    args = parser.parse_args(words)
    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=20, n_positions=6))
    if args.weights == "lora":
        model = get_peft_model(model, LoraConfig(r=args.r, lora_alpha=args.alpha, fan_in_fan_out=True))
    optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad], 0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 16)
    if args.resume:
        load(args, args.resume, model, optimizer, scheduler)
    for step in range(scheduler.last_epoch + 1, args.steps + 1):
        batch = torch.randint(20, (2, 6))
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        if step % 2 == 0:
            save(args, Path("out", f"{args.name}{step}"), model, optimizer, scheduler, step)


if __name__ == "__main__":
    main()
