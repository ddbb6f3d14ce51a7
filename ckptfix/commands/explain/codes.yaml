# What is at fault for each finding. A rule's explanation is its docstring, and one that is not listed is `either`.
# diff's findings are `neither` if they are in the numbers, and else `nothing`.
faults:
  files:
    [buffer-outdated, config-missing, copy-missing, counters-differ, custom-leftover, ema-mismatch, ema-missing,
     ema-outdated, file-damaged, file-misnamed, files-misplaced, folder-name, index-outdated, interrupted, keys-conflict,
     keys-leaked, keys-not-loaded, keys-outdated, keys-surplus, latest-fails, lone-file, lora-attached, moments-misplaced,
     moments-not-finite, moments-underflowed, optimizer-groups, optimizer-mismatch, optimizer-missing, pickle-unsafe,
     random-state-missing, random-state-outdated, save-unfinished, scaler-collapsed, scaler-missing, scheduler-groups,
     scheduler-missing, settings-overridden, weights-ambiguous, weights-malformed, weights-misnamed, weights-missing,
     weights-not-finite, weights-zeroed, backups-remain, adapter-shadowed, best-missing, keys-unconverted, step-disputed,
     step-misrecorded, step-missing, adapter-empty, latest-wrong, settings-absent, shards-damaged, shards-missing,
     adapter-differs, shards-mixed, state-mixed, state-leftover, random-state-repeated, twin-differs,
     adapter-incomplete, adapter-unloadable, quantization-refused, file-missing, keys-changed, keys-left-out, not-plain-lora, dora-differs, settings-malformed, proof-failed,
     state-skipped, guard-missing, newest-wrong, optimizer-stale, loops-differ, weights-exploded, entry-missing]
  script:
    [alpha-varies, logs-differ, optimizer-type-differs, run-too-long, rank-differs, optimizer-changed, trained-unsaved,
     network-differs, config-differs, last-missing,
     alpha-differs, base-changed, base-differs, command-differs, fp16-not-upcast, precision-narrowed, process-differs,
     processes-differ, run-stalled, script-broken, script-outdated, fp16-adam, fp16-gradients, fp16-overflow,
     optimizer-detached, ranks-differ, resumes-elsewhere, strength-not-restored, arguments-differ, world-size-differs]
  neither:
    [weights-differ, scales-differ, weights-unmatched, state-unmatched, optimizer-differs, hyperparameters-differ,
     scheduler-differs, settings-differ, step-differs, contents-differ]
  nothing:
    [backups-uploaded, dtype-widened, keys-renamed, order-unconfirmed, script-ambiguous, script-custom, settings-changed,
     warm-start, consolidated, model-unknown, loader-differs, embeddings-left-out, alpha-recorded, scale-folded,
     keys-doubled, alpha-unknown, keys-converted, ranks-padded, unchecked]

# The findings that have no rule, by the command that makes them.
verify:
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
    It is also said if the script freezes other layers than its run did, as the save before shows.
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

export:
  keys-left-out: >-
    Some tensors have no place in the other tool: LoHa, LoKr, Tucker or fp8 layers, trained biases or whole weights, or
    layers that it has no name for. --lossy exports the rest.
  model-unknown: >-
    The other tool's names depend on the model. Either the layers fit several, so give --model or --base, or ckptfix knows
    no names for this model in that tool.
  alpha-unknown: >-
    No file records the LoRA's strength, and the tracker's logs don't settle it: a script of your own may have used its
    alpha for an rsLoRA. Give --lora-alpha with the alpha of a plain LoRA, or with alpha x sqrt(rank) for an rsLoRA.
  not-plain-lora: >-
    No layer can be exported, or PEFT's settings describe another method, or one that changed the base model, such as
    PiSSA. A language model's LoRA goes only to `peft`. The refusal names the cause, and no flag overrides it.
  dora-differs: PEFT can't hold this DoRA. Its magnitudes are by input, or only some layers have them.
  settings-malformed: The adapter's recorded settings contradict its tensors, or each other.
  proof-failed: The exported LoRA would act differently from the source, so nothing was written.
  loader-differs: The exported file is right, and a loader has a limit that the finding names.
  embeddings-left-out: The folder also holds trained token embeddings. Load that file beside the LoRA.
  alpha-recorded: The files record the alpha, so --lora-alpha was not used.
  scale-folded: The other tool reads no alpha here, so the scale has been multiplied into each lora_B.
  keys-doubled: >-
    The first text encoder's keys are written with and without "text_model.", so that they load before and after
    transformers 5.6.

rebuild:
  keys-converted: The LoRA had another tool's keys. The checkpoint has diffusers', with the alpha in the file's header.
  ranks-padded: The LoRA's layers had several ranks and a script has one, so the lower ones were padded with zeros.

diff:
  weights-differ: A weight or a LoRA layer has other values or another shape.
  scales-differ: The two LoRAs have the same matrices, at another alpha.
  weights-unmatched: Some weights are on one side only.
  state-unmatched: Optimizer state, or a file of tensors, is on one side only.
  optimizer-differs: A parameter's moments or step differ, or the kind of optimizer.
  hyperparameters-differ: The rate, betas or decay of a parameter's group differ, or the adapter's settings.
  scheduler-differs: The schedulers stand at other positions, or have other rates.
  settings-differ: The EMA's settings differ.
  step-differs: They are at other steps, by the trainer's own record or else by the folders' names.
  contents-differ: Another file differs, such as a random state, the scaler or a config.
  keys-differ: The same values are under other keys.
  dtypes-differ: The same values have other types.
  order-differs: The same optimizer states are at other positions.
  groups-differ: The same optimizer states are in other groups.
  factors-differ: The LoRAs have the same scale x B x A, from another rank or scale.
  fresh-state: One side alone has an empty optimizer, a rebuilt scheduler, or an EMA that is a copy of its model.
  untrained-unmatched: One side alone has frozen weights, position_ids, or a layer whose B is zero.
  files-differ: One side alone has a file, which holds no tensors or only copies.
  headers-differ: A safetensors header has other text.
  notes-differ: A .md file or a log has other text.
