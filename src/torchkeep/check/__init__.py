"""`torchkeep check`: whether a training command resumes exactly."""
