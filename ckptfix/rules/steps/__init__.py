"""Counts of steps that are absent or that disagree."""
