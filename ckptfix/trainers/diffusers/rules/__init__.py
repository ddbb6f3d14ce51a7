"""The defects that only diffusers' example scripts have."""
