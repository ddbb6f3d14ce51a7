"""The known ways to damage a run, each with the evidence by which ckptfix could see it.

A damage is a function of a `Victim`. It changes the checkpoint or the command, and returns a phrase that names the
evidence. It returns None if it does not apply to the run, or if nothing that ckptfix is given would show it.
Evidence is judged from the files and the recipe, and never from what ckptfix can do today.
"""

import shutil
import zipfile
from dataclasses import replace
from functools import partial

import torch

from tests.generated.recipes import EARLIER_STEP, LORAS, RANKED_ADAPTERS, RESUME_STEP, TRAINERS
from tests.generated.victim import editing, load

_SIBLING = f"checkpoint-{EARLIER_STEP}"


def _cut(part, victim):
    if file := victim.file(part):
        data = file.read_bytes()
        file.write_bytes(data[: victim.random.randrange(len(data.rstrip()))])
        return "the file is shorter than its format says"
    return None


def _remove(part, victim):
    if file := victim.file(part):
        file.unlink()
        return f"{_SIBLING} has the file"
    return None


def _flip_bit(part, victim):
    """A safetensors file has no checksum, so a flipped bit in its numbers leaves no evidence."""
    file = victim.file(part)
    if not zipfile.is_zipfile(file):
        return None
    with zipfile.ZipFile(file) as archive:
        records = [archive.read(name) for name in archive.namelist() if "/data/" in name]
    records = [record for record in records if len(record) >= 16 and any(record)]
    if not records:
        return None
    record = victim.random.choice(records)
    data = bytearray(file.read_bytes())
    data[data.index(record) + victim.random.randrange(len(record))] ^= 0x10
    file.write_bytes(data)
    return "a record fails its CRC"


def _nan_weight(victim):
    if key := victim.trained_key():
        with editing(victim.file("weights")) as weights:
            weights[key].view(-1)[0] = torch.nan
        return "a weight is NaN"
    return None


def _zero_weights(victim):
    with editing(victim.file("weights")) as weights:
        for tensor in weights.values():
            tensor.zero_()
    return "every weight is zero"


def _drop_key(victim):
    if key := victim.trained_key():
        with editing(victim.file("weights")) as weights:
            del weights[key]
        return f"{_SIBLING} has the key"
    return None


def _rename_key(victim):
    if key := victim.trained_key():
        with editing(victim.file("weights")) as weights:
            path, _, last = key.rpartition(".")
            weights[f"{path}_old.{last}"] = weights.pop(key)
        return f"{_SIBLING} spells the key differently"
    return None


def _prefix_keys(victim):
    prefix = victim.random.choice(["module.", "_orig_mod."])
    with editing(victim.file("weights")) as weights:
        for key in list(weights):
            weights[prefix + key] = weights.pop(key)
    return f"the keys of {_SIBLING} lack the new {prefix}"


def _moments(state):
    return [value for value in state.values() if torch.is_tensor(value) and value.is_floating_point() and value.ndim]


def _nan_moment(victim):
    with editing(victim.file("optimizer")) as optimizer:
        moments = [moment for state in optimizer["state"].values() for moment in _moments(state)]
        if not moments:
            return None
        victim.random.choice(moments).view(-1)[0] = torch.nan
    return "the optimizer's state has a NaN"


def _shapes(optimizer):
    return {slot: [moment.shape for moment in _moments(state)] for slot, state in optimizer["state"].items()}


def _swap_states_of_two_shapes(victim):
    """A script may order its parameters as it likes, so only the earlier checkpoint gives this away."""
    earlier = _shapes(load(victim.earlier_file("optimizer")))
    pairs = [(first, second) for first in earlier for second in earlier if earlier[first] != earlier[second]]
    if not pairs:
        return None
    first, second = victim.random.choice(pairs)
    with editing(victim.file("optimizer")) as optimizer:
        state = optimizer["state"]
        state[first], state[second] = state[second], state[first]
    return f"the states of {_SIBLING} have their shapes in another order"


def _have_telling_moments(victim):
    """Early in a run, each lora_B points along its own Adam update. L2 decay and rounding can hide that."""
    recipe = victim.run.recipe
    is_adam = recipe.optimizer in ("adamw", "adamw_fused", "amsgrad")
    return recipe.adapter in LORAS and is_adam and recipe.precision == "fp32"


def _swap_states_of_one_shape(victim):
    if not _have_telling_moments(victim):
        return None
    with editing(victim.file("optimizer")) as optimizer:
        state = optimizer["state"]
        slots = [slot for slot in state if state[slot]["exp_avg"].shape[1:] == (victim.run.recipe.rank,)]
        slots = [slot for slot in slots if state[slot]["exp_avg"].any()]
        if len(slots) < 2:
            return None
        first, second = victim.random.sample(slots, 2)
        state[first], state[second] = state[second], state[first]
    return f"the moments fit the lora_B weights in another order than in {_SIBLING}"


def _from_earlier_step(part, victim):
    shutil.copyfile(victim.earlier_file(part), victim.file(part))
    return f"this file alone is the same as in {_SIBLING}"


def _rates_disagree(victim):
    """A scheduler keeps the rates that it last gave to the optimizer."""
    if not victim.file("scheduler"):
        return None
    rates = [group["lr"] for group in load(victim.file("optimizer"))["param_groups"]]
    if load(victim.file("scheduler")).get("_last_lr", rates) == rates:
        return None
    return "the scheduler's last rates are not the optimizer's"


def _optimizer_from_later_step(victim):
    shutil.copyfile(victim.later_file("optimizer"), victim.file("optimizer"))
    counts = [int(state.get("step", 0)) for state in load(victim.file("optimizer"))["state"].values()]
    if max(counts, default=0) > RESUME_STEP:
        return "the optimizer has taken more steps than the run"
    return _rates_disagree(victim)


def _replace_scheduler(source, victim):
    if not victim.file("scheduler"):
        return None
    shutil.copyfile(getattr(victim, source)("scheduler"), victim.file("scheduler"))
    return _rates_disagree(victim)


def _optimizer_from_another_run(victim):
    shutil.copyfile(victim.other_run_file("optimizer"), victim.file("optimizer"))
    if _have_telling_moments(victim):
        return "the moments fit no lora_B weight"
    return _rates_disagree(victim)


def _optimizer_from_another_model(victim):
    recipe = victim.run.recipe
    saving = recipe.saving if recipe.saving in TRAINERS else "bin"
    other = replace(recipe, adapter="lora", rank=3, saving=saving)
    shutil.copyfile(victim.file_of_recipe(other, "optimizer"), victim.file("optimizer"))
    if any(_shapes(load(victim.file("optimizer"))).values()):
        return "the optimizer's state has shapes that no weight has"
    return None


def _collapse_scaler(victim):
    if not victim.file("scaler"):
        return None
    with editing(victim.file("scaler")) as scaler:
        scaler["scale"] = victim.random.choice([0.0, 1e-40, 1e-8])
    return "the loss scale is almost zero"


def _command_with_another_alpha(victim):
    recipe = victim.run.recipe
    is_recorded = recipe.written_under == "hook" or recipe.saving == "lora_hooks_with_metadata" or victim.file("config")
    if recipe.adapter not in LORAS or not is_recorded:
        return None
    victim.change_command(alpha=recipe.alpha * 2)
    return "the checkpoint records its alpha"


def _command_with_another_rank(victim):
    recipe = victim.run.recipe
    if recipe.adapter not in RANKED_ADAPTERS or not (recipe.adapter in LORAS or victim.file("config")):
        return None
    victim.change_command(rank=recipe.rank // 2)
    return "the checkpoint shows its rank"


def _command_with_another_optimizer(victim):
    """Only the two names that diffusers' scripts give to --optimizer are sure to mean those optimizers."""
    recipe = victim.run.recipe
    if recipe.optimizer not in ("adamw", "prodigy") or recipe.saving in TRAINERS:
        return None
    if recipe.optimizer == "adamw":
        victim.change_command(optimizer="prodigy", rate_factor=0.004)
    else:
        victim.change_command(optimizer="adamw", rate_factor=250)
    return "the saved state is another optimizer's"


_PARTS = ("weights", "optimizer", "scheduler", "scaler", "random-state", "trainer-state", "config")
DAMAGES = {
    **{f"cut-{part}": partial(_cut, part) for part in _PARTS},
    **{f"missing-{part}": partial(_remove, part) for part in _PARTS},
    "flipped-bit-in-weights": partial(_flip_bit, "weights"),
    "flipped-bit-in-optimizer": partial(_flip_bit, "optimizer"),
    "nan-weight": _nan_weight,
    "nan-moment": _nan_moment,
    "zeroed-weights": _zero_weights,
    "dropped-key": _drop_key,
    "renamed-key": _rename_key,
    "prefixed-keys": _prefix_keys,
    "swapped-states-of-two-shapes": _swap_states_of_two_shapes,
    "swapped-states-of-one-shape": _swap_states_of_one_shape,
    "weights-of-earlier-step": partial(_from_earlier_step, "weights"),
    "optimizer-of-earlier-step": partial(_from_earlier_step, "optimizer"),
    "optimizer-of-later-step": _optimizer_from_later_step,
    "optimizer-of-another-run": _optimizer_from_another_run,
    "optimizer-of-another-model": _optimizer_from_another_model,
    "scheduler-of-earlier-step": partial(_replace_scheduler, "earlier_file"),
    "scheduler-of-later-step": partial(_replace_scheduler, "later_file"),
    "scheduler-of-another-run": partial(_replace_scheduler, "other_run_file"),
    "collapsed-scaler": _collapse_scaler,
    "command-with-another-alpha": _command_with_another_alpha,
    "command-with-another-rank": _command_with_another_rank,
    "command-with-another-optimizer": _command_with_another_optimizer,
}
