"""State dict keys that the loader would not match with its model."""
