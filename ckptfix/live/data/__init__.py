"""Record where a run is in its data, and go on from there at a resume. The hook and verify both use this."""
