"""One checkpoint: writing it, reading it, restoring from it."""
