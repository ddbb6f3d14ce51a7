"""Each trainer has a module or folder here that knows what its saves hold, how it loads them, and its own rules."""
