"""Tell musubi-tuner's states from kohya's. The files are the same, except that musubi has no step file."""

import re
from collections.abc import Iterable
from pathlib import Path

from ckptfix.core.target import Command
from ckptfix.targets.scripts import kohya_flags
from ckptfix.trainers.kohya import run_files

_MUSUBI_SCRIPT = r"(flux_2|flux_kontext|fpack|hidream_o1|hv|hv_1_5|ideogram4|kandinsky5|krea2|qwen_image|wan|zimage)_.*"
# Both have a `networks.lora` and a `networks.lora_flux`.
_MUSUBI_MODULE = (
    r"musubi_tuner\..*"
    r"|networks\.lora_(flux_2|framepack|hidream_o1|hv_1_5|ideogram4|kandinsky|krea2|qwen_image|wan|zimage)"
)
# These layers are Qwen-Image's, FramePack's and Wan's, none of which kohya trains.
_MUSUBI_LAYER = r"lora_unet_((single_)?transformer_blocks_\d+_|blocks_\d+_(self|cross)_attn_[qkvo]\.)"


def is_musubi(state: Path, keys: Iterable[str], command: Command | None, *, has_step_file: bool) -> bool:
    """Return whether musubi will resume this state, by the command, the LoRA file's notes, or the files."""
    if command and kohya_flags.is_for_kohya(command):
        script = command.words[command.script_at]
        return "musubi_tuner" in script or "dit" in command.flags or bool(re.fullmatch(_MUSUBI_SCRIPT, command.script))
    for notes in run_files.notes_of_run(state)[:1]:
        if re.fullmatch(_MUSUBI_MODULE, notes.entries.get("ss_network_module", "")):
            return True
        if "ss_network_module" in notes.entries:  # Only kohya notes its commit.
            return "ss_sd_scripts_commit_hash" not in notes.entries and not has_step_file
    return not has_step_file and any(re.match(_MUSUBI_LAYER, key) for key in keys)
