"""Names of weights: unwrapping, matching and reporting."""
