"""A module or folder for each trainer: what its saves hold, how it loads them, and its own rules."""
