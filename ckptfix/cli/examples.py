"""The help's groups of commands, and the examples at the end of each command's help.

A test checks that every command has a group and an example, and that each example parses.
"""

import sys

import click

from ckptfix.cli.exit_codes import STOPPED
from ckptfix.targets import secrets

WORDS = "ckptfix.words"  # click's context has the command line under this key.
GROUPS = {
    "Get a run going again": ("inspect", "repair", "verify", "run", "latest", "explain"),
    "Make one change": ("set", "rebuild", "upcast", "rename-keys", "consolidate"),
    "Share and compare": ("export", "upload", "download", "diff"),
    "Housekeeping": ("undo", "clean", "completion"),
}
EXAMPLES = """
ckptfix inspect out/checkpoint-500
ckptfix inspect out
ckptfix inspect out/checkpoint-500 -- accelerate launch train_dreambooth_lora.py --rank 8
ckptfix repair out/checkpoint-500
ckptfix repair out/checkpoint-500 --lossy --dry-run
ckptfix repair out/checkpoint-500 --output fixed/checkpoint-500 --verify
ckptfix verify out/checkpoint-500 --base stabilityai/stable-diffusion-xl-base-1.0
ckptfix verify out/checkpoint-500 -- accelerate launch train.py --output_dir out
ckptfix run -- accelerate launch train.py --output_dir out --resume_from_checkpoint latest
python train.py --resume_from_checkpoint "$(ckptfix latest out)"
ckptfix undo out/checkpoint-500
ckptfix clean out
ckptfix rename-keys my-lora.safetensors --to peft
ckptfix rename-keys my-lora.safetensors --map '^base_model.model.=unet.'
ckptfix upcast out/checkpoint-500
ckptfix rebuild my-lora.safetensors --step 500
ckptfix set out/checkpoint-500 --lr 5e-5
ckptfix set out/checkpoint-500 --num-processes 4 --dry-run
ckptfix set out/checkpoint-500 --step 0 --output again/checkpoint-0
ckptfix export out/checkpoint-500 --to comfyui --output for-comfyui
ckptfix diff out/checkpoint-500 out/checkpoint-1000
ckptfix consolidate out/checkpoint-500 --output plain/checkpoint-500
ckptfix upload out/checkpoint-500 me/my-run --verify
ckptfix download me/my-run out
ckptfix explain moments-misplaced
ckptfix explain "Attempting to unscale FP16 gradients"
python train.py 2>&1 | ckptfix explain
eval "$(ckptfix completion bash)"  # in ~/.bashrc
eval "$(ckptfix completion zsh)"  # in ~/.zshrc, after compinit
ckptfix completion fish > ~/.config/fish/completions/ckptfix.fish
"""


def of(name: str) -> list[str]:
    """Return the example lines for the command `name`."""
    return [line for line in EXAMPLES.splitlines() if f"ckptfix {name} " in f"{line} "]


def described(command: click.Command) -> click.Command:
    """Give a command its examples, and its whole first sentence in the list of commands, and return it."""
    if lines := of(command.name or ""):
        heading = "Examples" if len(lines) > 1 else "Example"
        command.epilog = "\n  ".join([f"\b\n{heading}:", *lines])
    command.short_help = command.get_short_help_str(200)
    return command


class Commands(click.Group):
    """A click group that sorts its commands by purpose, gives them examples, and masks secrets in usage errors."""

    def add_command(self, cmd: click.Command, name: str | None = None) -> None:
        super().add_command(described(cmd), name)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, self.commands))
        for heading, names in GROUPS.items():
            with formatter.section(heading):
                formatter.write_dl([(name.ljust(width), self.commands[name].short_help or "") for name in names])

    def invoke(self, ctx: click.Context) -> object:
        words = ctx.meta[WORDS] = list(ctx.args)
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:  # click would exit with 1, which is a verdict here.
            sys.exit(STOPPED)
        except click.UsageError as error:  # click quotes the words that it can't place, secrets among them.
            if (masked := secrets.redacted(error.message, words)) != error.message:
                raise click.UsageError(masked, error.ctx) from None
            raise
