"""What each command does. These return data; `cli` words it."""
