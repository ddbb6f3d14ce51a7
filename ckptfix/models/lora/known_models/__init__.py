"""The families of models that can be exported for ComfyUI or kohya. Each is one `KnownModel` in a module here."""

import re
from collections.abc import Mapping

from ckptfix.models.lora.known_models import cross_attention, one_stream, two_streams
from ckptfix.models.lora.known_models.cross_attention import SD, SDXL
from ckptfix.models.lora.known_models.model import KnownModel
from ckptfix.models.lora.known_models.two_streams import FLUX, SD3

__all__ = ["ALL", "BY_OPTION", "FLUX", "GUESS_KEY", "MODEL_KEY", "SD", "SD3", "SDXL", "TRANSFORMERS", "KnownModel"]

MODEL_KEY = "ckptfix.model"  # In a file's header, this has the `option` of a family, or else the name of a class.
GUESS_KEY = "ckptfix.guessed_model"  # The keys were spelled for this family on a guess, so they prove nothing.
TRANSFORMERS = (
    *(SD3, FLUX, two_streams.FLUX2, two_streams.QWEN_IMAGE, one_stream.Z_IMAGE, cross_attention.WAN),
    *(two_streams.HUNYUAN_VIDEO, one_stream.LUMINA2, one_stream.HIDREAM, two_streams.CHROMA, one_stream.KREA2),
    *(one_stream.IDEOGRAM4, one_stream.ERNIE_IMAGE, two_streams.QWEN_IMAGE_21, two_streams.HUNYUAN_VIDEO_15),
    *(two_streams.HUNYUAN_IMAGE, two_streams.FRAMEPACK, cross_attention.WAN_VACE, cross_attention.PIXART),
    *(two_streams.AURAFLOW, cross_attention.LTX_VIDEO, cross_attention.LTX2, two_streams.MOCHI),
    *(cross_attention.COSMOS, cross_attention.COSMOS_PREDICT2, cross_attention.KANDINSKY5),
    *(one_stream.COGVIDEOX, two_streams.LONGCAT_IMAGE, two_streams.OVIS_IMAGE, one_stream.FLUX3),
    *(one_stream.MINIMAX_H3, cross_attention.ANIMA, cross_attention.WAN_ANIMATE, cross_attention.WAN_ANIMATE_2),
    *(cross_attention.HUNYUAN_DIT, cross_attention.ACE_STEP, one_stream.MINIMAX_H3_IMAGE, one_stream.MINIMAX_MUSIC),
)
ALL = (SD, SDXL, *TRANSFORMERS)
BY_OPTION = {model.option: model for model in ALL}


def of_class(class_name: str) -> list[KnownModel]:
    """Return the families that diffusers builds with this class."""
    if class_name == "UNet2DConditionModel":
        return [SD, SDXL]
    return [model for model in TRANSFORMERS if model.class_name == class_name]


def of_header(metadata: Mapping[str, str]) -> KnownModel | None:
    """Return the family that ckptfix or kohya has named in a file's header, if any."""
    version = metadata.get("ss_base_model_version", "")
    by_kohya = (model for model in ALL if model.header and re.fullmatch(model.header, version))
    return BY_OPTION.get(metadata.get(MODEL_KEY, "")) or next(by_kohya, None)
