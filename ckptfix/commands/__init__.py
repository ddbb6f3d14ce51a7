"""A module or folder for each command. They return data, and `cli` words it."""
