"""The points from which the check resumes: how to reach them, and which checkpoints serve for them.

A script can resume exactly in its first epoch and never afterwards, so one resume proves little.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

FIRST_CHECKPOINT = "the first checkpoint"
MID_FIRST_EPOCH = "the middle of the first epoch"
EPOCH_END = "an epoch's end"
LATER_EPOCH = "a later epoch"
LATER_CHECKPOINT = "a later checkpoint"
"""It stands in for a later epoch that cannot be reached."""

WANTED = (MID_FIRST_EPOCH, EPOCH_END, LATER_EPOCH)
"""The check says so if it could not reach one of these."""

_FEWEST_SAVES = 3
_MOST_SAVES = 30
_MOST_SAVES_IN_AN_EPOCH_OF_UNKNOWN_LENGTH = 10
_BATCHES_BEFORE_AN_EXTRA_SAVE = 2


@dataclass(frozen=True)
class EpochPlace:
    """Where in the data a save falls."""

    epoch: int
    """The one that it is in, or at the end of. The first is 0."""
    is_at_end: bool | None
    """It is `None` if the script says no more than its epoch."""
    position: int | None = None
    """The number of batches that have been taken in that epoch."""
    length: int | None = None

    @classmethod
    def of_loader(cls, completed_epochs: int, position: int, length: int | None) -> "EpochPlace":
        if position == 0 and completed_epochs > 0:  # the loop over the epoch has ended
            return cls(completed_epochs - 1, True, length, length)
        return cls(completed_epochs, position == length, position, length)

    @property
    def is_in_the_middle(self) -> bool:
        return self.is_at_end is False and self.position != 0


def is_worth_an_extra_save(step: int, place: EpochPlace | None, every: int | None) -> bool:
    """Tell whether this is a point that a script which saves `every` so many steps may never save at.

    Nothing else may decide it, because a resumed run has to save wherever the unbroken one did.
    """
    if place is None or place.is_at_end is None:
        return False
    if place.is_at_end:
        return place.epoch == 0
    if every is not None and (place.length is None or every < place.length):
        return False
    if place.position is None:
        return step == _BATCHES_BEFORE_AN_EXTRA_SAVE
    return place.epoch <= 1 and place.position == _BATCHES_BEFORE_AN_EXTRA_SAVE


def has_gone_far_enough(saves: Sequence[EpochPlace | None]) -> bool:
    """Tell whether an unbroken run that has made these saves has passed each point that it can be expected to."""
    if len(saves) < _FEWEST_SAVES:
        return False
    first, previous, last = saves[0], saves[-2], saves[-1]
    if first is None or previous is None or last is None or len(saves) >= _MOST_SAVES:
        return True
    if last.epoch > 0:
        # It goes on into the third epoch, since what a resume in the second has lost may show only at the next start.
        return previous.epoch >= 1 and last.epoch >= 2
    if last.position is None or last.length is None:
        return len(saves) >= _MOST_SAVES_IN_AN_EPOCH_OF_UNKNOWN_LENGTH
    batches_before_the_last_save = last.position / len(saves) * (_MOST_SAVES - 1)
    return batches_before_the_last_save <= last.length


def choose(places: Mapping[int, EpochPlace | None]) -> dict[str, int]:
    """Return the step of each point that was reached. `places` has the steps that can be resumed from, in order."""
    steps = list(places)
    known = {step: place for step, place in places.items() if place is not None}
    first_epoch = 0
    if known and known[min(known)].is_at_end is None:  # a script may count its own epochs from 1
        first_epoch = known[min(known)].epoch
    later = [step for step, place in known.items() if place.epoch > first_epoch]
    candidates = {
        FIRST_CHECKPOINT: steps,
        MID_FIRST_EPOCH: [step for step, place in known.items() if place.epoch == 0 and place.is_in_the_middle],
        EPOCH_END: [step for step, place in known.items() if place.is_at_end],
        LATER_EPOCH: [step for step in later if known[step].is_in_the_middle] + later,
    }
    if not later and len(steps) > 1:
        candidates[LATER_CHECKPOINT] = steps[-1:]
    return {point: found[0] for point, found in candidates.items() if found}


def why_not_reached(point: str, places: Mapping[int, EpochPlace | None]) -> str:
    known = [place for place in places.values() if place is not None]
    knows_positions = any(place.is_at_end is not None for place in known)
    if not known or not (knows_positions or point == LATER_EPOCH):
        return "the state has no resumable loader to tell where in an epoch a save falls"
    if point == LATER_EPOCH or not any(place.epoch > 0 or place.is_at_end for place in known):
        return "the run did not get far enough past it. Give the script shorter or more epochs, or raise --saves"
    return "the script made no checkpoint there. Have it save there, or call maybe_save after every batch"
