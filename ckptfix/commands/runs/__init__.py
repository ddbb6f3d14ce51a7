"""What the commands do with a whole folder of checkpoints."""
