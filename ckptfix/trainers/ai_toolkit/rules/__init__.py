"""Defects that only an ai-toolkit job can have."""
