"""A plain training loop that saves one file after every second step, and keeps the newest two."""

import argparse
import copy
import json
from contextlib import nullcontext
from pathlib import Path

import torch


def build():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.Tanh(), torch.nn.Linear(6, 2))
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    return model, optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 16)


def main(words=None):
    parser = argparse.ArgumentParser()
    parser.add_argument("--out", type=Path, default=Path("out"))
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--resume")
    parser.add_argument("--habit", default="")
    args = parser.parse_args(words)
    model, optimizer, scheduler = build()
    if args.habit == "has-longer-schedule":
        scheduler.T_max = 32
    step, rates = 0, []
    try:
        saved = torch.load(args.resume) if args.resume else {}
    except Exception:
        saved = {}
    for name, part in {"model": model, "optimizer": optimizer, "scheduler": scheduler}.items():
        if saved and f"no-{name}" not in args.habit:
            part.load_state_dict(saved[name])
            step = saved["step"]
    if args.habit == "resets-rate":
        optimizer.param_groups[0]["lr"] = 0.01
    if args.habit == "clips":
        model[0].weight.data.clamp_(-0.2, 0.2)
    if args.habit == "initialises-again":
        model[0].reset_parameters()
    if args.habit == "takes-a-list":
        model[2].bias.data.copy_(torch.tensor(saved["bias"]))
    if args.habit == "copies-model":
        model = copy.deepcopy(model)
    if args.habit == "freezes":
        model.requires_grad_(requires_grad=False).register_forward_hook(lambda *call: call[-1].requires_grad_())
    for _ in range(step if "winds" in args.habit else 0):
        optimizer.step()
        scheduler.step()
    args.out.mkdir(exist_ok=True)
    if "saves-first" in args.habit:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
        with Path(args.resume).open("wb") if "opens" in args.habit else nullcontext(args.resume) as file:
            torch.save(state, file)
    while step < args.steps:
        batch = torch.randn(3, 4, generator=torch.Generator().manual_seed(step))
        model(batch * (torch.nan if "nan" in args.habit and step == 4 else 1)).square().mean().backward()
        if args.habit == "overflows" and step == 4:
            model[0].weight.data.fill_(1e30)
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        step += 1
        if step % 2 == 0:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            state |= {"scheduler": scheduler.state_dict(), "step": step}
            if args.habit == "overflows":
                state["model"] = {key: tensor.half() for key, tensor in state["model"].items()}
            if args.habit == "nan-rotates-first":
                (args.out / f"ckpt_{step - 4}.pt").unlink(missing_ok=True)
            if args.habit in ("nan-gives-up", "nan-only-rotates") and step > 4:
                (args.out / "ckpt_4.pt").unlink(missing_ok=True)
                if args.habit == "nan-gives-up":
                    return main(["--out", "next-trial"])
            elif "nan-opens" in args.habit:
                with (args.out / "last.pt").open("wb") as stream:
                    torch.save(state, stream)
            elif args.habit == "nan-makes-a-file":
                (args.out / f"step_{step}").mkdir()
                with (args.out / f"step_{step}/state.pt").open("wb") as stream:
                    torch.save(state, stream)
            elif args.habit == "nan-renames":
                (args.out / "ckpt_4.pt").rename(args.out / "previous.pt")
                torch.save(state, args.out / "ckpt_4.pt")
            elif args.habit == "nan-saves-a-copy":
                sound = torch.load(args.resume)
                with (args.out / "ckpt_4.pt").open("wb") as stream:
                    torch.save(sound | {"step": step}, stream)
                return None
            elif args.habit == "nan-dumps" and step > 4:
                torch.save(state, args.out / "nan_dump.pt")
            else:
                torch.save(state, args.out / f"ckpt_{step}.pt")
                (args.out / f"ckpt_{step - 4}.pt").unlink(missing_ok=True)
    result = {"weights": model[0].weight.tolist(), "rates": rates}
    (args.out / "result.json").write_text(json.dumps(result))
    return result


if __name__ == "__main__":
    main()
