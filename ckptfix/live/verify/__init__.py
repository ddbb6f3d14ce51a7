"""`ckptfix verify`: load the checkpoint for real, compare, and take a step."""
