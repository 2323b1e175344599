"""A trainer and two slower evaluators as real processes, each of which is killed at random moments."""

import multiprocessing.connection
import os
import random
import time
import uuid
from functools import partial

import pytest
from torch import nn

import torchkeep as tk
from tests.cli.commands import torchkeep
from tests.processes import Child
from tests.runs import collected_warnings

STEPS, KILLS_OF_EACH = 15, 2
SCORES = dict(enumerate(random.Random(0).sample(range(1000), STEPS), 1))
KEEP = [tk.Last(1), tk.Best("score", mode="max", pending=STEPS)]


def note(journal, line):
    with journal.open("a") as file:
        file.write(f"{line}\n")


def lines_of(journal):
    return journal.read_text().split() if journal.exists() else []


def train(run, options, journal):
    """A step's score is the value of its weight, so only an evaluator that loads the right checkpoint gets it."""
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    model = nn.Linear(1, 1)
    with tk.Checkpointer(run, {"model": model}, keep=KEEP, every=1, storage_options=options) as ckpt:
        for step in range(ckpt.resume().step + 1, STEPS + 1):
            time.sleep(0.05)
            nn.init.constant_(model.weight, SCORES[step])
            ckpt.maybe_save(step)
            note(journal, step)


def evaluate(left_to_the_other, run, options, journal):
    """Each evaluator has a third of the steps to itself, and both go for the rest."""
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    model = nn.Linear(1, 1)
    for checkpoint in tk.watch(run, timeout=100, storage_options=options):
        if "score" not in checkpoint.metrics and checkpoint.step % 3 != left_to_the_other:
            try:
                tk.load_weights(model, checkpoint)
            except tk.NotFoundError:  # the other evaluator has scored it, and the trainer has pruned it
                continue
            time.sleep(0.1)
            tk.report(run, checkpoint.step, {"score": model.weight.item()}, storage_options=options)
            note(journal, checkpoint.step)
        if checkpoint.step == STEPS:
            return
    raise AssertionError("the last step never came")


class Victim:
    """A process that is killed, a random time after it has done a random amount of work, and started again."""

    def __init__(self, function, run, options, journal, chance):
        self._call, self._journal, self._chance, self.kills = (function, run, options, journal), journal, chance, 0
        self._start()

    def _start(self):
        self._fatal_line = len(lines_of(self._journal)) + self._chance.randint(1, 4)
        self.child = Child(*self._call)

    @property
    def is_doomed(self):
        return self.kills < KILLS_OF_EACH and not multiprocessing.connection.wait([self.child.answers], 0)

    def kill_if_due(self):
        if len(lines_of(self._journal)) >= self._fatal_line:
            time.sleep(self._chance.uniform(0, 0.15))
            if self.is_doomed:  # otherwise it has ended by itself, and its answer may be an error
                self.stop()
                self.kills += 1
                self._start()

    def stop(self):
        self.child.process.kill()
        self.child.process.join()
        self.child.answers.close()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["disk", "s3"])
def test_the_best_is_kept_no_score_is_lost_and_the_trainer_is_never_stopped(tmp_path, request, kind):
    run, options = tmp_path / "run", None
    if kind == "s3":
        s3 = request.getfixturevalue("s3")
        run, options = s3.url(uuid.uuid4().hex), s3.options
    chance = random.Random(kind)
    roles = {"first": partial(evaluate, 1), "second": partial(evaluate, 2), "trainer": train}
    victims = [Victim(function, run, options, tmp_path / name, chance) for name, function in roles.items()]
    try:
        while doomed := [victim for victim in victims if victim.is_doomed]:
            for victim in doomed:
                victim.kill_if_due()
            time.sleep(0.005)
        for victim in reversed(victims):
            victim.child.result()  # this raises whatever error or warning the process met
    finally:
        for victim in victims:
            victim.stop()
    assert all(victim.kills for victim in victims)

    best = max(SCORES, key=SCORES.get)
    model = nn.Linear(1, 1)
    with (
        collected_warnings() as warnings,
        tk.Checkpointer(run, {"model": model}, keep=KEEP, storage_options=options) as ckpt,
    ):
        assert ckpt.resume().step == STEPS
        assert ckpt.best("score", mode="max")[:2] == (SCORES[best], best)
        ckpt.save(STEPS + 1)
    assert warnings == []
    assert [info.step for info in tk.checkpoints(run, abandoned=True, storage_options=options)] == [best, STEPS + 1]
    tk.load_weights(model, tk.find(run, "best", storage_options=options))
    assert model.weight.item() == SCORES[best]
    tk.sync(run, tmp_path / "copy", storage_options=options)
    assert dict(torchkeep("ls", tmp_path / "copy", "--plot", "score", "--json").json["history"]) == SCORES
