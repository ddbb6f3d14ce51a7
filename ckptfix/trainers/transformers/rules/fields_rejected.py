"""`trainer_state.json` or `adapter_config.json` has a field that the target's library doesn't know, or lacks one.

A newer release wrote it, or an older one. The Trainer stops with `TypeError: TrainerState.__init__() got an unexpected
keyword argument`, and without its `stateful_callbacks` with `KeyError: 'TrainerControl'` at the next save. PEFT before
0.14 stops likewise with `LoraConfig.__init__() got an unexpected keyword argument`, though only where the script reads
that file, as `PeftModel.from_pretrained` does. Dropping a field that is unused is exact. An adapter that uses one needs
the newer PEFT.
"""

from collections.abc import Iterator, Mapping

from ckptfix.core.checkpoint import State
from ckptfix.core.edits import AmendJson
from ckptfix.core.findings import Finding, Fix, Safety, Severity
from ckptfix.core.target import Libraries, Resume, Target
from ckptfix.core.wording import listed
from ckptfix.saves import step_counts
from ckptfix.saves.peft_files import CONFIG
from ckptfix.trainers.transformers import trainer_state as files

CODE = "fields-rejected"
# This maps each release to the fields that it added. The last entry is the newest release that is known.
Releases = Mapping[tuple[int, int], str]
_TRAINER: Releases = {
    (0, 0): "best_metric best_model_checkpoint epoch eval_steps global_step is_hyper_param_search is_local_process_zero"
    " is_world_process_zero log_history logging_steps max_steps num_input_tokens_seen num_train_epochs save_steps"
    " total_flos train_batch_size trial_name trial_params",
    (4, 41): "stateful_callbacks",
    (4, 50): "best_global_step",
    (5, 27): "",
}
_LORA: Releases = {
    (0, 0): "alpha_pattern auto_mapping base_model_name_or_path bias fan_in_fan_out inference_mode init_lora_weights"
    " layers_pattern layers_to_transform loftq_config lora_alpha lora_dropout megatron_config megatron_core"
    " modules_to_save peft_type r rank_pattern revision target_modules task_type",
    (0, 8): "use_rslora",
    (0, 9): "use_dora",
    (0, 10): "layer_replication",
    (0, 12): "runtime_config",
    (0, 14): "eva_config exclude_modules lora_bias",
    (0, 15): "corda_config trainable_token_indices",
    (0, 16): "qalora_group_size use_qalora",
    (0, 17): "target_parameters",
    (0, 18): "alora_invocation_tokens arrow_config ensure_weight_tying peft_version",
    (0, 19): "lora_ga_config use_bdlora",
    (0, 20): "monteclora_config velora_config",
    (0, 21): "kasa_config",
}
# These have no bearing on an adapter that has been trained, or none without a switch of their own.
_INERT = {"peft_version", "qalora_group_size", "eva_config", "corda_config", "lora_ga_config", "runtime_config"}


def check(resume: Resume) -> Iterator[Finding]:
    for file, saved in resume.checkpoint.settings.items():
        if file == files.STATE:
            yield from _of_trainer(resume, saved)
        elif file.endswith(CONFIG) and saved.get("peft_type") == "LORA":
            yield from _of_adapter(file, saved, resume.target)


def _unknown(saved: State, releases: Releases, library: str, libraries: Libraries) -> list[str]:
    """Return the saved fields that the target's release doesn't know, or none if it is newer than ckptfix's table."""
    major, minor = max(releases)
    if libraries.at_least(library, major, minor + 1):
        return []
    known = set[str]()
    for release, fields in releases.items():
        if libraries.at_least(library, *release):
            known.update(fields.split())
    return sorted(saved.keys() - known)


def _of_trainer(resume: Resume, saved: State) -> Iterator[Finding]:
    libraries, file = resume.target.libraries, files.STATE
    if unknown := _unknown(saved, _TRAINER, "transformers", libraries):
        is_spare = all(saved[key] is None or key in _TRAINER.values() for key in unknown)
        fix = Fix(Safety.EXACT if is_spare else Safety.LOSSY, "drop that", (AmendJson(file, {}, frozenset(unknown)),))
        message = f"{libraries.describe('transformers')} would stop at {listed(unknown)} in {file}"
        yield Finding(CODE, Severity.ERROR, message, file, fix)
    if files.STEP not in saved:
        return  # The fix for the missing step supplies the fields below too.
    fresh = (resume.loader.progress and resume.loader.progress.fresh) or {}
    absent: dict[str, object] = {}
    callbacks = saved.get(files.CALLBACKS)
    callbacks = callbacks if isinstance(callbacks, dict) else {}
    if libraries.at_least("transformers", 4, 45) and "TrainerControl" not in callbacks:
        absent[files.CALLBACKS] = {**files.fresh_callbacks(resume.checkpoint), **callbacks}
    if libraries.at_least("transformers", 4, 40) and not step_counts.count_in(saved, "train_batch_size"):
        absent["train_batch_size"] = fresh.get("train_batch_size")
    if absent:
        added = Fix(Safety.REBUILT, "add that", (AmendJson(file, absent),)) if all(absent.values()) else None
        needs = None if added else f"set train_batch_size in {file} to the run's"
        message = f"{libraries.describe('transformers')} would stop without a valid {listed(absent)} in {file}"
        yield Finding(CODE, Severity.ERROR, message, file, added, needs=needs)


def _of_adapter(file: str, saved: State, target: Target) -> Iterator[Finding]:
    libraries = target.libraries
    unknown, peft = _unknown(saved, _LORA, "peft", libraries), libraries.describe("peft")
    if used := [key for key in unknown if saved[key] and key not in _INERT]:
        message = f"the adapter was trained with {listed(used)}, which {peft} doesn't have"
        is_silent = libraries.at_least("peft", 0, 14)
        yield Finding(CODE, Severity.ERROR, message, file, needs="upgrade peft", is_silent=is_silent)
    elif unknown and not libraries.at_least("peft", 0, 14):
        fix = Fix(Safety.EXACT, "drop them; none is in use", (AmendJson(file, {}, frozenset(unknown)),))
        message = f"{peft} can't read {file}, because of {listed(unknown)}"
        # The Trainer's own load doesn't read the config, so this is no reason to stop a command.
        needs = "repair it, if your script loads the adapter with from_pretrained"
        yield Finding(CODE, Severity.WARNING, message, file, fix, needs=None if target.command else needs)
