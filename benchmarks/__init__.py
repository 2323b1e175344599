"""torchkeep against its peers and against the floors that the hardware sets. Run `python -m benchmarks`."""
