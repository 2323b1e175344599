"""The processes of a history: jobs, which resume and save, and readers. They use torchkeep as a user does."""

import errno
import json
import math
import os
import random

import torch
import typer
from torch import nn

import torchkeep as tk
from tests.histories import simulation
from tests.histories.promises import Save
from torchkeep.cli.app import VERBS


def _model():
    model = nn.Module()
    model.weight = nn.Parameter(torch.full((2,), -1.0), requires_grad=False)
    return model


class Actor:
    def __init__(self, history, role, machine):
        self.history, self.machine = history, machine
        self.world, self.promises, self.counts = history.world, history.promises, history.counts
        self.name = f"{role}{next(history.numbers)}"
        self.random = random.Random(history.random.random())
        self.process = simulation.Process(self.name, machine.clock_error)

    def start(self, delay):
        def main():
            self.world.sleep(delay)
            self.run()

        simulation.Thread(main, process=self.process).start()

    def pause(self):
        self.world.sleep(10 ** self.random.uniform(-3, 0.5))


class Job(Actor):
    """Resumes, saves a few times and closes. It ends at its first error, as a script does."""

    def __init__(self, history, machine, saves, rewinds=False):
        super().__init__(history, "job", machine)
        self.saves, self.rewinds = saves, rewinds
        self.has_company = self.has_rival = False
        self.out_of_reach = set()
        """The places that it may fail to read."""
        self.may_fail = False
        """Whether the history gives it a reason for a `StorageError`."""
        self.was_stopped = False
        self.acknowledged = []
        self.owed_before = {}
        """For each of its saves, what had been acknowledged in its directory when that began."""
        self._last = self._abandons = None

    def doom(self):
        per_save = 60 if self.history.mirror else 35
        self.process.operations_left = self.random.randrange(20 + per_save * self.saves)

    def cut_off_from_mirror(self):
        """The outage lasts for the whole job or for a run of its requests."""
        first = self.random.choice([0, 0, self.random.randrange(60)])
        last = first + self.random.choice([10**9, 10**9, self.random.randrange(1, 20)])
        code = self.random.choice([errno.EIO, errno.EIO, errno.ECONNRESET])  # only the second is tried again
        self._trouble(self.history.mirror, range(first, last), code, changes_only=False)
        self.out_of_reach.add(self.history.mirror)
        self.may_fail = True

    def fill_directory(self):
        first = self.random.choice([0, self.random.randrange(30)])
        last = first + self.random.choice([10**9, self.random.randrange(1, 8)])
        self._trouble(self.machine.directory, range(first, last), errno.EROFS, changes_only=True)
        self.may_fail = True

    def unmount(self, disk):
        disk.unmounted_for.add(self.process)
        self.out_of_reach.add(disk)
        self.may_fail = True

    def _trouble(self, place, span, code, changes_only):
        seen = -1

        def trouble(is_change):
            nonlocal seen
            if changes_only and not is_change:
                return None
            seen += 1
            return OSError(code, os.strerror(code)) if seen in span else None

        place.troubles[self.process] = trouble

    def run(self):
        machine, mirror = self.machine, self.history.mirror
        self.world.note(f"starts on {machine.places}")
        self._model = _model()
        self._held_at_start = self.promises.held_in(*machine.places)
        try:
            with tk.Checkpointer(
                machine.directory.path(),
                {"model": self._model},
                keep=self.history.keep,
                spare=machine.spare and machine.spare.path(),
                mirror=mirror and mirror.path(),
                background=self.random.random() < 0.7,
                timeout=2 if mirror in self.out_of_reach else 300,
                signals=None,
            ) as ckpt:
                self._resume(ckpt)
                self._train(ckpt)
            self.world.raise_if_dead()
            self.world.note("has closed")
            if mirror and self.acknowledged:
                self.promises.acknowledge(self._last, (mirror,))
        except tk.TorchkeepError as error:
            self.world.raise_if_dead()
            self._judge(error)

    def _resume(self, ckpt):
        given = [*self.machine.places, *filter(None, [self.history.mirror])]
        in_reach = [place for place in given if place not in self.out_of_reach]
        owed, owed_in_reach = self.promises.owed_by(given), self.promises.owed_by(in_reach)
        held_before = self.promises.held_in(*in_reach)
        held = held_before if self.rewinds else []
        steps = sorted({save.step for save in held})
        step = self.random.choice(steps[:-1] or steps) if steps else None
        self.world.note(f"calls resume({step})")
        try:
            resumed = ckpt.resume(step)
        except tk.NotFoundError:
            if step is None or not (self.has_company or self.history.has_several_runs()):
                raise
            self.world.note("finds that step gone")
            raise simulation.Killed from None

        got = self._last = self.promises.loaded(self._model.state_dict()) if resumed.path else None
        if step is None:
            got = self._last = self.promises.as_reached(got, self.promises.held_in(*given) + held_before)
            self.counts["resumes after a call of rewind"] += bool(got and got.is_rewind)
        self.world.note(f"has resumed {got}")
        self.counts["resumes"] += 1
        is_as_reported = got is None or (got.step, got.mark) == (resumed.step, resumed.metrics["mark"])
        if not is_as_reported or step not in (None, resumed.step):
            self.world.fail("wrong state", f"resume({step}) returned {resumed} with the weights of {got}")
        if any("damaged" in warning for warning in self.process.warnings):
            self.world.fail("false damage", self.process.warnings)
        if step is not None:
            still_held = set(held).intersection(self.promises.held_in(*in_reach))
            self._abandons = {save for save in still_held if save.line[0] is got.line[0] and save.step > step}
            self.counts["rewinds"] += bool(self._abandons)
        elif not self.process.warnings:
            self.promises.check_is_newest(got, owed, "silently behind")
        else:
            self.counts["resumes with a warning"] += 1
            if got and not self.may_fail and self.promises.is_one_line():
                self.world.fail("false alarm", self.process.warnings)
            if not self.history.has_several_runs():  # a warning is no excuse for passing over what could be read
                self.promises.check_is_newest(got, owed_in_reach, "not the furthest")

    def _train(self, ckpt):
        unacknowledged = []
        for left in reversed(range(self.saves)):
            step = (self._last.step if self._last else 0) + self.random.choice([1, 1, 2, 3, 10])
            save = self._last = self.promises.new_save(step, self._last, self._abandons)
            self._abandons = None
            self.owed_before[save] = self.promises.owed_by(self.machine.places)
            self.pause()
            self.world.note(f"saves {save}")
            self._model.weight.fill_(save.mark)
            ckpt.save(step, metrics={"mark": save.mark, "loss": self.random.randrange(4)})
            self._model.weight.fill_(-1)  # training goes on while the write does
            unacknowledged.append(save)
            if not left or self.random.random() < 0.7:
                ckpt.wait()
                self.world.note(f"is told that {save} is safe")
                self.counts["acknowledged saves"] += len(unacknowledged)
                self.acknowledged += unacknowledged
                unacknowledged = []
                self.promises.acknowledge(save, self.machine.places)

    def _judge(self, error):
        message = f"{type(error).__name__}: {error}"
        self.world.note(f"ends with {message}")
        if isinstance(error, tk.DamagedError):
            self.world.fail("false damage", message)
        elif "another run" in message and self.history.has_several_runs():
            self.counts["jobs refused for another run"] += 1
        elif "another job" in message.lower():
            self.was_stopped = True
            self.counts["jobs stopped by another"] += 1
            if not self.has_rival and not self._has_been_overtaken():
                self.world.fail("stopped with no rival", message)
        elif isinstance(error, tk.StorageError) and self.may_fail:
            self.counts["jobs ended by storage"] += 1
        else:
            self.world.fail("needless error", message)

    def _has_been_overtaken(self):
        """Whether a resume beside this job has fetched another machine's work, which the run now goes on from."""
        line = self._last.line if self._last else []
        arrived = set(self.promises.held_in(*self.machine.places)) - {*self._held_at_start, *line}
        durable = [save for save in line if save in self.acknowledged or save not in self.owed_before]
        return self.has_company and any(all(save.makes_up_for(ours) for ours in durable[-1:]) for save in arrived)


class Rewinder(Actor):
    """Calls `rewind` on a machine while no job runs, and may be killed at it."""

    def run(self):
        places, mirror = self.machine.places, self.history.mirror
        held = [save for save in self.promises.held_in(self.machine.directory) if not save.is_rewind]
        if len(held) < 2 or self.history.has_several_runs():
            return
        target = self.random.choice(held)
        listed = tk.checkpoints(self.machine.directory.path(), abandoned=True)
        checkpoint = next(each for each in listed if each.metrics["mark"] == target.mark)
        seen = self.promises.held_in(*places, *filter(None, [mirror]))
        abandons = {save for save in seen if save.step > target.step}
        rewind = self.promises.rewind_under_way = Save(target.mark, target.step, target, abandons, is_rewind=True)
        if self.random.random() < 0.3:
            self.process.operations_left = self.random.randrange(20, 80)
        self.world.note(f"calls rewind to {target}")
        self.counts["calls of rewind"] += 1
        tk.rewind(self.machine.directory.path(), checkpoint)
        self.process.operations_left = math.inf
        if any("is left alone" in str(warning) for warning in self.process.warnings):
            abandons.intersection_update(held)  # it saw no other place, and said so

        for place in filter(None, [self.machine.directory, mirror]):
            newest = tk.find(place.path())
            if not self.process.warnings and newest and newest.metrics["mark"] != target.mark:
                self.world.fail("not rewound", f"{place} is at step {newest.step}, and not at {target}")
        if rewind in self.promises.held_in(*places):  # otherwise the run was there already
            self.promises.acknowledge(rewind, places)


class Evaluator(Actor):
    """Watches a directory or the mirror, and reports each checkpoint's weight as its score."""

    def run(self):
        place = self.random.choice([self.machine.directory, self.history.mirror or self.machine.directory])
        if self.random.random() < 0.25:
            self.process.operations_left = self.random.randrange(150)
        for checkpoint in tk.watch(place.path(), timeout=1):
            model = _model()
            try:
                tk.load_weights(model, checkpoint)
            except tk.NotFoundError:
                continue
            save = self.promises.loaded(model.state_dict())
            self.pause()
            self.world.note(f"reports on {save} to {place}")
            tk.report(place.path(), checkpoint.step, {"score": save.mark})
            self.promises.acknowledge_report(save, place)
            self.counts["reports"] += 1
            self.counts["reports to the mirror"] += place is self.history.mirror
        owed = self.promises.reported_to(place)
        self.promises.check_scores(tk.checkpoints(place.path(), abandoned=True), owed)
        if self.process.warnings:
            self.world.fail("false damage", f"an evaluator was warned {self.process.warnings}")


class Reader(Actor):
    """Looks at a directory or at the mirror while jobs write there."""

    def run(self):
        place = self.random.choice([self.machine.directory, self.history.mirror or self.machine.directory])
        for _ in range(2):
            self.pause()
            if not self.promises.held_in(place):
                continue
            look = self.random.choice([self.read, self.load_weights, self.find, self.sync, self.verify, self.prune])
            owed, held = self.promises.owed_by([place]), self.promises.held_in(place)
            self.world.note(f"calls {look.__name__} on {place}")
            self.counts[f"calls of {look.__name__}"] += 1
            try:
                got = look(place.path())
            except (tk.TorchkeepError, typer.Exit) as error:
                kind = "false damage" if isinstance(error, tk.DamagedError | typer.Exit) else "needless error"
                self.world.fail(kind, f"{look.__name__} raised {error!r} {''.join(self.process.output)}")
                return
            self.world.note(f"gets {got}")
            if any("damaged" in warning for warning in self.process.warnings):
                self.world.fail("false damage", f"{look.__name__} warned {self.process.warnings}")
            if got == []:
                self.world.fail("empty success", f"{look.__name__} came back with nothing")
            elif got and not self.history.has_several_runs():
                held += self.promises.held_in(place)
                self._check_has_newest([self.promises.as_reached(save, held) for save in got], owed, look.__name__)

    def _check_has_newest(self, got, owed, call):
        for save in owed:
            if not any(other.makes_up_for(save) for other in got):
                self.world.fail("reader behind", f"{call} got {got}, though {save} was acknowledged")
                return

    def read(self, path):
        return [self.promises.loaded(tk.read(path)["model"])]

    def load_weights(self, path):
        model = _model()
        tk.load_weights(model, path)
        return [self.promises.loaded(model.state_dict())]

    def find(self, path):
        info = tk.find(path)
        return [self.promises.saves[info.metrics["mark"]]] if info else []

    def sync(self, path):
        archive = self.history.new_place(f"copy{next(self.history.numbers)}", "bucket")
        tk.sync(path, archive.path())
        self.promises.check_nothing_is_damaged(archive)
        return self.promises.held_in(archive)

    def verify(self, path):
        if not self._command("verify", path)["checkpoints"]:
            return []

    def prune(self, path):
        self._command("prune", path, last=1, abandoned=self.random.random() < 0.3)

    def _command(self, verb, path, **options):
        """Run a verb of the command. Building its parser each time would take longer than the rest of a history."""
        self.process.output.clear()
        VERBS[verb].function(path, json=True, **options)
        return json.loads("".join(self.process.output))
