"""LoRA's key dialects and scale. Nothing here touches a file."""
