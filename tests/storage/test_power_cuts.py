"""Power cuts, errors and kills at every operation, on the simulated disk of `disk.py`. `pytest -s` prints counts."""

import contextlib
import itertools
import logging
import random
import sys
from collections import Counter, defaultdict
from dataclasses import dataclass

import pytest

import torchkeep as tk
from tests.processes import in_new_process
from tests.runs import collected_warnings, mark, mark_of, marked
from tests.storage.disk import Disk, lay_out, promises, replay, unsynced

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="other systems sync differently")]

RUN = "runs/a"
MILESTONE = 10


@dataclass(frozen=True)
class Scenario:
    before: tuple
    """The steps saved before anything goes wrong."""
    steps: tuple
    keep: tuple = (tk.Last(1),)
    beside: str | None = None
    full_at: int | None = None
    """The step for which the directory has no room."""

    def options(self, root):
        return {"keep": self.keep, **({self.beside: root / self.beside} if self.beside else {})}


SCENARIOS = {
    "save": Scenario((), (1,)),
    "replace": Scenario((1,), (1,), keep=None),
    "prune": Scenario((1,), (2,)),
    "thin": Scenario((MILESTONE,), (11,), keep=(tk.Last(1), tk.Every(MILESTONE, entries=["weights"]))),
    "spare": Scenario((1,), (2, 3), beside="spare", full_at=2),
    "mirror": Scenario((1,), (2,), beside="mirror"),
}


class Simulation:
    """A save's mark is its step plus a hundred for each save before it, so a later save has a higher one."""

    def __init__(self, folder, name):
        logging.disable()
        self.scenario, self.scratch = SCENARIOS[name], folder / "after"
        self.disk = Disk(folder / "disk")
        self.random = random.Random(name)
        self.outcomes = {}
        self.marks = itertools.count(0, 100)
        self.before = self.train(self.scenario.before) if self.scenario.before else []

    def train(self, steps, journal=(), fail_at=None):
        disk, state, saved = self.disk, marked(), None
        disk.start(journal, fail_at=fail_at)
        with collected_warnings(), tk.Checkpointer(disk.root / RUN, state, **self.scenario.options(disk.root)) as ckpt:
            ckpt.resume()
            for step in steps:
                disk.full = disk.root / RUN if step == self.scenario.full_at else None
                mark(state, next(self.marks) + step)
                with contextlib.suppress(*([] if fail_at is None else [tk.StorageError])):
                    ckpt.save(step)
                    ckpt.wait()
                    disk.promise("saved", saved := mark_of(state))
                    if step == MILESTONE:
                        disk.promise("milestone", saved)
        if self.scenario.beside == "mirror" and saved:
            disk.promise("mirrored", saved)
        return disk.finish()

    def broken_promise(self, journal, lost, torn=()):
        """What is wrong after a power cut at the end of the journal, if anything."""
        files = replay(journal, lost, torn)[0]
        key = frozenset(files.items())
        if key not in self.outcomes:
            lay_out(self.scratch, files)
            try:
                self.outcomes[key] = self.recover(self.scratch)
            except (tk.TorchkeepError, tk.TorchkeepWarning) as error:
                self.outcomes[key] = f"damage: {error}"
        if isinstance(found := self.outcomes[key], str):
            return found
        for name, value in promises(journal).items():
            if found[name] < value:
                return f"loss: {value} was {name}, and {found[name]:.0f} is what is left"
        return None

    def recover(self, root):
        """Everything listed must load, without a warning of damage."""
        listed = {}
        for place in filter(None, (RUN, self.scenario.beside)):
            infos = tk.checkpoints(root / place, abandoned=True)
            listed[place] = {info.step: tk.read(info.path)["weights"].unique().item() for info in infos}
        state = marked()
        with tk.Checkpointer(root / RUN, state, **self.scenario.options(root)) as ckpt:
            resumed = ckpt.resume()
        assert not resumed.path or mark_of(state) % 100 == resumed.step
        return {
            "saved": mark_of(state) if resumed.path else 0,
            "milestone": listed[RUN].get(MILESTONE, 0),
            "mirrored": max(listed.get("mirror", {}).values(), default=0),
        }

    def fates(self, journal):
        """What is lost and what is torn: nothing, everything, each change alone, all but each, and some at random."""
        pending = unsynced(journal)
        yield from [((), ()), (pending, ())]
        for at in pending:
            yield from [([at], ()), (set(pending) - {at}, ()), ((), [at])]
        for _ in range(3):
            yield self.some(pending), self.some(pending)

    def some(self, positions):
        return {at for at in positions if self.random.random() < 0.5}

    def worst_fates(self, journal):
        """Everything is lost, or everything but the deletions."""
        pending = unsynced(journal)
        return [(pending, ()), ([at for at in pending if journal[at].kind != "delete"], ())]

    def first_problem(self, journal, ends, fates):
        cuts = ((journal[:end], fate) for end in ends for fate in fates(journal[:end]))
        return next(filter(None, (self.broken_promise(cut, *fate) for cut, fate in cuts)), None)


def operations(journal):
    return sum(event.kind != "promise" for event in journal)


def cut_everywhere(folder, name):
    simulation = Simulation(folder, name)
    journal, start = simulation.train(simulation.scenario.steps, simulation.before), len(simulation.before)
    ends = range(start, len(journal) + 1)
    problems = {end: simulation.first_problem(journal, [end], simulation.fates) for end in ends}
    survivors = {found["saved"] for found in simulation.outcomes.values() if isinstance(found, dict)}
    return problems, survivors, operations(journal[start:]), len(simulation.outcomes)


@pytest.mark.parametrize("name", SCENARIOS)
def test_a_power_cut_at_any_operation_leaves_the_last_acknowledged_checkpoint_or_a_newer_one(tmp_path, name):
    problems, survivors, count, states = in_new_process(cut_everywhere, tmp_path, name)
    print(f"\n{name}: a power cut at each of {count} operations, {states} states of the disk")
    assert {end: problem for end, problem in problems.items() if problem} == {}
    assert len(survivors) == len(SCENARIOS[name].steps) + 1


def fail_everywhere(folder, name):
    simulation, problems = Simulation(folder, name), []
    steps = simulation.scenario.steps
    for index in itertools.count():
        journal = simulation.train(steps, simulation.before, fail_at=index)
        if not (failed := simulation.disk.failed):
            return problems, index, len(simulation.outcomes)
        ends = [len(journal)]
        journal = simulation.train([steps[-1] + 1], journal)
        if problem := simulation.first_problem(journal, [*ends, len(journal)], simulation.worst_fates):
            problems.append(f"after a failed {failed}: {problem}")


@pytest.mark.parametrize("name", SCENARIOS)
def test_an_error_at_any_operation_leaves_nothing_for_a_later_power_cut_to_take(tmp_path, name):
    problems, count, states = in_new_process(fail_everywhere, tmp_path, name)
    print(f"\n{name}: an error at each of {count} operations, {states} states of the disk")
    assert problems == []
    assert count > 15


def kill_everywhere(folder, name):
    simulation, problems = Simulation(folder, name), []
    steps = simulation.scenario.steps
    whole = simulation.train(steps, simulation.before)
    for end in range(len(simulation.before), len(whole)):
        journal = simulation.train([steps[-1] + 1], whole[:end])
        if problem := simulation.first_problem(journal, [len(journal)], simulation.worst_fates):
            problems.append(f"after a kill before {whole[end].kind} {whole[end].details!r:.80}: {problem}")
    return problems, operations(whole[len(simulation.before) :]), len(simulation.outcomes)


@pytest.mark.parametrize("name", SCENARIOS)
def test_a_restart_after_a_kill_at_any_operation_relies_on_nothing_unsynced(tmp_path, name):
    problems, count, states = in_new_process(kill_everywhere, tmp_path, name)
    print(f"\n{name}: a kill at each of {count} operations, {states} states of the disk")
    assert problems == []
    assert count > 15


def leave_out_each_sync(folder, name):
    """For each sync, its place in the code and what goes wrong without it."""
    simulation, results = Simulation(folder, name), []
    whole = simulation.train(simulation.scenario.steps, simulation.before)
    for at in range(len(simulation.before), len(whole)):
        if whole[at].kind != "sync":
            continue
        journal = whole[:at] + whole[at + 1 :]
        exposed = set(unsynced(whole[:at])) - set(unsynced(whole[: at + 1]))

        def fates(cut, exposed=exposed):
            lost = sorted(exposed & set(unsynced(cut)))
            return [([change], ()) for change in lost]

        ends = [end + 1 for end in range(at, len(journal)) if journal[end].kind in ("rename", "delete", "promise")]
        ends += [end + 1 for end in range(at, len(journal)) if journal[end].kind == "sync"][:1]  # within a write
        results.append((whole[at].details[0], simulation.first_problem(journal, ends, fates)))
    return results


def test_without_any_one_sync_a_power_cut_breaks_a_promise(tmp_path):
    """A sync in the code has to be needed in some scenario; in another, a later one may happen to cover for it."""
    harms = defaultdict(Counter)
    for name in SCENARIOS:
        for place, problem in in_new_process(leave_out_each_sync, tmp_path, name):
            harms[place][problem.partition(":")[0] if problem else "none"] += 1
    print("", *(f"without {place}: {dict(counts)}" for place, counts in harms.items()), sep="\n")
    # These make up for a sync that failed, so only the scenarios with errors and kills need them.
    repairs = ("mirror._missing", "pruning._sync_survivors")
    # A claim makes its folder just before `begin` does, and making a folder always syncs.
    spared = (*repairs, "commit.claim > local.make_folder")
    assert [place for place, counts in harms.items() if set(counts) == {"none"} and not place.startswith(spared)] == []
    assert len(harms) > 5
