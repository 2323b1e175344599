"""Work on checkpoints that needs no live model: inspect, verify, compare, convert, average and import."""
