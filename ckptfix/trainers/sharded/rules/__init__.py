"""The defects that only sharded checkpoints have."""
