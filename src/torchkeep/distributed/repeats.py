"""Keeps a message that many ranks have from being printed by each. No rank waits for another."""

import os
import time

import torch.distributed as dist

from torchkeep import errors, torch_private
from torchkeep.manifest.hashing import digest

_SECONDS_UNTIL_REPEATED = 30
_was_forked_from_a_rank = False


def _is_first_rank_to_say(message: str) -> bool:
    """It goes by the time, since torchrun's store remembers what earlier starts of the job have said."""
    if _was_forked_from_a_rank or not _has_other_ranks():
        return True
    key = f"torchkeep/said/{digest(message.encode(errors='replace'))}"
    claim = f"{time.time()} {dist.get_rank()}"
    try:
        store = torch_private.default_store()
        latest = store.compare_set(key, "", claim).decode()
        if abs(time.time() - float(latest.partition(" ")[0])) > _SECONDS_UNTIL_REPEATED:
            latest = store.compare_set(key, latest, claim).decode()
    except RuntimeError:  # the rank that kept the store has gone
        return True
    return latest == claim


def _has_other_ranks() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def _note_fork() -> None:
    """A loader's worker shares its parent's connection to the store, and must leave that alone."""
    global _was_forked_from_a_rank
    _was_forked_from_a_rank = _was_forked_from_a_rank or _has_other_ranks()


errors.checks_for_repeats.append(_is_first_rank_to_say)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)
