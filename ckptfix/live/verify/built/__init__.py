"""Build a run from its files, for when there is no training command to run."""
