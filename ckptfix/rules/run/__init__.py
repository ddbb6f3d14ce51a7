"""A checkpoint's place in its run: its name, and whether the script would choose it."""
