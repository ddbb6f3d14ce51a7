"""Compare the layers that a command would adapt with those of the saved LoRA, for `command-differs`."""

from collections.abc import Iterator
from dataclasses import replace

from ckptfix.core.findings import Finding
from ckptfix.core.target import Method, Resume
from ckptfix.core.wording import count
from ckptfix.models import catalog
from ckptfix.models.lora.keys import A, is_text_encoder
from ckptfix.models.lora.targeting import ANY_START, Layers
from ckptfix.rules import unchecked
from ckptfix.saves import command_layers, lora_adapters
from ckptfix.targets import choice
from ckptfix.targets.scripts import flag_values, lora_layers

_PUBLISHED_WIDTH = 1024  # Every published transformer is at least this wide.


def differences(resume: Resume) -> Iterator[tuple[str, str]]:
    """Yield a message and advice if the command adapts other layers of the denoiser than were trained."""
    loader = resume.loader
    denoisers = {name.component for name in loader.weights if not is_text_encoder(name.component)}
    is_for_stock_unet = denoisers == {"unet"} and not loader.choice.is_custom  # `base-differs` judges those.
    is_live = resume.target.setup and loader.choice.is_custom
    if not are_compared(resume) or is_for_stock_unet or is_live:
        return
    flag, targets = command_layers.chosen(loader.choice, resume.target)
    if loader.method is not Method.LORA:
        layers = command_layers.in_weights(resume.checkpoint)
    elif len(denoisers) == 1:
        layers = lora_adapters.layers(loader, denoisers.pop(), resume.target)
    else:
        return
    is_exact = not _is_narrowed(resume)
    if left_out := layers.left_out(targets):
        message = f"the command leaves out {count(len(left_out), 'trained layer')}, such as {left_out[0]}"
    elif added := is_exact and layers.added(targets):
        message = f"the command adapts more layers than were trained, such as {added[0]}"
    else:
        return
    wanted = layers.as_targets() if is_exact else None
    if blocks := _blocks_that_fit(resume, layers):
        yield message, f"pass --lora_blocks {blocks}"
    elif flag is None:
        yield message, f"set the script's target_modules to {wanted or 'those of the original run'}"
    elif wanted is None and is_exact and layers.added(layers.adapted):
        yield (
            message,
            "use a script that gives `target_modules` a regular expression; no list selects just these layers",
        )
    elif wanted is None or flag.value.startswith(ANY_START):
        yield message, f"pass the {flag.spelling} of the original run"
    elif resume.target.command and "lora_blocks" in resume.target.command.flags:
        whole = wanted if layers.in_base else list(layers.adapted)  # The base may have more blocks than the adapter.
        yield message, f"pass {flag.with_items(whole)} and no --lora_blocks"
    else:
        yield message, f"pass {flag.with_items(wanted)}"


def _blocks_that_fit(resume: Resume, layers: Layers) -> str | None:
    """Return the value of `--lora_blocks` with which the command would adapt just the saved layers, if any does."""
    command, text = resume.target.command, resume.target.script_text
    if not (command and ("lora_blocks" in command.flags or (text and "lora_blocks" in text.flags))):
        return None
    blocks = ",".join(map(str, sorted({block[1] for block in catalog.by_block(layers.adapted) if block})))
    target = replace(resume.target, command=replace(command, flags={**command.flags, "lora_blocks": blocks}))
    targets = command_layers.chosen(resume.loader.choice, target)[1]
    return blocks if targets and not (layers.left_out(targets) or layers.added(targets)) else None


def further_blocks(resume: Resume) -> Iterator[Finding]:
    """Yield a note if the model may have more blocks than the adapter, and the command would adapt those."""
    loader, known = resume.loader, catalog.classes().get(resume.loader.transformer or "")
    if known is None or resume.target.setup or loader.method is not Method.LORA or _is_narrowed(resume):
        return
    layers, tensors = lora_adapters.layers(loader, "transformer", resume.target), resume.checkpoint.tensors
    widths = {tensors[name].shape[-1] for name in tensors if name.component == "transformer" and name.part == A}
    depths = known.depths_at(widths) if max(widths, default=0) >= _PUBLISHED_WIDTH else {}
    if not (depths or any(saved.state for saved in resume.checkpoint.optimizers.values())):
        # A rebuilt LoRA has no run whose flags could be repeated, and nothing tells how deep its model is.
        depths = {blocks: depth + 1 for blocks, depth in catalog.depths_of(layers.adapted).items()}
    if further := layers.further(command_layers.chosen(loader.choice, resume.target)[1], depths):
        yield unchecked.finding(
            f"the command also adapts {further[0]} if the base has it; give a local --base to check"
        )


def _is_narrowed(resume: Resume) -> bool:
    """Return whether the user's own script may adapt fewer layers than its targets select."""
    return resume.loader.choice.is_custom and lora_layers.is_narrowed(flag_values.of(resume.target.command).nodes)


def are_compared(resume: Resume) -> bool:
    """Return whether it is known which layers the command adapts."""
    loader = resume.loader
    is_in_whole_model = (
        loader.method is Method.ACCELERATE and choice.is_for_plain_load_state(resume) and loader.adapters
    )
    if is_in_whole_model:
        return command_layers.are_known(resume.checkpoint, loader.choice, resume.target)
    return loader.method is Method.LORA and bool(command_layers.chosen(loader.choice, resume.target)[1])
