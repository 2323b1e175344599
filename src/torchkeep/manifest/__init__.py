"""Reads and writes the files that describe a checkpoint: its manifest and its indexes. See docs/format.md."""
