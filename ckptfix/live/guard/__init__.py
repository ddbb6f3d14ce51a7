"""The training hook: choose the checkpoint, check each load and the first step, and watch over the saves."""
