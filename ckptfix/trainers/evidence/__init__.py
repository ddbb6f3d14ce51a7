"""Add what the running process, the user and the rest of the run tell to a trainer's reading of the files."""
