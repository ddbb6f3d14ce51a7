"""LoRA adapters, their alpha and their base model."""
