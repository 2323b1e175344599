"""Ranks return the same result or raise the same error, and none hangs on another's failure."""

import errno
import io
import itertools
import math
import os
import shutil
import signal
import sys
import threading
import time
import warnings
from contextlib import redirect_stderr
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import torchkeep as tk
from tests.processes import Died
from tests.ranks import on_ranks
from tests.runs import collected_warnings, files_in, flip_bit, mark, mark_of, marked, resumed_mark, steps_in
from tests.storage.operations import watch

pytestmark = pytest.mark.slow

PATIENCE = 30
"""Seconds after which a rank counts as hung. It is far below the default time limit."""


def together(function, *args, ranks=2, **kwargs):
    return on_ranks(ranks, function, *args, limit=PATIENCE, **kwargs)


def agreed(results):
    assert all(result == results[0] for result in results), results
    return results[0]


def failure(function, *args, **kwargs):
    with pytest.raises(tk.TorchkeepError) as caught:
        function(*args, **kwargs)
    return caught.type, str(caught.value)


def until(condition):
    while not condition():
        time.sleep(0.01)


class Job:
    """A marked state with a part of its own on each rank, so that each has something to write."""

    def __init__(self, run, **options):
        self.rank = dist.get_rank()
        self.shared, self.own = marked(), torch.zeros(1500)
        self.state = {**self.shared, "own": tk.per_rank(self.own)}
        self.ckpt = tk.Checkpointer(run, self.state, **options)

    def reach(self, step):
        mark(self.shared, step)
        self.own.fill_(own_value(step, self.rank))
        return step

    def save(self, step, **options):
        self.ckpt.save(self.reach(step), **options)
        self.ckpt.wait()

    def train(self):
        """Steps without end, kept in time by a collective as real ones are."""
        for step in itertools.count(1):
            time.sleep(0.005)
            dist.barrier()
            yield self.reach(step)

    def resume(self, *source):
        step = self.ckpt.resume(*source).step
        if step:
            assert mark_of(self.shared) == step
            assert self.own.eq(own_value(step, self.rank)).all()
        return step


def own_value(step, rank):
    return 1000.0 * step + rank + 0.5


def save_steps(run, steps, **options):
    job = Job(run, **options)
    with job.ckpt:
        start = job.resume()
        for step in steps:
            job.save(step)
    return start


def before(kind, suffix, run, action):
    """Do `action` ahead of this rank's operations of a kind, while the returned event is set."""
    armed = threading.Event()
    armed.set()
    watch(run, lambda seen, target: action() if armed.is_set() and seen == kind and str(target).endswith(suffix) else 0)
    return armed


def disk_full():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def refuse_reading(folder, number):
    def audit(event, args):
        if event in ("open", "os.scandir", "os.listdir") and str(args[0]).startswith(str(folder)):
            raise OSError(number, os.strerror(number))

    sys.addaudithook(audit)


# One rank fails to write, or is slow


def fail_one_save(run, culprit, kind, suffix, background):
    job = Job(run, keep=tk.Last(1), background=background)
    with job.ckpt:
        job.save(1)
        armed = before(kind, suffix, run, disk_full if job.rank == culprit else lambda: None)
        error = failure(job.save, 2)
        left = steps_in(run)
        armed.clear()
        dist.barrier()
        job.save(3)
    return error, left


@pytest.mark.parametrize(
    ("culprit", "kind", "suffix", "background"),
    [
        (0, "create", ".safetensors", True),
        (2, "create", ".safetensors", True),
        (1, "create", ".safetensors", False),
        (1, "sync", "", True),
        (0, "rename", "manifest.json", True),
    ],
)
def test_a_failed_write_on_one_rank_commits_nothing_and_is_raised_on_all(run, culprit, kind, suffix, background):
    (error, message), left = agreed(together(fail_one_save, run, culprit, kind, suffix, background, ranks=3))
    assert error is tk.StorageError
    assert message.startswith(f"On rank {culprit}: ")
    assert str(run) in message
    assert left == [1]
    assert [path.name for path in run.glob("step-*")] == [Path(tk.find(run).path).name]
    assert together(save_steps, run, [], ranks=3) == [3, 3, 3]


def train_into_a_full_disk(run):
    job = Job(run, every=10**6)
    with job.ckpt:
        job.resume()
        if job.rank == 1:
            before("create", ".safetensors", run, disk_full)
        job.ckpt.save(job.reach(0))
        for step in job.train():
            try:
                job.ckpt.maybe_save(step)
            except tk.StorageError as error:
                return step, str(error)


def test_maybe_save_raises_a_background_failure_at_the_same_step_on_all_ranks(run):
    _, message = agreed(together(train_into_a_full_disk, run))
    assert message.startswith("On rank 1: ")
    assert steps_in(run) == []


def fail_the_last_save(run):
    job = Job(run)
    if job.rank == 1:
        before("create", ".safetensors", run, disk_full)
    job.ckpt.save(job.reach(1))
    return failure(job.ckpt.close)


def test_close_raises_the_last_failure_on_all_ranks(run):
    assert agreed(together(fail_the_last_save, run))[0] is tk.StorageError


def save_with_a_slow_rank(run, go):
    job = Job(run, keep=tk.Last(1))
    with job.ckpt:
        job.save(1)
        if job.rank == 1:
            before("sync", "", run, lambda: until(go.exists))
        job.ckpt.save(job.reach(2))
        job.reach(99)
        dist.barrier()
        time.sleep(0.5)
        meanwhile = steps_in(run)
        dist.barrier()
        go.touch()
        job.ckpt.wait()
        return meanwhile, tk.find(run).step, job.resume()


def test_the_commit_waits_for_the_slowest_rank_and_training_does_not(run, tmp_path):
    assert together(save_with_a_slow_rank, run, tmp_path / "go") == [([1], 2, 2)] * 2


def lose_a_rank_in_a_write(run, victim):
    job = Job(run, keep=tk.Last(1), timeout=2)
    job.save(1)
    dist.barrier()
    if job.rank == victim:
        before("create", ".safetensors", run, die)
    with pytest.raises(tk.TorchkeepError) as caught, job.ckpt:
        job.save(2)
    return str(caught.value)


@pytest.mark.parametrize("victim", [0, 2])
def test_a_rank_that_dies_in_a_write_is_an_error_on_the_others(run, victim):
    results = together(lose_a_rank_in_a_write, run, victim, ranks=3, may_die=[victim])
    assert isinstance(results.pop(victim), Died)
    assert all("collective=False" in message for message in results)
    assert together(save_steps, run, [2], ranks=3) == [1, 1, 1]
    assert steps_in(run) == [1, 2]


# Errors that only one rank meets


def save_what_one_rank_cannot(run):
    job = Job(run)
    with job.ckpt:
        job.save(1)
        job.shared["notes"]["hook"] = (lambda: 0) if job.rank == 1 else None
        unstorable = failure(job.save, 2)
        del job.shared["notes"]["hook"]
        errors = [
            unstorable,
            failure(job.ckpt.save, 2 + job.rank),
            failure(job.ckpt.save, 2, metrics={"loss": 1.0 if job.rank else "low"}),
        ]
        job.save(4)
    return errors


def test_a_save_that_one_rank_refuses_is_refused_on_all_and_the_next_one_works(run):
    unstorable, other_steps, bad_metric = agreed(together(save_what_one_rank_cannot, run))
    assert unstorable[0] is tk.UnsupportedError
    assert unstorable[1].startswith("On rank 1: ")
    assert "hook" in unstorable[1]
    assert other_steps[0] is tk.UsageError
    assert "loss" in bad_metric[1]
    assert steps_in(run) == [1, 4]


def pass_one_bad_argument(run, call, good, bad):
    job = Job(run, every=1, timeout=2)
    with job.ckpt:
        job.save(1)
        return failure(getattr(job.ckpt, call), **(bad if job.rank else good))


@pytest.mark.parametrize(
    ("call", "good", "bad"),
    [
        ("save", {"step": 2}, {"step": -1}),
        ("maybe_save", {"step": 2, "epoch": 1}, {"step": 2, "epoch": 0.5}),
        ("resume", {}, {"parts": "model"}),
    ],
)
def test_an_argument_that_is_bad_on_one_rank_is_refused_on_all(run, call, good, bad):
    error, message = agreed(together(pass_one_bad_argument, run, call, good, bad))
    assert error is tk.UsageError
    assert message.startswith("On rank 1: ")


def refusals_of_a_used_directory(run):
    job = Job(run)
    with job.ckpt:
        return failure(job.save, 5), failure(job.resume, 7), job.resume(), failure(job.save, 1)


def test_the_rules_of_a_run_hold_on_all_ranks(run):
    together(save_steps, run, [1, 2])
    unresumed, absent, step, backwards = agreed(together(refusals_of_a_used_directory, run))
    assert (unresumed[0], absent[0], step, backwards[0]) == (tk.UsageError, tk.NotFoundError, 2, tk.UsageError)


def resume_with_one_misfit(run):
    state = {**marked(), "own": tk.per_rank(own := torch.zeros(1500 + dist.get_rank()))}
    random = torch.get_rng_state()
    with tk.Checkpointer(run, state) as ckpt:
        error = failure(ckpt.resume)
    assert state["weights"].eq(-1).all()
    assert not own.any()
    assert torch.equal(torch.get_rng_state(), random)
    return error


def test_a_mismatch_on_one_rank_leaves_every_rank_untouched(run):
    together(save_steps, run, [1])
    error, message = agreed(together(resume_with_one_misfit, run))
    assert error is tk.MismatchError
    assert message.startswith("On rank 1: ")


class Fragile:
    breaks = False

    def state_dict(self):
        return {"count": 1}

    def load_state_dict(self, state):
        if self.breaks:
            raise ZeroDivisionError("the user's own code")


def resume_into_failing_code(run):
    fragile = Fragile()
    with tk.Checkpointer(run, {"fragile": fragile}) as ckpt:
        ckpt.save(1)
        Fragile.breaks = dist.get_rank() == 1
        errors = failure(ckpt.resume), failure(ckpt.save, 2)
        Fragile.breaks = False
        ckpt.save(ckpt.resume().step + 2)
    return errors


def test_after_load_code_fails_on_one_rank_no_rank_saves_until_a_resume_succeeds(run):
    (_, loading), (error, _) = agreed(together(resume_into_failing_code, run))
    assert "partly loaded" in loading
    assert error is tk.UsageError
    assert steps_in(run) == [1, 3]


def leave_by_an_exception(run, left):
    job = Job(run)
    with pytest.raises(ZeroDivisionError), job.ckpt:
        job.save(1)
        job.ckpt.save(job.reach(2))
        if job.rank == 0:
            until(left.exists)
        raise ZeroDivisionError
    left.touch()


def test_leaving_by_an_exception_needs_no_other_rank_and_finishes_the_write(run, tmp_path):
    together(leave_by_an_exception, run, tmp_path / "left")
    assert steps_in(run) == [1, 2]


# Ranks that see different things


def resume_with_warnings(run, *source):
    job = Job(run)
    with collected_warnings() as messages, job.ckpt:
        step = job.resume(*source)
    return step, "\n".join(messages)


def fail_to_resume(run, *source):
    job = Job(run)
    with job.ckpt:
        error = failure(job.resume, *source)
    assert job.shared["weights"].eq(-1).all()
    assert not job.own.any()
    return error


def damage_own_part(run, step, rank):
    pattern = torch.full((16,), own_value(step, rank)).numpy().tobytes()
    (path,) = (path for path in run.rglob("*.safetensors") if pattern in path.read_bytes())
    flip_bit(path, path.read_bytes().index(pattern))


@pytest.mark.parametrize("rank", [0, 1])
def test_damage_in_the_part_of_one_rank_sends_all_to_the_earlier_checkpoint(run, rank):
    together(save_steps, run, [1, 2])
    newest = Path(tk.find(run).path)
    damage_own_part(run, 2, rank)
    stored = files_in(newest)
    steps, warnings = zip(*together(resume_with_warnings, run), strict=True)
    assert steps == (1, 1)
    assert newest.name in warnings[0]
    assert files_in(newest) == stored
    assert agreed(together(fail_to_resume, run, 2))[0] is tk.DamagedError

    damage_own_part(run, 1, 1 - rank)
    assert agreed(together(fail_to_resume, run))[0] is tk.DamagedError


def resume_half_blind(run, newest, blind, number):
    if dist.get_rank() == blind:
        refuse_reading(newest, number)
    try:
        return resume_with_warnings(run)[0]
    except tk.TorchkeepError as error:
        return type(error), str(error)


@pytest.mark.parametrize("blind", [0, 1])
def test_a_rank_that_cannot_see_the_newest_checkpoint_does_not_go_its_own_way(run, blind):
    together(save_steps, run, [1, 2])
    newest = tk.find(run).path
    outcome = agreed(together(resume_half_blind, run, newest, blind, errno.ENOENT))
    assert outcome == 1 or str(run) in outcome[1]
    error, message = agreed(together(resume_half_blind, run, newest, blind, errno.EIO))
    assert error is tk.StorageError
    assert message.startswith(f"On rank {blind}: ")
    assert steps_in(run) == [1, 2]


def use_own_directories(folder, steps):
    return failure(save_steps, folder / f"disk{dist.get_rank()}", steps)


def test_ranks_that_do_not_share_the_directory_are_told_so(tmp_path):
    error, message = agreed(together(use_own_directories, tmp_path, [1]))
    assert error is tk.StorageError
    assert "share" in message
    assert not list(tmp_path.rglob("manifest.json"))


@pytest.mark.parametrize("holder", [0, 1])
def test_a_run_that_only_one_rank_has_is_not_continued(tmp_path, holder):
    together(save_steps, tmp_path / f"disk{holder}", [1])
    error, message = agreed(together(use_own_directories, tmp_path, [2]))
    assert error is tk.StorageError
    assert "share" in message
    assert steps_in(tmp_path / f"disk{holder}") == [1]


def test_a_copy_of_the_run_for_each_rank_is_not_a_shared_directory(tmp_path):
    together(save_steps, tmp_path / "disk0", [1])
    shutil.copytree(tmp_path / "disk0", tmp_path / "disk1")
    error, message = agreed(together(use_own_directories, tmp_path, [2]))
    assert error is tk.StorageError
    assert "share" in message
    assert steps_in(tmp_path / "disk0") == steps_in(tmp_path / "disk1") == [1]


def save_by_own_path(paths):
    return save_steps(paths[dist.get_rank()], [1])


def test_ranks_may_reach_one_directory_by_different_paths(run, tmp_path):
    run.mkdir()
    (tmp_path / "mount").symlink_to(run)
    assert together(save_by_own_path, [run, tmp_path / "mount"]) == [0, 0]
    assert together(save_by_own_path, [tmp_path / "mount", run]) == [1, 1]


# A save on rank 0 only


def save_on_rank_0(run, done, earlier, timeout):
    if dist.get_rank() == 0 or earlier:
        job = Job(run, timeout=timeout)
        for step in earlier:
            job.save(step)
    if dist.get_rank() == 1:
        return until(done.exists)
    with pytest.raises(tk.TorchkeepError) as caught, job.ckpt:
        job.save(2)
    done.touch()
    return str(caught.value)


@pytest.mark.parametrize(("earlier", "timeout"), [([], 1), ([1], timedelta(seconds=2))])
def test_a_save_on_rank_0_only_fails_in_time_and_names_the_way_on(run, tmp_path, earlier, timeout):
    message, _ = together(save_on_rank_0, run, tmp_path / "done", earlier, timeout)
    assert "collective=False" in message
    assert "timeout" in message
    assert (steps_in(run) if run.exists() else []) == earlier


def save_alone(run, saver):
    state = marked()
    if dist.get_rank() == saver:
        with tk.Checkpointer(run, state, every=2, keep=tk.Last(2), collective=False) as ckpt:
            for step in range(ckpt.resume().step + 1, 7):
                mark(state, step)
                ckpt.maybe_save(step, metrics={"loss": 1.0})
    dist.barrier()
    with tk.Checkpointer(run, fresh := marked(), collective=False) as ckpt:
        return ckpt.resume().step, mark_of(fresh)


@pytest.mark.parametrize("saver", [0, 1])
def test_one_rank_saves_alone_and_each_resumes_alone_when_not_collective(run, saver):
    assert together(save_alone, run, saver) == [(6, 6)] * 2
    assert steps_in(run) == [4, 6]
    assert resumed_mark(run) == 6


def save_in_groups(folder, members):
    groups = [dist.new_group(ranks) for ranks in members]
    for index, ranks in enumerate(members):
        if dist.get_rank() in ranks:
            run, group = folder / str(index), groups[index]
            save_steps(run, [index + 1], group=group)
            return save_steps(run, [], group=group)


@pytest.mark.parametrize(
    ("members", "resumed"), [([[0, 2], [1, 3]], [1, 2, 1, 2]), ([[1, 2]], [None, 1, 1]), ([[0], [1]], [1, 2])]
)
def test_a_group_saves_and_resumes_without_the_ranks_outside_it(tmp_path, members, resumed):
    assert together(save_in_groups, tmp_path, members, ranks=len(resumed)) == resumed


def save_two_runs_in_turn(folder):
    first, second = Job(folder / "first"), Job(folder / "second")
    with first.ckpt, second.ckpt:
        for step in range(1, 4):
            first.ckpt.save(first.reach(step))
            second.ckpt.save(second.reach(10 * step))
            total = torch.ones(1)
            dist.all_reduce(total)
            assert total == 2
        return first.resume(), second.resume()


def test_two_checkpointers_and_training_do_not_mix_their_messages(tmp_path):
    assert together(save_two_runs_in_turn, tmp_path) == [(3, 30)] * 2


@pytest.mark.parametrize("timeout", [0, -1, "10m", timedelta(0), math.nan, True])
def test_a_time_limit_that_makes_no_sense_is_refused(run, timeout):
    with pytest.raises(tk.UsageError, match="timeout"):
        tk.Checkpointer(run, marked(), timeout=timeout)


# When to save


def save_by_the_clock(run):
    time.sleep(0.15 * dist.get_rank())
    job, saved = Job(run, every=timedelta(seconds=0.2)), []
    with job.ckpt:
        for step in job.train():
            if job.ckpt.maybe_save(step):
                saved.append(step)
            if len(saved) == 2:
                return saved


def test_a_time_cadence_saves_at_the_same_steps_on_all_ranks(run):
    assert agreed(together(save_by_the_clock, run, ranks=3)) == steps_in(run)


def signal_one_rank(run, receiver, number):
    job = Job(run, every=10**6)
    with job.ckpt:
        job.resume()
        for step in job.train():
            if (step, job.rank) == (3, receiver):
                signal.raise_signal(number)
            try:
                if job.ckpt.maybe_save(step):
                    return step, "saved"
            except tk.Preempted as stop:
                assert stop.step == step
                assert steps_in(run) == [step]
                return step, stop.code


@pytest.mark.parametrize(
    ("receiver", "number", "ending"), [(0, signal.SIGTERM, 143), (1, signal.SIGTERM, 143), (1, signal.SIGUSR1, "saved")]
)
def test_a_signal_to_one_rank_is_answered_by_all_at_the_same_step(run, receiver, number, ending):
    step, how = agreed(together(signal_one_rank, run, receiver, number))
    assert how == ending
    assert step >= 3
    assert steps_in(run) == [step]
    assert together(save_steps, run, []) == [step, step]


def signal_one_rank_in_a_write(run):
    job = Job(run, every=10**6, background=False)
    if job.rank == 1:
        armed = before("create", ".safetensors", run, lambda: (armed.clear(), os.kill(os.getpid(), signal.SIGTERM)))
    with pytest.raises(tk.Preempted) as caught, job.ckpt:
        for step in job.train():
            job.ckpt.save(step)
    return step, caught.value.step


def test_a_signal_during_a_save_stops_all_ranks_together(run):
    step, durable = agreed(together(signal_one_rank_in_a_write, run))
    assert step == durable == steps_in(run)[-1]


def run_ahead(run, folder, rank_ahead, every):
    """The other rank makes each call only after the rank that is ahead has returned from the same one."""
    job, saved = Job(run, every=every), []
    with job.ckpt:
        job.resume()
        for step in range(1, 501):
            passed = folder / str(step)
            if job.rank != rank_ahead:
                until(passed.exists)
            saved.append(job.ckpt.maybe_save(step))
            passed.touch()
    return saved


@pytest.mark.parametrize(("rank_ahead", "every"), [(0, 10**6), (1, timedelta(hours=1))])
def test_an_ordinary_step_does_not_wait_for_the_other_ranks(run, tmp_path, rank_ahead, every):
    assert together(run_ahead, run, tmp_path, rank_ahead, every) == [[False] * 500] * 2


# Metrics


def report(run, others):
    job = Job(run, keep=[tk.Best("loss", mode="min")], every=100)
    saved = []
    with job.ckpt:
        job.resume()
        for step, loss in enumerate([5.0, 3.0, 4.0, 2.0, 6.0], 1):
            metrics = {"loss": loss} if job.rank == 0 else {name: value * step for name, value in others.items()}
            if job.ckpt.maybe_save(job.reach(step), metrics=metrics):
                saved.append(step)
        job.save(6, metrics={"loss": 7.0} if job.rank == 0 else others)
        best = job.ckpt.best("loss", mode="min")
        resumed = job.ckpt.resume("best")
    return saved, (best.value, best.step), (resumed.step, resumed.metrics)


@pytest.mark.parametrize("others", [{"loss": -1.0}, {"loss": math.nan}, {}])
def test_the_metrics_of_rank_0_decide_on_all_ranks(run, others):
    assert together(report, run, others) == [([1, 2, 4], (2.0, 4), (4, {"loss": 2.0}))] * 2
    assert [(info.step, info.metrics) for info in tk.checkpoints(run)] == [(4, {"loss": 2.0}), (6, {"loss": 7.0})]


def report_after_a_restart(run):
    job = Job(run, keep=[tk.Best("loss", mode="min")])
    with job.ckpt:
        job.resume()
        best = job.ckpt.best("loss", mode="min").value
        return best, [job.ckpt.maybe_save(step, metrics={"loss": loss}) for step, loss in [(7, 2.5), (8, 1.0)]]


def test_every_rank_knows_the_best_after_a_restart(run):
    together(report, run, {})
    assert together(report_after_a_restart, run) == [(2.0, [False, True])] * 2


# The end of the process group


def destroy_the_group_first(run, go, closes):
    job = Job(run)
    before("create", ".safetensors", run, lambda: until(go.exists))
    job.ckpt.save(job.reach(1))
    dist.barrier()
    dist.destroy_process_group()
    go.touch()
    if closes:
        job.ckpt.close()
        assert steps_in(run) == [1]


@pytest.mark.parametrize("closes", [True, False])
def test_the_write_in_flight_is_committed_after_the_process_group_is_destroyed(run, tmp_path, closes):
    together(destroy_the_group_first, run, tmp_path / "go", closes)
    assert together(save_steps, run, []) == [1, 1]


def save_after_the_group_is_gone(run, resumes):
    job = Job(run, timeout=5)
    with job.ckpt:
        if resumes:
            job.resume()
        dist.barrier()
        dist.destroy_process_group()
        job.save(1)


@pytest.mark.parametrize("resumes", [True, False])
def test_a_save_after_the_process_group_is_destroyed_still_holds_every_rank(run, resumes):
    together(save_after_the_group_is_gone, run, resumes)
    assert together(save_steps, run, []) == [1, 1]


def printed_by_a_resume_with_another_config(run):
    with tk.Checkpointer(run, marked(), config={"lr": 1}) as ckpt:
        ckpt.save(1)
    warnings.simplefilter("always", tk.TorchkeepWarning)
    with redirect_stderr(io.StringIO()) as printed, tk.Checkpointer(run, marked(), config={"lr": 2}) as ckpt:
        ckpt.resume()
        warnings.warn("One of the script's own.", stacklevel=1)
    warnings.simplefilter("error", tk.TorchkeepWarning)
    with tk.Checkpointer(run, marked(), config={"lr": 2}) as ckpt, pytest.raises(tk.TorchkeepWarning):
        ckpt.resume()
    return printed.getvalue()


def test_a_warning_of_all_ranks_is_printed_once_and_as_an_error_stops_them_all(run):
    printed = "".join(on_ranks(3, printed_by_a_resume_with_another_config, run))
    assert printed.count("The config has changed") == 1
    assert printed.count("UserWarning: One of the script's own.") == 3
