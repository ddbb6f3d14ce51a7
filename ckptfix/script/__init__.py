"""Running the user's own training command under watch. What is here starts the command, and imports no torch."""
