"""Tell which family a model is of, by its class or by its layers. Every command takes its answer from here."""

from enum import Enum


class Family(Enum):
    """A family of base models."""

    SD = "sd"
    SDXL = "sdxl"
    SD3 = "sd3"
    FLUX = "flux"

    def __str__(self) -> str:
        return "Flux" if self is Family.FLUX else self.name
