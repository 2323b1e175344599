"""A training run from start to finish. `session.py` has a save and a resume from top to bottom."""
