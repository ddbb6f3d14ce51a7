"""Defects that only a checkpoint in one file can have."""
