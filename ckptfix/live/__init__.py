"""Real training processes: starting them, guarding them, and verifying a resume."""
