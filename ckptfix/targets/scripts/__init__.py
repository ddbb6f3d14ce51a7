"""Read facts from a training script's source. The script is parsed, and never run."""
