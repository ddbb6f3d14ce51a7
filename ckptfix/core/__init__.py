"""The plain types that every other package shares: what was saved, what will load it, and what was found."""
