"""Live objects to a plain tree, and back."""
