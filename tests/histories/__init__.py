"""Random histories of a run that several processes and machines share, held against what torchkeep promises.

- `simulation.py` runs imitated processes one at a time, on an imitated clock, so that a history follows from its seed.
- `places.py` has the disks and buckets, on which each operation can be delayed, fail, or be a process's last.
- `promises.py` says what must hold. It knows what was saved and acknowledged, and nothing of how torchkeep decides.
- `actors.py` has the jobs, readers, evaluators and rewinders. `history.py` draws one history of them.
- `running.py` plays many.
"""
