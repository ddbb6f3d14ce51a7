"""Bytes to lazy tensors and back. Nothing here imports torch, runs pickled code or knows about training."""
