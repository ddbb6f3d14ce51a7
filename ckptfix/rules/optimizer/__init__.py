"""Optimizer state that is absent, out of order or not finite."""
