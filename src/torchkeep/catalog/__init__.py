"""A run's directory: commits, lineage and retention."""
