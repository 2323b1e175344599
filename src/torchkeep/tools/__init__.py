"""Work on checkpoints that needs no live model: convert, average, compare."""
