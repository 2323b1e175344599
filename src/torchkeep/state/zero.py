"""Forwards to `state.wrappers`."""

from torchkeep.state.wrappers import held_elsewhere

__all__ = ["held_elsewhere"]
