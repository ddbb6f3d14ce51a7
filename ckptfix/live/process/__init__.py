"""Find a running process's models and optimizers, and compare them with the files."""
