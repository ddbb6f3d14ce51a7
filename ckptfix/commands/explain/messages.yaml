# The error messages that `explain` knows. `make docs` writes docs/errors.md from this file.
#
# texts     As users see them. The first is the heading, and each must find its own entry.
# match     Phrases, of which one must occur. … stands for more of the same line. Case, spaces and quotes don't count.
# near      In a traceback, one of these must occur too. For messages that could come from anywhere.
# unless    None of these may occur. For messages that have another cause when they do.
# kind      Of the entries of one kind that match, only the first is shown.
# fault     files, script, either, environment or nothing.
# type      Commands. The first is the one to begin with. Leave it out where none would help.
# findings  The codes that ckptfix reports it under.

Mixed precision:
  - texts: ["ValueError: Attempting to unscale FP16 gradients."]
    match: [unscale FP16 gradients]
    fault: script
    happened: >-
      The parameters that are being trained are fp16 in the running process, and the gradient scaler needs fp32. No
      change to the files cures that, since a load keeps the live dtype. Today's diffusers scripts upcast only when they
      get their own --mixed_precision fp16, and not when accelerate's config alone sets it. Older ones cast the LoRA
      back to fp16 as they resume; upcasting there hides the error and restores no weights. The hook mends both.
    type: [ckptfix run -- COMMAND]
    findings: [fp16-not-upcast, fp16-gradients]
  - texts:
      - "AssertionError: No inf checks were recorded for this optimizer."
      - "AssertionError: No inf checks were recorded prior to update."
    match: [No inf checks]
    fault: script
    happened: >-
      None of the optimizer's parameters got a gradient. Loading replaced the model's parameters with new ones, and the
      optimizer still holds the old. Without fp16 there is no error, and the run silently stops learning. The hook
      copies the saved values into the parameters that the optimizer holds.
    type: [ckptfix run -- COMMAND]
    findings: [script-outdated, optimizer-detached]
  - texts:
      - "FileNotFoundError: [Errno 2] No such file or directory: 'checkpoint-500/scaler.pt'"
      - "RuntimeError: The source state dict is empty, possibly because it was saved from a disabled instance of GradScaler."
    match: [No such file or directory…scaler.pt, saved from a disabled instance of GradScaler]
    fault: files
    happened: >-
      An fp16 run loads a gradient scaler, and none was saved: the run was on a CPU, or in another precision, or the
      save was cut short. A default one serves. Replacing an empty one takes --lossy.
    type: [ckptfix repair PATH --mixed-precision fp16]
    findings: [scaler-missing]
  - texts: ["AttributeError: 'NoneType' object has no attribute 'load_state_dict'"]
    match: [NoneType object has no attribute load_state_dict]
    near: [_load_scaler, scaler.load_state_dict]
    fault: either
    happened: >-
      When this comes from Trainer's _load_scaler, the checkpoint has the scaler.pt of an fp16 run, and this run is not
      fp16, so it has no scaler to load it into. Turn fp16 on again, or let repair set the file aside. For a bf16 run,
      give it --mixed-precision bf16.
    type: [ckptfix repair PATH --mixed-precision no]
    findings: [scaler-unwanted]
  - texts:
      - "RuntimeError: mat1 and mat2 must have the same dtype, but got Half and Float"
      - "RuntimeError: expected scalar type Half but found Float"
      - "RuntimeError: Input type (c10::Half) and bias type (float) should be the same"
    match:
      - mat1 and mat2 must have the same dtype
      - expected mat1 and mat2 to have the same dtype
      - expected m1 and m2 to have the same dtype
      - expected scalar type Half but found
      - expected scalar type BFloat16 but found
      - expected scalar type Float but found Half
      - expected scalar type Float but found BFloat16
      - Input type (…Half…should be the same
      - Input type (…BFloat16…should be the same
    # The same errors name integers and doubles too, which have nothing to do with mixed precision.
    unless: [but got Double, but got Float and Double, but got Long, double !=, '!= double', long int !=]
    fault: script
    happened: >-
      Part of the model is fp32 and part is 16-bit, and it runs without autocast. That happens when only the trained
      parameters of a half model are upcast. Launch with mixed precision, or keep the whole model in one dtype.
    type: [ckptfix verify PATH -- COMMAND]

Finding the checkpoint:
  - texts: ["ValueError: Tried to find out/checkpoint-500 but folder does not exist"]
    match: [Tried to find … but folder does not exist, does not exist. Starting a new training run]
    fault: script
    happened: >-
      The diffusers scripts keep only the last part of --resume_from_checkpoint, and look for it in --output_dir. Put
      the checkpoint there. Where `latest` finds none, they start again from step 0. kohya and most other scripts take
      the path as it is, so correct it: kohya's --resume wants a folder whose name ends in "-state".
    type: [ckptfix inspect RUN]
    findings: [resumes-elsewhere]
  - texts: ["ValueError: invalid literal for int() with base 10: '500.bak'"]
    match: [invalid literal for int() with base 10, 'int(x.split(-)[1])', 'int(path.split(-)[1])']
    near: [split(-), checkpoint]
    kind: folder
    fault: files
    happened: >-
      The script takes the step from the number after the hyphen, in every name in --output_dir that starts with
      "checkpoint". A backup or an archive there crashes it, and so does a folder with no number. Move or rename it. A
      slash at the end of --resume_from_checkpoint leaves an empty name, and an IndexError on the same line.
    type: [ckptfix inspect RUN]
    findings: [latest-fails, folder-name]
  - texts: ["ValueError: Checkpoint directory out/checkpoints/checkpoint_0 (0) already exists. Please manually override `self.save_iteration` with what iteration to start with."]
    match: [Checkpoint directory…already exists, manually override self.save_iteration]
    fault: script
    happened: >-
      With automatic_checkpoint_naming, accelerate numbers its saves from 0 in each new process, and load_state doesn't
      restore the count. After loading checkpoint_N, set `accelerator.project_configuration.iteration = N + 1`. Give a
      new run another project_dir. With total_limit, the oldest checkpoints may have been deleted before this error.

Missing files:
  - texts: ["FileNotFoundError: [Errno 2] No such file or directory: 'checkpoint-500/scheduler.bin'"]
    match: [No such file or directory…scheduler.bin, No such file or directory…scheduler.pt]
    fault: files
    happened: >-
      The scheduler was not saved. accelerate before 0.17 didn't recognise torch 2's, or the save stopped early. A new
      one is put at the step that the run had reached.
    type: [ckptfix repair PATH]
    findings: [scheduler-missing]
  - texts: ["FileNotFoundError: [Errno 2] No such file or directory: 'checkpoint-500/optimizer.bin'"]
    match: [No such file or directory…optimizer.bin, No such file or directory…optimizer.pt]
    fault: files
    happened: >-
      Only the weights were saved, as the diffusers scripts of spring 2023 did, or the save stopped early. Training can
      go on from the weights with a new optimizer, whose settings come from your command.
    type: [ckptfix repair PATH -- COMMAND]
    findings: [optimizer-missing]
  - texts: ["FileNotFoundError: [Errno 2] No such file or directory: 'checkpoint-500/pytorch_model.bin'"]
    match:
      - No such file or directory…pytorch_model.bin
      - No such file or directory…pytorch_model_1.bin
      - No such file or directory…model.safetensors
      - missing pytorch_model.bin
      - no pytorch_model.bin
    fault: files
    happened: >-
      accelerate looks for the model in a file of its own, and the folder has the weights under another name, such as
      pytorch_lora_weights.bin. Renaming the file is not enough, because its keys differ too.
    type: [ckptfix repair PATH -- COMMAND]
    findings: [weights-misnamed]
  - texts: ["FileNotFoundError: [Errno 2] No such file or directory: 'checkpoint-500/trainer_state.json'"]
    match: [No such file or directory…trainer_state.json]
    fault: files
    happened: >-
      Trainer keeps the step in this file, and writes it last. So the save stopped early, or this is the folder of a
      final model and not of a checkpoint. For a checkpoint, repair writes a new one, without the log of losses.
    type: [ckptfix repair PATH]
    findings: [step-missing]
  - texts: ["FileNotFoundError: [Errno 2] No such file or directory: 'checkpoint-500/random_states_1.pkl'"]
    match: [No such file or directory…random_states_]
    unless: [random_states_0.pkl]
    fault: files
    happened: >-
      Each process loads its own RNG state, and this one has none. If the run had fewer processes, set writes the
      missing states and moves the scheduler to match; N is the new number. If it ran on several machines, each may have
      saved to its own disk, so gather the files in one folder instead. Today's accelerate goes on without the file.
    type: [ckptfix set PATH --num-processes N]
    findings: [random-state-missing, processes-differ]
  - texts:
      - "OSError: We couldn't connect to 'https://huggingface.co' to load this model, couldn't find it in the cached files and it looks like out/checkpoint-500/unet_ema is not the path to a directory containing a config.json file."
    match: [unet_ema is not the path to a directory, unet_ema is not a local folder, Repo id must…unet_ema]
    kind: folder
    fault: files
    happened: >-
      The network is not the trouble. The script wants the EMA in unet_ema/, finds no such folder, and takes its name
      for a Hub id. diffusers 0.11 saved no EMA, and 0.12 saved it in custom_checkpoint_0.pkl.
    type: [ckptfix repair PATH -- COMMAND]
    findings: [ema-missing, ema-outdated]
  - texts:
      - "OSError: Error no file named config.json found in directory out/checkpoint-500."
      - "OSError: out/checkpoint-500 does not appear to have a file named config.json."
    match:
      - no file named config.json
      - does not appear to have a file named config.json
      - is not the path to a directory containing a config.json
    kind: folder
    fault: files
    happened: >-
      The script wants each model in a folder of its own, such as unet/, with a config.json. Before diffusers 0.13 they
      were saved as pytorch_model.bin, with none. The config can be taken from the base model.
    type: [ckptfix repair PATH --base MODEL]
    findings: [config-missing, weights-misnamed]
  - texts:
      - "OSError: Error no file named pytorch_lora_weights.bin found in directory out/checkpoint-500."
      - "OSError: Error no file named diffusion_pytorch_model.bin found in directory out/checkpoint-500."
      - "IndexError: list index out of range"
    match: [no file named pytorch_, no file named diffusion_pytorch_model, no file named model.safetensors, list index out of range]
    near: [no file named, _best_guess_weight_name, lora_state_dict, _fetch_state_dict]
    kind: folder
    fault: files
    happened: >-
      The loader found no weights file in the folder. From lora_state_dict, that can come as an IndexError. The weights
      may be there under another name. train_text_to_image_lora.py of diffusers 0.24 saved none at all, and then
      nothing can bring them back.
    type: [ckptfix inspect PATH]
    findings: [weights-missing, weights-misnamed]
  - texts: ["OSError: Error no file named model_index.json found in directory out/checkpoint-500."]
    match: [no file named model_index.json]
    kind: folder
    fault: script
    happened: >-
      A training checkpoint is not a pipeline. Load the base model's pipeline, and give it the trained part: a LoRA
      with load_lora_weights, or a whole model from its folder, such as unet/.
    type: [ckptfix inspect PATH]
  - texts:
      - "RuntimeError: Number of custom checkpoints in folder out/checkpoint-500 does not match the number of registered objects"
      - "Number of found checkpoints does not match the number of registered objects"
    match: [does not match the number of registered objects, Number of custom checkpoints in folder]
    fault: files
    happened: >-
      Each custom_checkpoint_N.pkl needs an object that the script has registered, and the reverse. Old scripts kept a
      copy of the LoRA, the scheduler or the only EMA there, so don't just delete it.
    type: [ckptfix repair PATH -- COMMAND]
    findings: [custom-leftover, copy-missing]

Damaged files:
  - texts:
      - "RuntimeError: PytorchStreamReader failed reading zip archive: failed finding central directory"
      - "OSError: [Errno 22] Invalid argument"
      - "EOFError: Ran out of input"
    match: [PytorchStreamReader failed, '[Errno 22] Invalid argument', EOFError, pickle data was truncated]
    near: [PytorchStreamReader, serialization.py, torch.load, load_state]
    fault: files
    happened: >-
      When this comes from torch.load, the file is empty or cut short: the disk filled or the job was killed during the
      save, or a copy didn't finish. If the weights are whole in another file, --lossy replaces the rest. Otherwise,
      as with a Lightning .ckpt or any checkpoint that is one file, take the newest checkpoint that resumes.
    type: [ckptfix inspect PATH, ckptfix latest RUN, ckptfix repair PATH --lossy]
    findings: [file-damaged]
  - texts:
      - "_pickle.UnpicklingError: invalid load key, 'v'."
      - "WeightsUnpickler error: Unsupported operand 118"
      - "SafetensorError: Error while deserializing header: header too large"
      - "SafetensorError: Error while deserializing header: HeaderTooLarge"
    match: [invalid load key, Unsupported operand 118, Unsupported operand 60, header too large]
    kind: pickle
    fault: files
    happened: >-
      The file is not what its name says. Most often it is a Git LFS pointer ('v', 118) or a web page ('<', 60) that
      was downloaded in its place. Fetch the real one; turning weights_only off won't help.
    type: [ckptfix inspect PATH]
    findings: [file-damaged]
  - texts:
      - "SafetensorError: Error while deserializing header: incomplete metadata, file not fully covered"
      - "SafetensorError: Error while deserializing header: MetadataIncompleteBuffer"
      - "SafetensorError: Error while deserializing header: header too small"
      - "SafetensorError: Error while deserializing header: InvalidHeaderDeserialization"
      - "RuntimeError: Cannot use ``weights_only=True`` with files saved in the legacy .tar format."
    match: [Error while deserializing header, MetadataIncompleteBuffer, saved in the legacy .tar format, filename storages not found]
    kind: pickle
    fault: files
    happened: >-
      The file is empty, cut short or filled with zeros, by a save or a download that didn't finish. Weights that are
      lost can't be rebuilt: fetch the file again, or take an earlier checkpoint.
    type: [ckptfix inspect PATH, ckptfix latest RUN]
    findings: [file-damaged]
  - texts: ["WeightsUnpickler error: Unsupported global: GLOBAL numpy.core.multiarray._reconstruct was not an allowed global by default."]
    match: [GLOBAL numpy.core.multiarray._reconstruct, GLOBAL numpy._core.multiarray._reconstruct, No module named numpy._core]
    kind: pickle
    fault: either
    happened: >-
      A random state holds a numpy array. numpy 2 renamed numpy.core to numpy._core, and safe loading accepts only the
      installed name, which repair can change. If the error stays, accelerate or transformers is older than torch 2.6's
      safe loading: upgrade it.
    type: [ckptfix repair PATH]
    findings: [random-state-outdated]
  - texts:
      - "WeightsUnpickler error: Unsupported global: GLOBAL deepspeed.runtime.fp16.loss_scaler.LossScaler was not an allowed global by default."
      - "WeightsUnpickler error: Unsupported global: GLOBAL deepspeed.runtime.zero.config.ZeroStageEnum was not an allowed global by default."
      - "WeightsUnpickler error: Unsupported global: GLOBAL deepspeed.utils.tensor_fragment.fragment_address was not an allowed global by default."
    match:
      - GLOBAL deepspeed.runtime.fp16.loss_scaler.
      - GLOBAL deepspeed.runtime.zero.config.ZeroStageEnum
      - GLOBAL deepspeed.utils.tensor_fragment.fragment_address
    kind: pickle
    fault: environment
    happened: >-
      DeepSpeed puts this class of its own into its checkpoints, so it is no sign of a damaged or hostile file. The code
      that loads it was written before torch 2.6 made safe loading the default. Upgrade DeepSpeed. If the call is in
      other code, such as an old zero_to_fp32.py, the variable below turns safe loading off: use it only for files that
      you trust. consolidate writes a plain checkpoint, and runs no pickle.
    type:
      - pip install --upgrade deepspeed
      - TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1 COMMAND
      - ckptfix consolidate PATH --output DIR
  - texts: ["_pickle.UnpicklingError: Weights only load failed."]
    match: [Weights only load failed, WeightsUnpickler error]
    kind: pickle
    fault: files
    happened: >-
      Since 2.6, torch.load refuses a pickle that names code it doesn't know. The file may be harmless, damaged or
      hostile. inspect lists what it asks for, and runs none of it. Look there before you turn weights_only off.
    type: [ckptfix inspect PATH]
    findings: [pickle-unsafe]
  - texts: ["json.decoder.JSONDecodeError: Expecting value: line 1 column 1 (char 0)"]
    match: ['JSONDecodeError: Expecting', 'JSONDecodeError: Unterminated string']
    near: [load_from_json]
    fault: files
    happened: >-
      When this comes from Trainer's load_from_json, trainer_state.json is empty or cut short. A new one gets the step
      from the other files, and the best checkpoint from the one beside it, but the log of losses is lost.
    type: [ckptfix repair PATH --lossy]
    findings: [file-damaged]
  - texts:
      - "OSError: [Errno 28] No space left on device"
      - "RuntimeError: PytorchStreamWriter failed writing file data/0: file write failed"
    match: [No space left on device, PytorchStreamWriter failed writing, Disk quota exceeded, inline_container.cc…unexpected pos]
    fault: environment
    happened: >-
      The disk filled. If that was during a save, the newest checkpoint is cut short, and `latest` would take it. Free
      some space, and see which checkpoints are whole.
    type: [ckptfix inspect RUN]
    findings: [file-damaged, latest-fails]

Keys and shapes:
  - texts:
      - "KeyError: 'down_blocks.0.attentions.0.transformer_blocks.0.attn1.processor.to_q_lora.down.weight'"
      - "Some weights of the model checkpoint were not used when initializing UNet2DConditionModel: ['…processor.to_q_lora.down.weight']"
    match: [KeyError…_lora.down.weight, KeyError…_lora.up.weight, were not used when initializing…lora, lora-dropped-with-warning]
    kind: processor
    fault: files
    happened: >-
      A pipeline was saved with its LoRA still attached, so the LoRA's keys are among the model's own. Old releases
      stop at them, and new ones drop them with a warning. The base weights are intact, and the LoRA can be split out.
    type: [ckptfix repair PATH]
    findings: [lora-attached]
  - texts: ["KeyError: 'unet.down_blocks.0.attentions.0.transformer_blocks.0.attn1.processor'"]
    match: [KeyError…attn1.processor, KeyError…attn2.processor]
    kind: processor
    fault: files
    happened: >-
      pytorch_lora_weights.bin was renamed to pytorch_model.bin, but its keys begin with "unet.", which that script's
      loader doesn't expect. The optimizer and the scheduler were not saved either.
    type: [ckptfix repair PATH -- COMMAND]
    findings: [keys-not-loaded, optimizer-missing]
  - texts:
      - 'Unexpected key(s) in state_dict: "module.conv_in.weight"'
      - 'Unexpected key(s) in state_dict: "_orig_mod.conv_in.weight"'
    match: ['key(s) in state_dict: module.', 'key(s) in state_dict: _orig_mod.', 'model loaded: [module.', 'model loaded: [_orig_mod.']
    kind: keys
    fault: files
    happened: >-
      The model was wrapped by DDP ("module.") or torch.compile ("_orig_mod.") on one side and not on the other. If the
      prefix is on the unexpected keys, take it out of the file. If it is on the missing ones, load before you wrap.
    type: [ckptfix rename-keys PATH]
    findings: [keys-leaked]
  - texts: ["size mismatch for q_proj.lora_A.default.weight: copying a param with shape torch.Size([0]) from checkpoint"]
    match: ['copying a param with shape torch.Size([0])']
    kind: keys
    fault: files
    happened: >-
      The weights were saved under DeepSpeed ZeRO-3 or FSDP without being gathered, so the file holds empty tensors, or
      none at all in 40 bytes. The real values are in the shards, if those were saved.
    type: [ckptfix consolidate PATH --output DIR]
  - texts: ["lora key not loaded: unet.down_blocks.1.attentions.0.transformer_blocks.0.attn1.to_k.lora.down.weight"]
    match: [lora key not loaded]
    kind: keys
    fault: files
    happened: >-
      ComfyUI has no layer of that name, and goes on without it. The LoRA is in another tool's spelling, or it is for
      another model than the one that is loaded.
    type: [ckptfix export PATH --to comfyui --output DIR]
  - texts: ['RuntimeError: Error(s) in loading state_dict for LoRANetwork: Missing key(s) in state_dict: "lora_te_text_model_encoder_layers_0_mlp_fc1.alpha"']
    match: [loading state_dict for LoRANetwork]
    kind: keys
    fault: script
    happened: >-
      The network that kohya built is not the saved one. Restore --network_dim, --network_module, --network_args and
      --network_train_unet_only as they were.
    type: [ckptfix inspect PATH -- COMMAND]
  - texts: ["size mismatch for to_q.lora_A.default.weight: copying a param with shape torch.Size([4, 320]) from checkpoint, the shape in current model is torch.Size([8, 320])."]
    match: [size mismatch for, copying a param with shape]
    kind: keys
    fault: script
    happened: >-
      The script built a layer of another shape than was saved: another LoRA rank, another base model, or another
      number of tokens. None can change in the middle of a run. Restore the original flags.
    type: [ckptfix inspect PATH -- COMMAND]
    findings: [command-differs, base-differs]
  - texts:
      - 'RuntimeError: Error(s) in loading state_dict for CLIPTextModel: Missing key(s) in state_dict: "embeddings.position_embedding.weight"'
      - 'Unexpected key(s) in state_dict: "text_model.embeddings.position_ids"'
    match: [loading state_dict for CLIPTextModel, 'in state_dict: text_model.']
    kind: keys
    fault: files
    happened: >-
      The text encoder was saved by another release of transformers. From 5.6 its keys have no "text_model.", and from
      4.31 there is no position_ids. The numbers are sound, and only the names need to change.
    type: [ckptfix repair PATH]
    findings: [keys-not-loaded, buffer-outdated]
  - texts: ["There were missing keys in the checkpoint model loaded: ['lm_head.weight']."]
    match: ['missing keys in the checkpoint model loaded: [lm_head.weight]']
    unless: [unexpected keys in the checkpoint model loaded]
    kind: keys
    fault: nothing
    happened: >-
      If config.json has tie_word_embeddings set to true, this weight is the input embedding under another name. It is
      saved once, and loading the embedding restores it. Only in a model that doesn't tie them is it really missing.
  - texts:
      - 'RuntimeError: Error(s) in loading state_dict for UNet2DConditionModel: Missing key(s) in state_dict: "conv_in.weight"'
      - "There were missing keys in the checkpoint model loaded"
      - "There were unexpected keys in the checkpoint model loaded"
    match: [Error(s) in loading state_dict, key(s) in state_dict, keys in the checkpoint model loaded]
    kind: keys
    fault: either
    happened: >-
      The file's keys are not the model's. If all of them are missing, a wrapper's prefix such as "module." or
      "_orig_mod." has leaked into the file. If only some are, the script builds another model than it saved. Trainer
      only warns and trains on, which is harmless for a tied weight such as lm_head.weight and for nothing else.
    type: [ckptfix inspect PATH -- COMMAND]
    findings: [keys-leaked, keys-not-loaded]
  - texts: ["Removed shared tensor {'lm_head.weight'} while saving. This should be OK, but check by verifying that you don't receive any warning while reloading"]
    match: [Removed shared tensor]
    fault: either
    happened: >-
      Several names share one tensor, and safetensors keeps it under only one of them. For tied weights nothing is lost,
      and today's load_state restores them. If a load stops with those names as missing keys, upgrade accelerate, or
      load with safetensors.torch.load_model. If it lists weights that are not tied, as can happen under DeepSpeed, the
      file lacks them: save with safe_serialization=False.
    type: [ckptfix verify PATH -- COMMAND]
  - texts: ["RuntimeError: Some tensors share memory, this will lead to duplicate memory on disk and potential differences when loading them again"]
    match: [Some tensors share memory]
    fault: script
    happened: >-
      safetensors' save_file refuses tied weights, so they were not saved. Save with safetensors.torch.save_model and
      load with load_model, or use torch.save.
  - texts:
      - "Loading adapter weights from state_dict led to unexpected keys not found in the model"
      - "Loading adapter weights from state_dict led to missing keys in the model"
      - "No LoRA keys associated to UNet2DConditionModel found with the prefix='unet'."
      - "UserWarning: Found missing adapter keys while loading the checkpoint"
      - "ValueError: Invalid LoRA checkpoint."
    match:
      - Loading adapter weights from state_dict led to
      - No LoRA keys associated to
      - Found missing adapter keys
      - Invalid LoRA checkpoint
    fault: files
    happened: >-
      Some of the LoRA's keys are spelled otherwise than the loader wants, and those layers start from scratch. It is
      harmless only where it names a text encoder that was never trained.
    type: [ckptfix inspect PATH, ckptfix repair PATH]
    findings: [keys-not-loaded]
  - texts: ["AttributeError: 'NoneType' object has no attribute 'peft_config'"]
    match: [NoneType object has no attribute peft_config]
    fault: script
    happened: >-
      The load hook can't tell two text encoders of the same class apart, and leaves one as None. SD3's LoRA script
      does that with --train_text_encoder. The checkpoint is sound.
    type: [ckptfix run -- COMMAND]
    findings: [script-broken]
  - texts: ["ValueError: When using the offline mode, you must specify a `weight_name`."]
    match: [you must specify a weight_name]
    fault: environment
    happened: >-
      Under HF_HUB_OFFLINE=1, this diffusers won't guess the LoRA's file, even in a local folder. Unset the variable.
    type: [unset HF_HUB_OFFLINE]

Optimizer, scheduler and random state:
  - texts: ["ValueError: loaded state dict has a different number of parameter groups"]
    match: [different number of parameter groups]
    fault: either
    happened: >-
      The script makes another number of parameter groups than were saved. DreamBooth SDXL had one up to diffusers
      0.23.1, and now has one for each component, which repair mends. Otherwise a flag such as --train_text_encoder or
      kohya's --network_train_unet_only has changed.
    type: [ckptfix repair PATH -- COMMAND]
    findings: [optimizer-groups, command-differs]
  - texts: ["ValueError: loaded state dict contains a parameter group that doesn't match the size of optimizer's group"]
    match: [loaded state dict contains a parameter group, match the size of optimizers group]
    fault: either
    happened: >-
      The script trains another number of parameters than the saved optimizer has. Either a flag that chooses the
      trained layers has changed, or an old release trained layers that today's has no place for. With Trainer, an
      adapter that was loaded without is_trainable=True does it too.
    type: [ckptfix inspect PATH -- COMMAND]
    findings: [command-differs, optimizer-mismatch, keys-surplus]
  - texts:
      - "RuntimeError: output with shape [8] doesn't match the broadcast shape [8, 8]"
      - "RuntimeError: The size of tensor a (4) must match the size of tensor b (8) at non-singleton dimension 0"
    match: [match the broadcast shape, must match the size of tensor b]
    near: [exp_avg, optimizer.step, adam.py, adamw.py]
    fault: files
    happened: >-
      When this comes from the optimizer's first step, its state has landed on other parameters. It is loaded by
      position, and a new release has changed the order. Where the shapes happen to agree, there is no error at all.
    type: [ckptfix repair PATH]
    findings: [moments-misplaced]
  - texts: ["KeyError: 'exp_avg'", "KeyError: 'state1'", "KeyError: 'd_coef'", "KeyError: 'use_bias_correction'"]
    match: ['KeyError: exp_avg', 'KeyError: state1', 'KeyError: d_coef', 'KeyError: use_bias_correction', 'KeyError: betas', 'KeyError: amsgrad']
    fault: script
    happened: >-
      The saved state is another optimizer's: AdamW, 8-bit Adam, Prodigy and Adafactor each keep their own. Restore the
      original --optimizer or --use_8bit_adam.
    type: [ckptfix inspect PATH -- COMMAND]
    findings: [command-differs]
  - texts: ["RuntimeError: Setting different lr values in different parameter groups is only supported for values of 0"]
    match: [Setting different lr values in different parameter groups]
    fault: either
    happened: >-
      Prodigy takes one rate for all groups, as a multiplier of its own estimate. Either the command gives the text
      encoder a rate of its own, or the loaded groups are from a run with another optimizer.
    type: [ckptfix inspect PATH -- COMMAND]
    findings: [command-differs]
  - texts: ["KeyError: \"param 'initial_lr' is not specified in param_groups[0] when resuming an optimizer\""]
    match: [param initial_lr is not specified]
    fault: script
    happened: >-
      The script made a scheduler with last_epoch set, before it had loaded the optimizer. Make the scheduler as for a
      new run, and load both states afterwards.
    type: [ckptfix verify PATH -- COMMAND]
  - texts:
      - "Exception: Optimizer was not in train mode when step is called. Please insert .train() and .eval() calls on the optimizer."
      - "Exception: Not in train mode!"
    match: [not in train mode]
    unless: [is not in train mode]
    fault: script
    happened: >-
      A schedule-free optimizer is saved in eval mode, and loading its state puts it back in that mode, where it refuses
      to step. The checkpoint is sound. Call `optimizer.train()` after the load, or resume under the hook, which makes
      that call for you.
    type: [ckptfix run -- COMMAND]
  - texts: ["ValueError: Tried to step 1001 times. The specified number of total steps is 1000"]
    match: [Tried to step…The specified number of total steps is]
    fault: script
    happened: >-
      OneCycleLR has come to the end of its cycle. Its saved state includes total_steps, so a resume brings back the old
      length even if the script asks for a longer run. To train on, load the optimizer, then build a new scheduler for
      the steps that remain, and don't load the old one's state.
  - texts: ["AssertionError: If capturable=False, state_steps should not be CUDA tensors."]
    match: [state_steps should not be CUDA tensors]
    fault: environment
    happened: >-
      torch 1.12.0 moves Adam's step counts to the GPU as it loads them, and then refuses them there. The checkpoint is
      sound, and later releases load it.
    type: [pip install "torch>1.12.0"]
  - texts: ["TypeError: RNG state must be a torch.ByteTensor"]
    match: [RNG state must be a torch.ByteTensor]
    fault: script
    happened: >-
      An RNG state must be bytes on the CPU, even a GPU's. Most often torch.load's map_location has moved it to the GPU
      with the rest of the checkpoint. Load with map_location="cpu", or pass `state.cpu()` to set_rng_state.
  - texts: ["KeyError: 'step'"]
    match: ['KeyError: step']
    near: [load_state]
    unless: [__setstate__]
    kind: step
    fault: environment
    happened: >-
      From load_state, this is accelerate 0.32 or 0.33 failing to load the random states, which are absent or in another
      release's form. That "step" counts accumulated batches, and is not the training step.
    type: [ckptfix inspect PATH, pip install "accelerate>=0.34"]
    findings: [random-state-missing]
  - texts: ["KeyError: 'step' (in Adam's __setstate__)"]
    match: ['KeyError: step']
    near: [__setstate__]
    kind: step
    fault: script
    happened: >-
      Adam was given the state of an optimizer that counts no steps, such as SGD. Build the optimizer that the run was
      saved with, or load only the weights and let the new optimizer start afresh.
  - texts:
      - "Could not load random states"
      - "Didn't find an RNG file, if you are resuming a training that was launched in a distributed fashion, reproducibility is not guaranteed."
      - "Didn't manage to set back the RNG states of the CUDA"
    match: [Could not load random states, Didnt find an RNG file, set back the RNG states, random state is not restored]
    fault: files
    happened: >-
      Training goes on correctly, but with other noise and another data order. The random states are from another major
      version of numpy, which repair mends, or were saved for another number of processes, which set does.
    type: [ckptfix repair PATH, ckptfix set PATH --num-processes N]
    findings: [random-state-outdated, random-state-missing]
  - texts:
      - "RuntimeError: Attempting to deserialize object on a CUDA device but torch.cuda.is_available() is False."
      - "RuntimeError: Expected all tensors to be on the same device, but found at least two devices, cuda:0 and cpu!"
    match: [Attempting to deserialize object on, Expected all tensors to be on the same device, same index must be on the same device]
    near: [deserialize, exp_avg, optimizer.step, adam.py, adamw.py]
    fault: script
    happened: >-
      Saved tensors were loaded to a device that this machine lacks, or that their parameters are not on. Load with
      map_location="cpu", and load the optimizer after the model has moved to its device.
    type: [ckptfix verify PATH -- COMMAND]
  - texts: ["torch.OutOfMemoryError: CUDA out of memory."]
    match: [CUDA out of memory, OutOfMemoryError]
    fault: environment
    happened: >-
      If only a resumed run runs out, it is because the optimizer's state is on the GPU from the first forward pass, and
      a loaded copy may still be held beside it. Load with map_location="cpu", and drop the loaded dict. It says nothing
      against the files, which can be proved on the CPU.
    type: [ckptfix verify PATH --device cpu]

Trainer and PEFT:
  - texts:
      - "ValueError: Can't find a valid checkpoint at out/checkpoint-500"
      - "ValueError: No valid checkpoint found in output directory (out)"
    match: [Cant find a valid checkpoint at, No valid checkpoint found in output directory]
    fault: either
    happened: >-
      Trainer found no weights in that folder, or no checkpoint-N in output_dir. The path may be the run's and not a
      checkpoint's, or the save stopped early. Under DeepSpeed it wants a global_stepN folder, which a run without
      DeepSpeed, or with save_only_model, doesn't write.
    type: [ckptfix inspect PATH]
  - texts:
      - "Could not locate the best model at out/checkpoint-500/pytorch_model.bin"
      - "The best checkpoint out/checkpoint-500 recorded in the resumed state does not exist anymore."
    match: [Could not locate the best model at, recorded in the resumed state does not exist]
    fault: files
    happened: >-
      best_model_checkpoint in trainer_state.json names a folder that was moved or deleted. The run ends with its last
      weights and not its best. In the checkpoint that you resume from, repair points it at a folder of that name beside
      it, or else clears it.
    type: [ckptfix repair PATH]
    findings: [best-missing]
  - texts: ["ValueError: 'out/checkpoint-3000' is not in list"]
    match: [checkpoint-…is not in list]
    near: [_sorted_checkpoints, best_model_checkpoint]
    fault: environment
    happened: >-
      At each save, transformers before 4.35 looks for best_model_checkpoint among the folders in output_dir, and
      compares the paths as text. It stops if that checkpoint was deleted, or output_dir has moved or is spelled another
      way. Upgrade, or set best_model_checkpoint to null in the trainer_state.json that you resume from.
    type: [pip install "transformers>=4.35"]
  - texts:
      - "Warning: The following arguments do not match the ones in the `trainer_state.json` within the checkpoint directory"
      - "save_steps: 100 (from args) != 500 (from trainer_state.json)"
    match: [do not match the ones in the trainer_state.json, (from args) != … (from trainer_state.json)]
    fault: script
    happened: >-
      The batch size, or the steps between logs, evaluations or saves, differ from the saved run's. Trainer keeps the
      saved logging_steps, eval_steps and save_steps, so to change those, edit them in trainer_state.json. With another
      number of examples in a step it skips the wrong part of the data: restore the batch size, or pass
      --ignore_data_skip. inspect checks your command for that.
    type: [ckptfix inspect PATH -- COMMAND]
    findings: [arguments-differ]
  - texts: ["TypeError: unsupported operand type(s) for //: 'NoneType' and 'int'"]
    match: ['unsupported operand type(s) for //: NoneType and int']
    near: [train_batch_size, compare_trainer_and_checkpoint_args]
    fault: files
    happened: >-
      When this comes as Trainer resumes, trainer_state.json has no train_batch_size, which older releases didn't write.
      repair takes it from the run's arguments.
    type: [ckptfix repair PATH]
    findings: [fields-rejected]
  - texts: ["ValueError: Can't find a checkpoint index (pytorch_model.bin.index.json or model.safetensors.index.json) in out/checkpoint-500."]
    match: [Cant find a checkpoint index]
    fault: script
    happened: >-
      The checkpoint holds an adapter, and Trainer loads one only into a PeftModel. After model.add_adapter it looks for
      a whole model instead. The files are sound. Resume under the hook, which loads the adapter by name, or build the
      model with `get_peft_model(model, config)`.
    type: [ckptfix run -- COMMAND]
    findings: [adapter-unloadable]
  - texts: ["UserWarning: Already found a `peft_config` attribute in the model. This will lead to having multiple adapters in the model."]
    match: [Already found a peft_config]
    fault: script
    happened: >-
      An adapter is being added to a model that has one. That is harmless if you want two, under different names. Under
      the same name, the new adapter replaces the one that was loaded, and training starts again from scratch. Call
      either `PeftModel.from_pretrained(base, path, is_trainable=True)` or `get_peft_model`, and never both. If it is a
      diffusers script's load hook that adds the second, `ckptfix run` undoes that.
  - texts: ["RuntimeError: element 0 of tensors does not require grad and does not have a grad_fn"]
    match: [element 0 of tensors does not require grad]
    fault: script
    happened: >-
      The loss depends on nothing that is being trained. If this began when you loaded an adapter, pass
      is_trainable=True to PeftModel.from_pretrained, which freezes it by default. Reentrant gradient checkpointing on
      a frozen base does it too; then call `model.enable_input_require_grads()`.
  - texts:
      - "TypeError: LoraConfig.__init__() got an unexpected keyword argument 'corda_config'"
      - "UserWarning: Unexpected keyword arguments ['corda_config'] for class LoraConfig, these are ignored."
    match: [Config.__init__() got an unexpected keyword argument, Unexpected keyword arguments…for class]
    fault: either
    happened: >-
      adapter_config.json was written by a newer PEFT than the one that loads it. A field at its default can be dropped.
      One that was in use needs the newer PEFT.
    type: [ckptfix inspect PATH, pip install --upgrade peft]
  - texts: ["TypeError: TrainerState.__init__() got an unexpected keyword argument 'best_global_step'"]
    match: [TrainerState.__init__() got an unexpected keyword argument]
    fault: environment
    happened: trainer_state.json was written by a newer transformers than the one that loads it.
    type: [ckptfix inspect PATH, pip install --upgrade transformers]
  - texts: ["ValueError: Can't find 'adapter_config.json' at 'out/checkpoint-500'"]
    match: [Cant find adapter_config.json]
    fault: either
    happened: >-
      PEFT was given a folder with no adapter_config.json. The path is wrong, or the folder holds a whole model, or a
      LoRA in diffusers' or kohya's form, which export converts.
    type: [ckptfix inspect PATH, ckptfix export PATH --to peft --output DIR]
  - texts: ["ValueError: Due to a serious vulnerability issue in `torch.load`, even with `weights_only=True`, we now require users to upgrade torch to at least v2.6"]
    match: [serious vulnerability issue in torch.load]
    fault: environment
    happened: >-
      This transformers won't load an optimizer, a scheduler or a random state with a torch before 2.6. The files are
      not at fault.
    type: [pip install "torch>=2.6"]

kohya:
  - texts: ["AssertionError: max_train_steps should be greater than initial step"]
    match: [max_train_steps should be greater than initial step]
    fault: either
    happened: >-
      The step in train_state.json has reached --max_train_steps, which counts from the start of the run and not from
      the resume. Raise it, or count again from 0.
    type: [ckptfix inspect PATH, ckptfix set PATH --step 0]

Lightning:
  - texts:
      - "KeyError: 'Trying to restore optimizer state but checkpoint contains only the model. This is probably due to `ModelCheckpoint.save_weights_only` being set to `True`.'"
    match: [checkpoint contains only the model]
    fault: files
    happened: >-
      The file was saved with save_weights_only=True, so it has no optimizer or scheduler, and fit can't resume from it.
      latest finds a whole checkpoint, if the folder has one. Otherwise start a new run from these weights: build the
      module with `load_from_checkpoint`, and call fit without ckpt_path.
    type: [ckptfix latest RUN]
    findings: [optimizer-missing]
  - texts: ["MisconfigurationException: You restored a checkpoint with current_epoch=10, but you have set Trainer(max_epochs=5)."]
    match: [You restored a checkpoint with current_epoch]
    fault: script
    happened: >-
      max_epochs counts from the start of the run, and not from the resume. Set it to the checkpoint's epoch plus the
      number of epochs that you want to add.
  - texts: ["KeyError: 'pytorch-lightning_version'"]
    match: ['KeyError: pytorch-lightning_version']
    fault: script
    happened: >-
      The file is not a whole Lightning checkpoint. It is a plain state dict, or the module's on_save_checkpoint has
      cleared Lightning's own entries. Load its weights with torch.load and load_state_dict, and call fit without
      ckpt_path. The optimizer and the step then start again.
  - texts: ['.fit(ckpt_path="last") is set, but there is no last checkpoint available. No checkpoint will be loaded.']
    match: [there is no last checkpoint available]
    fault: script
    happened: >-
      Training has started from step 0, which is right only for a new run. "last" needs ModelCheckpoint(save_last=True),
      and looks in this run's folder, which a logger numbers anew each time. Give ModelCheckpoint a fixed dirpath, or
      pass as ckpt_path the file that latest prints for the earlier run's folder.
    type: [ckptfix latest RUN]
  - texts: ["UserWarning: The dirpath has changed from 'version_0/checkpoints' to 'version_1/checkpoints', therefore `best_model_score`, `kth_best_model_path`, `kth_value`, `last_model_path` and `best_k_models` won't be reloaded."]
    match: [The dirpath has changed from]
    fault: script
    happened: >-
      Training resumes correctly, but ModelCheckpoint forgets the best scores so far, so a worse model may be saved as
      the best. To keep them, give ModelCheckpoint the earlier run's dirpath.

ai-toolkit, SimpleTuner and OneTrainer:
  - texts: ["Failed to load optimizer state from output/my_lora/optimizer.pt"]
    match: [Failed to load optimizer state from]
    fault: either
    happened: >-
      ai-toolkit goes on from the saved weights with a new optimizer, and its next save overwrites optimizer.pt. Stop it
      if you want that state. The next line of the log gives the reason. Give inspect the job's folder. If it finds
      the file whole, see whether the config's optimizer or trained layers have changed. A damaged optimizer can't be
      recovered.
    type: [ckptfix inspect PATH]
    findings: [file-damaged]
  - texts: ["Error loading training state: Expecting value: line 1 column 1 (char 0)"]
    match: [Error loading training state]
    fault: files
    happened: >-
      SimpleTuner couldn't read training_state.json, and counts from step 0 with the trained weights. Stop it before it
      saves over earlier checkpoints. repair writes a new file with the true step, and asks for --lossy if that replaces
      a damaged one.
    type: [ckptfix repair PATH]
    findings: [file-damaged, step-missing]
  - texts: ["Could not load EMA model: [Errno 2] No such file or directory: 'checkpoint-500/transformer_ema/ema_model.pt'"]
    match: [Could not load EMA model]
    fault: files
    happened: >-
      SimpleTuner goes on without the saved EMA, and starts the average again. The trained weights are not affected. To
      keep the average, stop it, and resume from a checkpoint whose EMA is whole; inspect shows which those are.
    type: [ckptfix inspect RUN]
    findings: [file-damaged, state-skipped]
  - texts: ["Exception: could not load LoRA: workspace/run/backup/2026-08-20_10-00-04-backup-4-0-4"]
    match: [could not load LoRA]
    fault: files
    happened: >-
      OneTrainer continues from the last folder in backup/ by name, whole or not. That one has no meta.json, or its LoRA
      is damaged. repair writes a missing meta.json, and with --lossy sets damaged backups aside so that OneTrainer takes
      the last whole one. If the path is not a backup's, check the LoRA base model in your settings.
    type: [ckptfix inspect RUN, ckptfix repair RUN --lossy]
    findings: [step-missing, file-damaged, latest-fails]

FSDP and DeepSpeed:
  - texts: ["RuntimeError: Missing key in checkpoint state_dict: optimizer.state.lm_head.weight.step."]
    match: [Missing key in checkpoint state_dict, Size mismatch between saved…and current]
    kind: dcp
    fault: either
    happened: >-
      The process wants a tensor that the shards don't hold, or hold in another shape. The model is wrapped, compiled
      or frozen otherwise than in the saved run, or that parameter never had a gradient and so has no optimizer state.
    type: [ckptfix inspect PATH, ckptfix consolidate PATH --output DIR]
  - texts:
      - "FileNotFoundError: [Errno 2] No such file or directory: 'checkpoint-500/pytorch_model_fsdp_0/__1_0.distcp'"
      - "FileNotFoundError: [Errno 2] No such file or directory: 'checkpoint-500/pytorch_model_fsdp_0/.metadata'"
      - "torch.distributed.checkpoint.api.CheckpointException: CheckpointException ranks:dict_keys([0, 1])"
    match: [No such file or directory….distcp, No such file or directory….metadata, CheckpointException]
    kind: dcp
    fault: files
    happened: >-
      A sharded save or load failed on some rank, most often for a shard that is missing or cut short. Each machine may
      have written to its own disk, and a copy with * leaves out the hidden .metadata. Gather them in one folder.
    type: [ckptfix inspect PATH]
  - texts:
      - "ValueError: Checkpoint found at out/checkpoint-500 is only supported when using PyTorch FSDP"
      - "FileNotFoundError: [Errno 2] No such file or directory: 'checkpoint-500/pytorch_model_fsdp.bin'"
    match: [only supported when using PyTorch FSDP, No such file or directory…pytorch_model_fsdp.bin]
    fault: script
    happened: >-
      The checkpoint was saved under FSDP and this run has none, or the reverse, or fsdp_state_dict_type has changed.
      Launch as before, or turn the shards into a plain checkpoint.
    type: [ckptfix consolidate PATH --output DIR]
  - texts: ["ZeRORuntimeException: The checkpoint being loaded used a DP world size of 8 but the current world size is 4."]
    match: [used a DP world size of]
    fault: script
    happened: >-
      ZeRO's state is cut into one piece for each process, and DeepSpeed doesn't cut it anew. Launch with the old
      number, or make a plain checkpoint of the shards.
    type: [ckptfix inspect PATH, ckptfix consolidate PATH --output DIR]
  - texts:
      - "Unable to find latest file at out/checkpoint-500/latest, if trying to load latest checkpoint please ensure this file exists"
      - "ValueError: [deepspeed] failed to resume from checkpoint out/checkpoint-500"
      - "assert len(self.ckpt_list) > 0"
    match: [Unable to find latest file, '[deepspeed] failed to resume from checkpoint', assert len(self.ckpt_list) > 0]
    fault: files
    happened: >-
      DeepSpeed reads the name of its folder, such as global_step500, from the file "latest". That is missing, or names
      a folder without the model's states. DeepSpeed itself may only warn, and train from the start.
    type: [ckptfix inspect PATH]
  - texts:
      - "ValueError: Expected 8 of '*_optim_states.pt' under 'checkpoint-500/global_step500' but found 4 files."
      - "FileNotFoundError: [Errno 2] No such file or directory: 'global_step500/zero_pp_rank_1_mp_rank_00_optim_states.pt'"
    match: ['of *_optim_states.pt under', No such file or directory…_optim_states.pt, No such file or directory…_model_states.pt, cant find…_states.pt files in directory]
    fault: files
    happened: >-
      A rank's shard is missing. Each machine may have written to its own disk: gather them in one folder. If a rank
      died during the save, its part is lost, so take an earlier checkpoint.
    type: [ckptfix inspect PATH]

Trouble with no error message:
  - texts: [The loss is NaN]
    match: [loss is nan, loss=nan, 'loss: nan', nan loss, loss nan, silent-nan, goes nan, becomes nan, weights nan, is nan from, are nan]
    kind: symptom
    fault: either
    happened: >-
      In pure fp16, Adam's eps and second moments round to zero, and the first update writes NaN, even at a rate of 0.
      A loss scale that has collapsed does it too. Checkpoints saved since then are lost. Go back to the last good one,
      and keep the trained parameters in fp32, as the hook does.
    type: [ckptfix inspect RUN, ckptfix run -- COMMAND]
    findings: [weights-not-finite, scaler-collapsed, fp16-adam]
  - texts: [Black images or a run that stops learning]
    match: [black image, stops learning, stopped learning, not learning, silent-no-progress, step was skipped, exploding variance, loss scale already at minimum]
    kind: symptom
    fault: script
    happened: >-
      If activations overflow fp16, every step is skipped, the loss scale falls to 0 and the weights look clean; verify
      names the module, and bf16 cures it. If it began with a resume, the optimizer may hold parameters that the load
      replaced.
    type: [ckptfix inspect RUN, ckptfix verify PATH -- COMMAND]
    findings: [scaler-collapsed, fp16-overflow, run-stalled, optimizer-detached]
  - texts: [The loss explodes after a resume]
    match: [loss explodes, loss spike, loss jumps, blowup, blows up, exp_avg_sq==0, underflowed exp_avg_sq]
    kind: symptom
    fault: files
    happened: >-
      Adam's second moments were saved in fp16 and have rounded to zero, so weights move by thousands of times the rate.
      Or the moments have landed on other layers.
    type: [ckptfix inspect PATH]
    findings: [moments-underflowed, moments-misplaced]
  - texts: [A new learning rate is ignored]
    match: [learning rate…ignored, learning_rate…ignored, lr is ignored, change the learning rate, learning rate…not change, learning rate doesnt change]
    kind: symptom
    fault: files
    happened: The saved optimizer and scheduler hold the old rate, and override the command line when they are loaded.
    type: [ckptfix set PATH --lr X]
    findings: [settings-overridden]
  - texts: [The rate jumps with another number of GPUs]
    match: [number of gpus, gpu count, more gpus, fewer gpus, number of processes, steps x processes]
    kind: symptom
    fault: files
    happened: >-
      accelerate advances the scheduler once for each process, so its saved position means another step on another
      number of them.
    type: [ckptfix set PATH --num-processes N]
    findings: [processes-differ]
  - texts: [The step counter starts again from 0]
    match: [step counter, from step 0, wrong step, steps reset]
    kind: symptom
    fault: either
    happened: >-
      The diffusers scripts take the step from the folder's name, and train from the start if the resume argument is
      empty. kohya's train_state.json counts from the last resume.
    type: [ckptfix inspect PATH, ckptfix set PATH --step N]
    findings: [folder-name, counters-differ]
  - texts: [The LoRA is weaker or stronger after a resume]
    match: [lora is weaker, lora is stronger, half strength, of the lora scale, use_rslora raises no error]
    kind: symptom
    fault: script
    happened: A LoRA's strength is alpha / rank, and the scripts never read a saved alpha. Give them the original one.
    type: [ckptfix inspect PATH -- COMMAND]
    findings: [alpha-differs]
  - texts: ["It resumes wrongly, with no error"]
    match: [resumes wrongly, starts from scratch, worse after resum, loads nothing, no error, without a warning]
    kind: symptom
    fault: either
    happened: >-
      The LoRA scripts ignore keys that they don't know, and load optimizer state by position. Trainer skips a missing
      optimizer or scheduler. So a load that raises nothing proves nothing.
    type: [ckptfix inspect PATH -- COMMAND, ckptfix verify PATH -- COMMAND]
    findings: [keys-not-loaded, moments-misplaced]
