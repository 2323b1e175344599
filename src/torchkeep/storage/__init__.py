"""Durable bytes behind one small interface."""
