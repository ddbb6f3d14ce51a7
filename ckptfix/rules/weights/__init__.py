"""Weights and EMAs that are absent, malformed or not finite."""
