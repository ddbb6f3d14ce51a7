"""Checkpoints that are one file of `torch.save`: those of plain training loops, and Lightning's."""
