"""Stores bytes durably, on a local disk or in a bucket, behind one interface: `store.Store`."""
