"""Work out which parameter each slot of a saved optimizer belongs to. The files store positions only."""
