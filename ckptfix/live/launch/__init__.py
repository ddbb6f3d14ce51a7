"""Start the user's training command with ckptfix inside each of its processes. Nothing here imports torch."""
