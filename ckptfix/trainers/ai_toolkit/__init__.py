"""The jobs of ostris' ai-toolkit."""
