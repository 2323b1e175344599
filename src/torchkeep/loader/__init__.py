"""A data loader that continues in the middle of an epoch.

These words have one meaning in this package:

- A **pass** is one iteration over the loader, from `iter(loader)` until the batches run out or the iterator is let go.
  Several can be open at once. The **position** of a pass is the number of batches that it has given, counting those
  from before a resume.
- An **epoch** is a pass that training uses. It is completed when its pass ends, even if a `break` cuts it short. A
  resume continues the epoch in a new pass that starts at the saved position.
- A **preview** is a pass that only looks at the data, as `next(iter(loader))` does. It is not counted.

Each pass has a `Role`, and a `Driver` that says whether a `LOOP` or single calls to `NEXT` take its batches:

    UNDECIDED --> TRAINING    it is an epoch; `forever` and `one_epoch` open their passes in this role
              --> PREVIEW     it counts for nothing; if its iterator is used again, it is UNDECIDED again

The files, from the outside in:

- `resumable` is the public face. `compatibility` checks a saved state against the loader that is to take it.
- `guesses` infers the role and the driver of a pass from what the user's code does. Nothing else guesses at the loop.
- `epochs` is the model above. It is told each role and driver, and works without `guesses`.
- `pass_reader` reads the batches of one pass, and `wrapper_feed` brings a wrapper back to where it was.
- `pipeline` finds the `DataLoader` and its parts, and keeps the workers that outlast a pass.
- `loader_iterator` replaces the `DataLoader`'s own iterator, and `worker_pool` reads the samples for it.
- `sampling` makes the rest of a sampler's order again, and `replaying` has what goes with reading batches again.
- `part_states` and `changed_attributes` save what the batches depend on, and `quick_states` the global generators.
- `datasets_private` and `torchdata_private` hold what is known about those two libraries.
"""
