"""A run's directory: what it holds, adding a checkpoint to it, deleting old ones, and copying them elsewhere.

Words used throughout:

- The *head* is the checkpoint that the run goes on from: as a rule, the last commit. `lineage.py` has the exceptions.
- The *line* is the head and the checkpoints that it descends from. The others were left behind by a rewind, and are
  *abandoned*.
- A *rewind record* moves the head back without a save, and a *report* adds metrics to a checkpoint without changing it.
- A *leftover* is a step's folder without a manifest: a write or a deletion is under way in it, or was interrupted.
- To *thin* a checkpoint is to replace it with a copy that has only some of its entries.
"""
