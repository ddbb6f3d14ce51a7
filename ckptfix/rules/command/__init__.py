"""Training commands that would build something other than what was saved."""
