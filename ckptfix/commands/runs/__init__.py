"""The commands that work on a run's whole folder of checkpoints."""
