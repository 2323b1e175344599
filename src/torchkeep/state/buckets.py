"""Forwards to `state.gradients`."""

from torchkeep.state.gradients import impose_bucket_order as impose

__all__ = ["impose"]
