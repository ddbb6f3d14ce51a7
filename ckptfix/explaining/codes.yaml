# What is at fault for each finding. A rule's explanation is its docstring, and one that is not listed is `either`.
faults:
  files:
    [buffer-outdated, config-missing, copy-missing, counters-differ, custom-leftover, ema-mismatch, ema-missing,
     ema-outdated, file-damaged, file-misnamed, files-misplaced, folder-name, index-outdated, interrupted, keys-conflict,
     keys-leaked, keys-not-loaded, keys-outdated, keys-surplus, latest-fails, lone-file, lora-attached, moments-misplaced,
     moments-not-finite, moments-underflowed, optimizer-groups, optimizer-mismatch, optimizer-missing, pickle-unsafe,
     random-state-missing, random-state-outdated, save-unfinished, scaler-collapsed, scaler-missing, scheduler-groups,
     scheduler-missing, settings-overridden, weights-ambiguous, weights-malformed, weights-misnamed, weights-missing,
     weights-not-finite, weights-zeroed, backups-remain]
  script:
    [alpha-differs, base-changed, base-differs, command-differs, fp16-not-upcast, precision-narrowed, process-differs,
     processes-differ, run-stalled, script-broken, script-outdated, fp16-adam, fp16-gradients, fp16-overflow,
     optimizer-detached, ranks-differ, resumes-elsewhere, strength-not-restored]
  nothing:
    [backups-uploaded, dtype-widened, keys-renamed, order-unconfirmed, script-ambiguous, script-custom, settings-changed,
     warm-start]

# The findings of `verify`, which come from a real process and have no rule.
proofs:
  load-failed: >-
    Loading the checkpoint raised an error, or the script never loaded it. Give the error's own text to `ckptfix explain`.
  weights-not-restored: >-
    After the load, some parameters don't hold what the file does. The script's load hook skipped them, or put them in
    another adapter. `ckptfix run -- COMMAND` loads them by name.
  weights-left-initial: >-
    Some trained parameters still have their initial values after the load. The file has nothing for them, or has it
    under keys that the script ignores.
  strength-not-restored: The script's LoRA has another alpha than the recorded one, so it acts more weakly or strongly.
  optimizer-detached: >-
    The optimizer holds parameters that are no longer the model's, because loading replaced them. Under fp16 the step
    stops with "No inf checks were recorded"; otherwise nothing learns. `ckptfix run -- COMMAND` mends that.
  moments-not-restored: >-
    After the load, the optimizer's state is not on the parameters that it was saved for, or is not there at all.
  state-not-restored: >-
    After the load, the scheduler, the scaler or the random state differs from its file. The script doesn't load it, or
    resets it, or the libraries skipped it.
  ema-not-restored: After the load, the EMA or its settings differ from the files, or the process has no EMA.
  fp16-gradients: >-
    The live trained parameters are fp16 under a gradient scaler, which stops with "Attempting to unscale FP16
    gradients". `ckptfix run -- COMMAND` keeps them in fp32.
  fp16-adam: >-
    The live trained parameters are fp16 with no scaler. Adam's eps and second moments round to zero there, and the
    update is NaN. `ckptfix run -- COMMAND` keeps them in fp32.
  fp16-overflow: >-
    The forward pass overflows fp16, in the module that the report names, so every step would be skipped. Train in bf16,
    or keep that module in fp32.
  step-skipped: The gradient scaler let no step through in 25 attempts, because the gradients overflowed. Try bf16.
  step-failed: >-
    The training step raised an error, or its gradients were zero or not finite, or the weights moved not at all or by
    far more than the rate.
  ranks-differ: >-
    After a step, the processes hold different weights. Not every rank loaded the checkpoint, or a parameter's dtype was
    changed after `prepare`, which stops DDP's gradient sync.
  resumes-elsewhere: >-
    As typed, the command leads to another checkpoint than the one that was verified. The scripts keep only the last
    part of --resume_from_checkpoint, and look for it in --output_dir.
