"""Forwards to `state.handlers.scheduler`."""

from torchkeep.state.handlers.scheduler import scheduled_by

__all__ = ["scheduled_by"]
