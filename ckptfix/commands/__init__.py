"""The work of each command, in one module or folder per command. They return data, which `cli` turns into text."""
