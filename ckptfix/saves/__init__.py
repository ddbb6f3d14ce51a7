"""Read the files that many trainers share, and the other saves of the same run. Nothing here writes."""
