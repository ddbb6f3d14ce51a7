"""List the training scripts that ckptfix knows by name, their defaults, and the flags that change what they save."""

from ckptfix.core.target import Script

SD, SDXL, FLUX, SD3, PIXART = "SD LoRA", "SDXL LoRA", "Flux LoRA", "SD3 LoRA", "PixArt LoRA"
UNET, UNCONDITIONAL = "UNet fine-tune", "unconditional model"
TEXT, DORA, RSLORA, EMA, OPTIMIZER = "train_text_encoder", "use_dora", "use_rslora", "use_ema", "optimizer"

KONTEXT = "train_dreambooth_lora_flux_kontext.py"
# All scripts but these multiply their schedule's length by the number of processes.
FIXED_SCHEDULE = frozenset(
    {
        "train_instruct_pix2pix_sdxl.py",
        "train_t2i_adapter_sdxl.py",
        "train_text_to_image_lora_sdxl.py",
        "train_text_to_image_sdxl.py",
        "train_unconditional.py",
    }
)

DEFAULTS = {"rank": 4, "learning_rate": 1e-4, "adam_weight_decay": 1e-2, "train_batch_size": 16}
# These are the defaults of the DreamBooth LoRA scripts of all newer models.
RECENT_LORA = DEFAULTS | {"adam_weight_decay": 1e-4, "train_batch_size": 4}
_SMALL_BATCH = DEFAULTS | {"train_batch_size": 4, "learning_rate": 5e-6}
_GROUPED = DEFAULTS | {
    "adam_weight_decay": 1e-4,
    "train_batch_size": 4,
    "text_encoder_lr": 5e-6,
    "adam_weight_decay_text_encoder": 1e-3,
}

LORA = (
    Script(
        "dreambooth-lora", "train_dreambooth_lora.py", SD, frozenset({TEXT}), _SMALL_BATCH | {"learning_rate": 5e-4}
    ),
    Script("text-to-image-lora", "train_text_to_image_lora.py", SD, defaults=DEFAULTS),
    Script(
        "dreambooth-lora-sdxl",
        "train_dreambooth_lora_sdxl.py",
        SDXL,
        frozenset({TEXT, DORA, OPTIMIZER}),
        _GROUPED,
        group_per_component=True,
    ),
    Script("text-to-image-lora-sdxl", "train_text_to_image_lora_sdxl.py", SDXL, frozenset({TEXT}), DEFAULTS),
    Script(
        "dreambooth-lora-flux",
        "train_dreambooth_lora_flux.py",
        FLUX,
        frozenset({TEXT, OPTIMIZER, "lora_alpha", "lora_layers"}),
        _GROUPED | {"lora_alpha": 4},
        group_per_component=True,
        twins=(KONTEXT,),
    ),
    Script(
        "dreambooth-lora-sd3",
        "train_dreambooth_lora_sd3.py",
        SD3,
        frozenset({TEXT, OPTIMIZER, "lora_layers"}),
        _GROUPED,
        group_per_component=True,
    ),
)
PEFT = (
    Script(
        "pixart-lora",
        "train_pixart_lora_hf.py",
        PIXART,
        frozenset({DORA, RSLORA}),
        DEFAULTS | {"learning_rate": 1e-6, "lora_alpha": 8},
    ),
)
PRETRAINED = (
    Script("dreambooth", "train_dreambooth.py", UNET, frozenset({TEXT}), _SMALL_BATCH),
    Script(
        "text-to-image",
        "train_text_to_image.py",
        UNET,
        frozenset({EMA}),
        DEFAULTS,
        twins=("train_text_to_image_sdxl.py", "train_instruct_pix2pix.py", "train_instruct_pix2pix_sdxl.py"),
    ),
    Script(
        "unconditional",
        "train_unconditional.py",
        UNCONDITIONAL,
        frozenset({EMA}),
        DEFAULTS
        | {"adam_beta1": 0.95, "adam_weight_decay": 1e-6}
        | {"ema_max_decay": 0.9999, "ema_inv_gamma": 1.0, "ema_power": 0.75},
    ),
    Script(
        "controlnet",
        "train_controlnet.py",
        "ControlNet",
        defaults=_SMALL_BATCH,
        twins=("train_controlnet_sdxl.py", "train_controlnet_sd3.py"),
    ),
    Script(
        "controlnet-flux", "train_controlnet_flux.py", "Flux ControlNet", frozenset({"use_adafactor"}), _SMALL_BATCH
    ),
    Script("control-flux", "train_control_flux.py", "Flux Control fine-tune", defaults=_SMALL_BATCH),
    Script("t2i-adapter", "train_t2i_adapter_sdxl.py", "T2I-Adapter", defaults=_SMALL_BATCH),
    *(
        Script(
            f"dreambooth-{name.lower()}",
            f"train_dreambooth_{name.lower()}.py",
            f"{name} fine-tune",
            frozenset({TEXT, OPTIMIZER}),
            _GROUPED,
            group_per_component=True,
        )
        for name in ("Flux", "SD3")
    ),
)
TEXTUAL_INVERSION = (
    Script("textual-inversion", "textual_inversion.py", "textual inversion", defaults=DEFAULTS),
    Script("textual-inversion-sdxl", "textual_inversion_sdxl.py", "SDXL textual inversion", defaults=DEFAULTS),
)
# This maps each layout to the names that its scripts give their tracker by default.
TRACKERS = {
    "dreambooth-lora": ("dreambooth-lora",),
    "text-to-image-lora": ("text2image-fine-tune",),
    "dreambooth-lora-sdxl": ("dreambooth-lora-sd-xl", "dreambooth-lora-playground"),
    "text-to-image-lora-sdxl": ("text2image-fine-tune",),
    "dreambooth-lora-flux": ("dreambooth-flux-dev-lora",),
    "dreambooth-lora-sd3": ("dreambooth-sd3-lora",),
    "dreambooth": ("dreambooth",),
    "text-to-image": ("text2image-fine-tune", "text2image-fine-tune-sdxl", "instruct-pix2pix", "instruct-pix2pix-xl"),
    "controlnet": ("train_controlnet", "sd_xl_train_controlnet"),
    "controlnet-flux": ("flux_train_controlnet",),
    "control-flux": ("flux_train_control",),
    "t2i-adapter": ("sd_xl_train_t2iadapter",),
    "dreambooth-flux": ("dreambooth-flux-dev-lora",),
    "dreambooth-sd3": ("dreambooth-sd3",),
    "textual-inversion": ("textual_inversion",),
    "textual-inversion-sdxl": ("textual_inversion",),
}
ALL = (*LORA, *PEFT, *PRETRAINED, *TEXTUAL_INVERSION)
