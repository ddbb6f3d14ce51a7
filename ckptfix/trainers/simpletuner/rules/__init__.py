"""Defects that only SimpleTuner's checkpoints can have."""
