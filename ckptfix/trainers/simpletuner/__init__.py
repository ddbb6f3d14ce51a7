"""The checkpoints of SimpleTuner."""
