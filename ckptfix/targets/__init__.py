"""Reading a `Target` from options, a training command and the environment. Nothing here runs the command."""

import math
from collections.abc import Sequence

from ckptfix.errors import CkptfixError
from ckptfix.immutable import immutable
from ckptfix.target import Base, Precision, Target
from ckptfix.targets import base_model, command, launcher, libraries


@immutable
class TargetOptions:
    """As typed. Each option overrides what the command says."""

    base: str | None = None
    base_revision: str | None = None
    base_variant: str | None = None
    mixed_precision: str | None = None
    layout: str | None = None
    python: str | None = None
    lora_alpha: float | None = None
    command: Sequence[str] = ()


def resolve(options: TargetOptions) -> Target:
    if options.lora_alpha is not None and not math.isfinite(options.lora_alpha):
        raise CkptfixError(f"--lora-alpha needs a number, not {options.lora_alpha}")
    parsed = command.parse(options.command) if options.command else None
    flags = parsed.flags if parsed else {}

    base = None
    if location := options.base or flags.get("pretrained_model_name_or_path", flags.get("model_config_name_or_path")):
        variant = options.base_variant or flags.get("variant")
        revision = options.base_revision or flags.get("revision")
        base = Base(
            location,
            revision,
            variant,
            base_model.read_shapes(location, variant),
            base_model.transformer(location),
            base_model.decoder(location),
        )

    precision = None
    if stated := options.mixed_precision or flags.get("mixed_precision"):
        precision = launcher.parse_precision(stated, "the training command's --mixed_precision")
    elif parsed:
        precision = parsed.launch.precision or Precision.NO
    return Target(libraries.read(options.python), parsed, base, precision, options.layout, options.lora_alpha)
