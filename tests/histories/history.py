"""Draws one history from a seed and plays it: machines and stores, then a few rounds of jobs and readers."""

import itertools
import random
from collections import Counter
from dataclasses import dataclass
from functools import partial

import torchkeep as tk
from tests.histories import places, simulation
from tests.histories.actors import Evaluator, Job, Reader, Rewinder
from tests.histories.promises import Promises

_RULES = [
    [tk.Last(1)],
    [tk.Last(1)],
    [tk.Last(2)],
    [tk.Last(3)],
    [tk.Last(1), tk.Best("loss", mode="min")],
    [tk.Last(1), tk.Best("score", mode="min", pending=3)],
    [tk.Last(1), tk.Every(4, entries=["model"])],
]
_KINDS = ["disk", "disk without locks", "bucket", "file server"]


@dataclass(eq=False)
class Machine:
    directory: places.Place
    spare: places.Place | None
    clock_error: float

    @property
    def places(self):
        return (self.directory, self.spare) if self.spare else (self.directory,)


class History:
    def __init__(self, seed, root):
        self.world = simulation.Simulation(seed)
        self.random = random.Random(seed)
        self.promises = Promises()
        self.counts = Counter(histories=1)
        self.numbers = itertools.count(1)
        self._root = root
        self._delay_chance = self.random.choice([0.01, 0.03, 0.1, 0.3])
        places.by_name.clear()

        self.keep = self.random.choice(_RULES)
        self.world.note(f"keep={self.keep}")
        self.mirror = None
        if self._chance(0.4):
            self.mirror = self.new_place("mirror", self.random.choices(_KINDS, [1, 1, 5, 1])[0])
            self.mirror.on_change = self._mirror_has_changed
            self.machines = [self._new_machine(name, "disk") for name in "abc"[: self.random.choice([1, 2, 2, 3])]]
            self.counts["histories with a mirror"] += 1
            self.counts["histories with several machines"] += len(self.machines) > 1
        else:
            kind = self.random.choices(_KINDS, [2, 2, 4, 1])[0]
            self.machines = [self._new_machine("a", kind)]
            self.counts["histories without locks"] += kind != "disk"

    def play(self):
        for number in range(self.random.choice([2, 2, 3]) + (len(self.machines) > 1)):
            # The first round is mostly quiet, so that the others have a run to quarrel over.
            self._play_round(is_quiet=number == 0 and self._chance(0.8))
            if self._chance(0.35):
                self._run_together([Rewinder(self, "rewinder", self.random.choice(self.machines))])
            if self.world.failures:
                return
        self._run_together([Job(self, self.random.choice(self.machines), saves=0)])

    def new_place(self, name, kind):
        self.world.note(f"{name} is a {kind}")
        place = places.Disk(name, kind, self._root) if kind.startswith("disk") else places.Bucket(name, kind)
        place.delay_chance = self._delay_chance
        return place

    def has_several_runs(self):
        """Whether two jobs have each started afresh. torchkeep takes them for two runs, and does not mix those."""
        return sum(save.parent is None for save in self.promises.saves.values()) > 1

    def _new_machine(self, name, kind):
        spare = None
        if self._chance(0.2):
            spare = self.new_place(f"spare_{name}", "disk")
        machine = Machine(self.new_place(f"directory_{name}", kind), spare, self.random.choice([0, 0, -900, 900]))
        for place in machine.places:
            place.on_change = partial(self.promises.check_nothing_is_lost, machine.places)
        return machine

    def _mirror_has_changed(self):
        """The mirror's last good checkpoint always stays, so whatever has once arrived there is owed from then on."""
        owed = self.promises.owed_by([self.mirror])
        for save in self.promises.held_in(self.mirror):
            if save not in owed:
                self.promises.acknowledge(save, (self.mirror,))
        self.promises.check_nothing_is_lost((self.mirror,))

    def _play_round(self, is_quiet):
        machine = self.random.choice(self.machines)
        if is_quiet:
            self._run_together([Job(self, machine, saves=self.random.choice([1, 1, 2]))])
            return
        jobs = [self._new_job(machine)]
        if self._chance(0.4):
            jobs.append(self._new_job(self.random.choice(self.machines)))
            self.counts["rounds with two writers"] += 1
        are_rivals = len(jobs) == 2 and jobs[1].machine is machine
        readers = []
        if self._chance(0.35):
            readers.append(Reader(self, "reader", machine))
        elif self._chance(0.15):
            readers.append(Job(self, machine, saves=0))
            self.counts["resumes beside a writer"] += 1
        for job in jobs:
            job.has_rival, job.has_company = are_rivals, len(jobs + readers) > 1
        evaluators = [Evaluator(self, "scorer", machine) for _ in range(self.random.choices([0, 1, 2], [7, 2, 1])[0])]
        self._run_together(jobs + readers + evaluators)
        if are_rivals and not any(job.out_of_reach.intersection(machine.places) for job in jobs):
            self.promises.check_one_goes_on(*jobs)

    def _new_job(self, machine):
        can_go_back = len(self.promises.held_in(*machine.places)) > 1
        rewinds = self._chance(0.4 if can_go_back else 0.05)
        job = Job(self, machine, saves=self.random.choice([1, 1, 2, 2, 3]), rewinds=rewinds)
        if self._chance(0.25):
            job.doom()
        if self.mirror and self._chance(0.3):
            job.cut_off_from_mirror()
            self.counts["mirror outages"] += 1
        if machine.spare and self._chance(0.6):
            disks = [place for place in machine.places if isinstance(place, places.Disk)]
            if self._chance(0.3):
                job.unmount(self.random.choice(disks))
            else:
                job.fill_directory()
            self.counts["failures of a directory or its spare"] += 1
        return job

    def _run_together(self, actors):
        for actor in actors:
            actor.start(delay=self.random.choice([0, 10 ** self.random.uniform(-2, 0.7)]))
        self.world.finish()
        self.counts["kills"] += sum(actor.process.operations_left < 0 for actor in actors)
        for place in places.by_name.values():
            self.promises.check_nothing_is_damaged(place)

    def _chance(self, probability):
        return self.random.random() < probability
