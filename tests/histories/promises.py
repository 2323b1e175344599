"""What must hold in every history. It is judged from what the jobs were told, and from the bytes in each place."""

from dataclasses import dataclass, field

from tests.histories import simulation


@dataclass(eq=False)
class Save:
    """One call to `save`. Its mark is in every weight and in the metrics, and no other save has it."""

    mark: int
    step: int
    parent: "Save | None"
    abandons: "set[Save] | None" = None
    """For the first save after a deliberate rewind, the later saves of its run that its job could see."""
    is_rewind: bool = False
    """Whether it stands for a call to `rewind`. It then has the mark and the step of its parent."""
    line: "list[Save]" = field(init=False)
    """Its ancestors, oldest first, and itself."""

    def __post_init__(self):
        self.line = [*(self.parent.line if self.parent else []), self]

    def __repr__(self):
        return f"{'a rewind to ' * self.is_rewind}step {self.step} (save {self.mark})"

    def rewinds_unknown_to(self, other):
        return [save for save in self.line if save.abandons is not None and save not in other.line]

    def makes_up_for(self, other):
        """Whether a user who is left with this one has lost nothing: it is as far, or went back on purpose."""
        return self.step >= other.step or bool(self.rewinds_unknown_to(other))

    def undoes_a_rewind_of(self, other):
        """Whether this one goes on from what `other` abandoned, though nobody asked for that."""
        if self.rewinds_unknown_to(other):
            return False
        return any(rewind.abandons.intersection(self.line) for rewind in other.rewinds_unknown_to(self))


class Promises:
    """Knows every save, and which of them were acknowledged in which places."""

    def __init__(self):
        self.saves = {}
        self.rewind_under_way = None
        self._rewinds = {}
        """By the writer in their record."""
        self._reports = []
        self._ever_held = set()
        self._acknowledged = {}
        """By the places that together must keep them: a directory with its spare, or the mirror."""

    def new_save(self, step, parent, abandons):
        mark = len(self.saves) + 1
        self.saves[mark] = Save(mark, step, parent, abandons)
        return self.saves[mark]

    def held_in(self, *places):
        """Return the saves that could be resumed from these places now, and the rewinds to them."""
        manifests = [
            manifest for place in places for _, manifest, has_its_files in place.checkpoints() if has_its_files
        ]
        saves = [self.saves[manifest["metrics"]["mark"]] for manifest in manifests if manifest["complete"]]
        records = sorted(
            (each for each in manifests if "rewind" in each["requires"]), key=lambda each: each["sequence"]
        )
        rewinds = [self._rewinds.setdefault(record["writer"], self.rewind_under_way) for record in records]
        return saves + [rewind for rewind in rewinds if rewind.parent in saves]

    def as_reached(self, save, held):
        """Return the last rewind to this save among `held` or, if there is none, the save."""
        return next((other for other in reversed(held) if other.is_rewind and other.parent is save), save)

    def acknowledge_report(self, save, place):
        self._reports.append((save, place))

    def reported_to(self, place):
        return {save for save, where in self._reports if where is place}

    def check_scores(self, checkpoints, owed):
        """A save's score is its mark. `owed` are the saves whose reports were acknowledged before the listing."""
        for checkpoint in checkpoints:
            save, score = self.saves[checkpoint.metrics["mark"]], checkpoint.metrics.get("score")
            if score not in (None, save.mark):
                simulation.current.fail("wrong score", f"{save} has the score of save {score}")
            elif score is None and save in owed:
                simulation.current.fail("score lost", f"{save} has none")

    def acknowledge(self, save, places):
        self._acknowledged.setdefault(places, []).append(save)
        self.check_nothing_is_lost(places)

    def owed_by(self, places):
        """Return what has been acknowledged so far in these places."""
        return [save for group, saves in self._acknowledged.items() if set(group) <= set(places) for save in saves]

    def is_one_line(self):
        """Whether each checkpoint that there has ever been is an ancestor of the last."""
        return all(one in other.line or other in one.line for one in self._ever_held for other in self._ever_held)

    def check_nothing_is_lost(self, places):
        held = self.held_in(*places)
        self._ever_held.update(held)
        for save in self._acknowledged.get(places, []):
            if not any(other.makes_up_for(save) for other in held):
                simulation.current.fail("lost", f"{save} was acknowledged in {places}, where {held} is left")
                return

    def check_nothing_is_damaged(self, place):
        """No history damages a file, so any damage is torchkeep's own work."""
        for folder, _, has_its_files in place.checkpoints():
            if not has_its_files:
                simulation.current.fail("damage left", f"{place}/{folder} has a manifest and lacks a file")

    def loaded(self, weights):
        """Return the save that these weights are from."""
        marks = {value for tensor in weights.values() for value in tensor.flatten().tolist()}
        if len(marks) != 1 or not marks <= self.saves.keys():
            simulation.current.fail("wrong state", f"no save had the weights {marks}")
            raise simulation.Killed
        return self.saves[marks.pop()]

    def check_is_newest(self, got, owed, kind):
        """`got` is what a resume or a reader came back with, or `None`. `owed` is from before it began."""
        given_up = {later for save in owed for earlier in save.line for later in earlier.abandons or ()}
        for save in owed:
            if got is None or not (got.makes_up_for(save) or save in given_up):
                simulation.current.fail(kind, f"got {got}, though {save} was acknowledged")
                return
            if got.undoes_a_rewind_of(save):
                simulation.current.fail("rewind undone", f"got {got}, which the line of {save} had abandoned")
                return

    def check_one_goes_on(self, first, second):
        """Judge two jobs that ran at once in one directory."""
        if first.was_stopped and second.was_stopped:
            simulation.current.fail("both stopped", f"{first.name} and {second.name} each gave way to the other")
        if _went_on_despite(first, second) and _went_on_despite(second, first):
            simulation.current.fail("neither stopped", f"{first.name} and {second.name} both saved on regardless")


def _went_on_despite(job, rival):
    """Whether a save was acknowledged that began after the rival had one acknowledged on another line."""
    return any(
        theirs in job.owed_before[ours] and theirs not in ours.line
        for ours in job.acknowledged
        for theirs in rival.acknowledged
    )
