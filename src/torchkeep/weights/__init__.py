"""Finding a model's weights in a saved tree, choosing among them, and matching them to a model."""
