"""Forwards to `state.restore`."""

from torchkeep.state.restore import plan_weights

__all__ = ["plan_weights"]
