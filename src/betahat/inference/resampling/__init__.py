"""The parts of the bootstrap: what is resampled, in which ways, and the intervals that follow."""
