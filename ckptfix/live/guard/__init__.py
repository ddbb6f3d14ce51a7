"""The training hook inside the process: around each load, before the first step, and at each save."""
