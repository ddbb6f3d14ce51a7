"""Readers and writers that turn bytes into lazy tensors and back.

Nothing here imports torch, runs pickled code or knows about training.
"""
