"""What a training script's source shows. The script is parsed, and never run."""
