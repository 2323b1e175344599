"""Turns the live objects of a training script into a plain tree, and restores them from one."""
