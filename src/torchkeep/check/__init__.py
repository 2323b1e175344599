"""`torchkeep check`, which tests whether a training command resumes exactly."""
