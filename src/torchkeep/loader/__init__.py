"""A data loader that continues in the middle of an epoch.

From the outside in: `resumable` counts epochs, `passes` runs one of them through whatever wraps the `DataLoader`,
`feed` stands in for the `DataLoader`'s iterator, and `workers` and `fetcher` read the samples.
"""
