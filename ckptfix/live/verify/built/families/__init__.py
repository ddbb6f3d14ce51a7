"""The training loss of each class of real model, on a small synthetic batch.

Another family is one function in this package, and one row here.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from ckptfix.live.verify.built.families import images, unets, videos
from ckptfix.live.verify.built.families.batch import Batch

LOSSES: Mapping[str, Callable[[Any, Batch], torch.Tensor]] = {
    "UNet2DConditionModel": unets.conditional,
    "UNet2DModel": unets.unconditional,
    "ControlNetModel": unets.controlnet,
    "T2IAdapter": unets.t2i_adapter,
    "FluxTransformer2DModel": images.flux,
    "FluxControlNetModel": images.flux,
    "SD3Transformer2DModel": images.sd3,
    "SD3ControlNetModel": images.sd3,
    "PixArtTransformer2DModel": images.pixart,
    "Flux2Transformer2DModel": images.flux2,
    "QwenImageTransformer2DModel": images.qwen_image,
    "ZImageTransformer2DModel": images.z_image,
    "SanaTransformer2DModel": images.sana,
    "Lumina2Transformer2DModel": images.lumina2,
    "HiDreamImageTransformer2DModel": images.hidream,
    "Krea2Transformer2DModel": images.krea2,
    "Ideogram4Transformer2DModel": images.ideogram4,
    "CogView4Transformer2DModel": images.cogview4,
    "UVit2DModel": images.amused,
    "PriorTransformer": images.prior,
    "WanTransformer3DModel": videos.wan,
    "CogVideoXTransformer3DModel": videos.cogvideox,
    "CosmosTransformer3DModel": videos.cosmos,
}
# The losses of these classes go through the base model's UNet, if there is a base.
STEERS_UNET = ("ControlNetModel", "T2IAdapter")
