"""Other tools' checkpoints as saved trees, one reader for each format. No code that a file names is run."""
