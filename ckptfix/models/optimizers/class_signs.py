"""Tell an optimizer's class from its settings and the keys of its state. No file names the class."""

from ckptfix.core.checkpoint import State

_ADAM_STATE = "step exp_avg exp_avg_sq"
# Each class has the settings that tell it from those below it, and then all the keys that its state may hold.
_SIGNS = {
    "torch.optim.AdamW": ("amsgrad", f"{_ADAM_STATE} max_exp_avg_sq"),
    "torch.optim.SGD": ("dampening nesterov", "momentum_buffer"),
    "torch.optim.RMSprop": ("alpha centered momentum", "step square_avg momentum_buffer grad_avg"),
    "torch.optim.Adagrad": ("lr_decay", "step sum"),
    "torch.optim.Adadelta": ("rho eps", "step square_avg acc_delta"),
    "torch.optim.ASGD": ("lambd t0", "step eta mu ax"),
    "torch.optim.Rprop": ("etas step_sizes", "step prev step_size"),
    "torch.optim.Muon": ("ns_coefficients ns_steps", "momentum_buffer"),
    "torch.optim.Adafactor": ("beta2_decay", "step row_var col_var variance"),
    "torch.optim.LBFGS": (
        "max_iter history_size",
        "func_evals n_iter d t old_dirs old_stps ro H_diag prev_flat_grad prev_loss al",
    ),
    "torch.optim.NAdam": ("betas momentum_decay", f"{_ADAM_STATE} mu_product"),
    "torch.optim.RAdam": ("betas decoupled_weight_decay", _ADAM_STATE),
    "torch.optim.Adamax": ("betas eps weight_decay foreach", "step exp_avg exp_inf"),
    "torch.optim.SparseAdam": ("betas eps maximize", _ADAM_STATE),
    "transformers.Adafactor": ("relative_step", f"{_ADAM_STATE} exp_avg_sq_row exp_avg_sq_col RMS"),
    "prodigyopt.Prodigy": ("d0 d_numerator", f"{_ADAM_STATE} s p0"),
    "peft.optimizers.lorafa.LoraFAOptimizer": ("names correct_bias", f"{_ADAM_STATE} exp_avg_B exp_avg_sq_B"),
}


def path_of(settings: State, state_keys: set[str]) -> str | None:
    """Return the import path of the first class that fits these settings and state keys, or None."""
    for path, (signs, kept) in _SIGNS.items():
        if settings.keys() >= set(signs.split()) and state_keys <= set(kept.split()):
            is_coupled = path == "torch.optim.AdamW" and settings.get("decoupled_weight_decay") is False
            return "torch.optim.Adam" if is_coupled else path
    return None


def family_of(name: str) -> str | None:
    """Return a known class's name in lower case, or None for any other. Adam and AdamW load each other's state."""
    known = {path.rpartition(".")[2].lower() for path in _SIGNS}
    return next((each for each in known if name.lower() in (each, each.removesuffix("w"))), None)


def name_of(settings: State, state_keys: set[str]) -> str | None:
    """Return what to call an optimizer in a report, or None if nothing that is known fits it."""
    if "train_mode" in settings:
        return "a schedule-free optimizer"
    if state_keys >= {"shift", "accumulated_decay"}:
        return "SimpleTuner's AdamW in bf16"
    path = path_of(settings, state_keys) or ""
    is_torchs_own = "differentiable" in settings or "ns_coefficients" in settings  # Others borrow its settings.
    return path.rpartition(".")[2] if path and is_torchs_own else None
