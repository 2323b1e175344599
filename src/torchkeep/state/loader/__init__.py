"""A data loader that continues in the middle of an epoch.

From the outside in: `progress` counts epochs, `passes` runs one of them through whatever wraps the `DataLoader`,
`feed` stands in for the `DataLoader`'s iterator, and `workers` and `fetcher` read the samples.
"""

from torchkeep.state.loader.progress import ResumableLoader, resumable

__all__ = ["ResumableLoader", "resumable"]
