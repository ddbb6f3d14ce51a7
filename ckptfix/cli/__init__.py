"""The command line: options in, wording out. It holds no logic."""
