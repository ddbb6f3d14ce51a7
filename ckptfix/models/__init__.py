"""What ckptfix knows about models: their keys, the order of their parameters, and the dialects of LoRA."""
