"""Random lives of a run, held against a plain list of what must remain; and random histories of a shared run."""

import itertools
import os
import random
import signal
from collections import Counter
from dataclasses import dataclass

import pytest

import torchkeep as tk
from tests.histories import sabotages
from tests.histories.running import play_all
from tests.processes import Died, in_new_process
from tests.runs import collected_warnings, files_in, flip_bit, mark, mark_of, marked
from tests.storage.operations import watch

pytestmark = pytest.mark.slow

PERIOD = 5
PENDING = 3
KEEP = [
    tk.Last(2),
    tk.Best("loss", mode="min"),
    tk.Best("score", mode="max", pending=PENDING),
    tk.Every(PERIOD, entries=["weights"]),
]


@dataclass(frozen=True)
class Save:
    mark: int
    step: int
    loss: int


def die_at(run, fatal):
    """Have this process killed at that operation on a file."""
    count = itertools.count()
    watch(run, lambda *_: next(count) == fatal and os.kill(os.getpid(), signal.SIGKILL))


def call_and_die(fatal, function, run, *args):
    die_at(run, fatal)
    function(run, *args)


def job(run, source, expected, saves, fatal=None):
    """Resume, check that it was from `expected`, and save. With `fatal`, die at that operation on a file."""
    state = marked()
    with collected_warnings(), tk.Checkpointer(run, state, keep=KEEP) as ckpt:
        resumed = ckpt.resume(source)
        assert (mark_of(state) if resumed.path else None) == (expected and expected.mark)
        if fatal is not None:
            die_at(run, fatal)
        for save in saves:
            mark(state, save.mark)
            ckpt.save(save.step, metrics={"loss": save.loss, "mark": save.mark})


def wanted(line, scores):
    """What `KEEP` leaves of a line. A line maps each sound save, oldest first, to whether it is whole."""
    saves = list(line)
    # Thinned saves can come to be among the last again, after a rewind, and cannot be resumed from.
    whole = {*[save for save in saves if line[save]][-2:], min(saves, key=lambda save: save.loss)}
    whole.update([save for save in saves if save not in scores][-PENDING:])
    whole.update(sorted((save for save in saves if save in scores), key=lambda save: -scores[save])[:1])
    periods = [0] + [save.step // PERIOD for save in saves]
    firsts = {save for save, before in zip(saves, periods, strict=False) if save.step // PERIOD > before}
    return {save: line[save] and save in whole for save in saves if save in whole | firsts}


class Life:
    def __init__(self, run, seed):
        self.run, self.random = run, random.Random(seed)
        self.marks = itertools.count(1)
        self.line, self.abandoned, self.damaged = {}, {}, {}
        self.scores = {}
        self.ancestors = {}
        self.tidy = True
        self.has_rewound = False
        """Since the last save."""

    def restart(self, back=False):
        source, start = self._choose(back)
        saves = self._plan(start, self.random.randint(1, 3))
        job(self.run, source, start, saves)
        self._rewind(start)
        for save in saves:
            self.line = wanted({**self.line, save: True}, self.scores)
        self.tidy, self.has_rewound = True, False

    def roll_back(self):
        self.restart(back=True)

    def kill(self):
        source, start = self._choose(back=self.random.random() < 0.25)
        (save,) = self._plan(start, 1)
        try:
            in_new_process(job, self.run, source, start, [save], self.random.randrange(70))
        except Died as death:
            assert death.exitcode == -signal.SIGKILL
            self.tidy = False
        found = self._line_on_disk()
        if save in found:
            # Pruning may have stopped anywhere between what was there and what is wanted.
            self._rewind(start)
            most = {**self.line, save: True}
            least = wanted(most, self.scores)
            assert found.keys() >= least.keys()
            assert all(least.get(kept, False) <= whole <= most[kept] for kept, whole in found.items())
            self.line = found

    def report(self):
        for save in self.random.sample(list(self.line), min(len(self.line), 3)):
            score = self.random.randrange(8)
            is_told = self._call(tk.report, save.step, {"score": score})
            if is_told or self._scores_on_disk().get(save) == score:
                self.scores[save] = score

    def rewind(self):
        """Go back, or to an abandoned save, which undoes an earlier rewind."""
        everything = self.line | self.abandoned
        targets = [save for save, whole in everything.items() if whole]
        if not targets or not self.tidy:
            return
        target = self.random.choice(targets)
        which = target.step
        if target in self.abandoned:
            which = next(info for info in self._listed() if _save_of(info) == target)
        is_told, self.has_rewound = self._call(tk.rewind, which), True
        if is_told or list(self._line_on_disk())[-1] == target:
            self._rewind(target)

    def _call(self, function, *args):
        """Now and then the process is killed, and the call may or may not have taken effect. Says if it returned."""
        if self.random.random() < 0.7:
            function(self.run, *args)
            return True
        try:
            in_new_process(call_and_die, self.random.randrange(12), function, self.run, *args)
        except Died:
            self.tidy = self.tidy and function is tk.report
            return False
        return True

    def damage(self):
        if len(self._whole()) < 2 or not self.tidy:
            return
        victim = self.random.choice(list(self.line))
        path = next(info.path for info in self._listed() if _save_of(info) == victim)
        data = path / "weights.safetensors"
        # Only a resume can see a flipped bit, so that is kept for the checkpoint which the next one will try.
        if victim == self._whole()[-1]:
            flip_bit(data)
        elif self.random.random() < 0.5:
            data.write_bytes(data.read_bytes()[:-1])
        else:
            (path / "manifest.json").write_bytes(b"")
        del self.line[victim]
        self.damaged[path] = files_in(path)

    def check(self):
        assert self._line_on_disk() == self.line
        assert {_save_of(info) for info in self._listed() if info.abandoned} == self.abandoned.keys()
        held = self.line | self.abandoned
        assert self._scores_on_disk() == {save: score for save, score in self.scores.items() if save in held}
        assert {path: files_in(path) for path in self.damaged} == self.damaged
        for info in self._listed():
            assert tk.read(info.path)["weights"].eq(info.metrics["mark"]).all()
        if self.tidy and self.line:
            records = {path for path in self.run.glob("step-*") if os.listdir(path) == ["manifest.json"]}
            assert not records or self.has_rewound
            assert set(self.run.glob("step-*")) - records == {
                *self.damaged,
                *(info.path for info in self._listed()),
            }

    def _whole(self):
        return [save for save, whole in self.line.items() if whole]

    def _choose(self, back):
        if back and self.line:
            start = self.random.choice(self._whole())
            return start.step, start
        return None, self._whole()[-1] if self.line else None

    def _plan(self, start, count):
        steps = itertools.accumulate(self.random.randint(1, 4) for _ in range(count))
        done = start.step if start else 0
        saves = [Save(next(self.marks), done + step, self.random.randrange(8)) for step in steps]
        for parent, save in itertools.pairwise([start, *saves]):
            self.ancestors[save] = {save, *self.ancestors.get(parent, ())}
        return saves

    def _rewind(self, start):
        everything = sorted((self.line | self.abandoned).items(), key=lambda item: item[0].step)
        self.line = {save: whole for save, whole in everything if save in self.ancestors[start]}
        self.abandoned = {save: whole for save, whole in everything if save not in self.line}

    def _scores_on_disk(self):
        return {_save_of(info): info.metrics["score"] for info in self._listed() if "score" in info.metrics}

    def _listed(self):
        with collected_warnings():
            return [info for info in tk.checkpoints(self.run, abandoned=True) if info.path not in self.damaged]

    def _line_on_disk(self):
        return {_save_of(info): info.complete for info in self._listed() if not info.abandoned}


def _save_of(info):
    return Save(info.metrics["mark"], info.step, info.metrics["loss"])


@pytest.mark.parametrize("seed", range(8))
def test_what_must_remain_does_through_saves_kills_damage_restarts_reports_and_rewinds(run, seed):
    life = Life(run, seed)
    weights = {life.restart: 3, life.kill: 3, life.damage: 2, life.roll_back: 1, life.report: 3, life.rewind: 2}
    for event in life.random.choices(list(weights), weights.values(), k=22):
        event()
        print(event.__name__, life.line)
        life.check()
    life.restart()
    life.check()


SEEDS = range(105)


@pytest.fixture(scope="module")
def histories():
    """The outcome of each seed, and then of the first twenty again."""
    return list(play_all([*SEEDS, *SEEDS[:20]], keep_traces=True))


def test_no_promise_is_broken_by_two_writers_readers_several_machines_outages_kills_and_rewinds(histories):
    failures = [str(outcome) for outcome in histories if outcome.failure]
    assert not failures, "\n".join(failures)


def test_the_histories_meet_every_kind_of_trouble(histories):
    counts = sum((outcome.counts for outcome in histories[: len(SEEDS)]), Counter())
    kinds = [
        "histories with several machines",
        "histories without locks",
        "jobs stopped by another",
        "kills",
        "rewinds",
        "calls of rewind",
        "resumes after a call of rewind",
        "reports",
        "reports to the mirror",
        "mirror outages",
        "failures of a directory or its spare",
        "resumes beside a writer",
        "resumes with a warning",
        *(f"calls of {name}" for name in ("read", "load_weights", "find", "sync", "verify", "prune")),
    ]
    assert [kind for kind in kinds if counts[kind] < 3] == []


def test_a_history_follows_from_its_seed(histories):
    for first, again in zip(histories, histories[len(SEEDS) :], strict=False):
        assert again.trace == first.trace


@pytest.mark.parametrize(
    ("sabotage", "noticed_as"),
    [(sabotages.delete_before_committing, "lost"), (sabotages.take_an_outage_for_an_empty_store, "silently behind")],
)
def test_the_histories_notice_a_fault(sabotage, noticed_as):
    outcomes = play_all(range(1000), sabotage=sabotage)
    assert any(outcome.failure and outcome.failure.kind == noticed_as for outcome in outcomes)
